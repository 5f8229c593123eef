"""The driving simulator's speed, and MAPPO on driving, VMAS and the particle world."""

import argparse
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.measuring import HERE, Result, at_least, at_most, output, runs, spread

REAL_SCENES = ("nocturne_280", "gpudrive_402")


def simulator(options: argparse.Namespace) -> Iterator[Result]:
    files = [options.data / "driving" / f"{name}.json.gz" for name in REAL_SCENES]
    for observation, target in {"compact": 150_000, "full": 10_000}.items():
        for scenes in [[], *([file] for file in files if file.exists())]:
            command = (HERE / "driving_speed.py", observation, *scenes)
            rates = [float(output(*command)) for _ in range(options.repeats)]
            name = scenes[0].name.partition(".")[0] if scenes else "generated"
            yield at_least(f"Simulator: {observation}, {name}", rates, ",.0f", target)


def generated_driving(options: argparse.Namespace) -> Iterator[Result]:
    settings = ("algo=mappo", "env=driving", "total_steps=250000")
    found = [{"seconds": r.seconds, **r.evaluate(256)} for r in runs(options.seeds, *settings)]
    yield Result("Generated scenes: seconds", spread([each["seconds"] for each in found], ".0f"))
    yield from _rates("Generated scenes", found)


def real_driving(options: argparse.Namespace) -> Iterator[Result]:
    folder = options.data / "driving"
    if not folder.is_dir():
        yield Result("Real scenes", f"not run: {folder} is missing")
        return
    settings = ("algo=rmappo", "env=driving", f"env.scenes='{folder}'", "max_seconds=600")
    each = [
        (
            run.steps,
            run.evaluate(64),
            run.evaluate(1, f"env.scenes='{folder / 'unseen'}'"),
            run.evaluate(64, "env.scenes=null"),
        )
        for run in runs(options.seeds, *settings)
    ]
    steps, trained_on, unseen, generated = zip(*each, strict=True)
    yield Result("Real scenes: steps", spread(steps, ",.0f"))
    yield from _rates("Real scenes trained on", trained_on, goals=0.9, collisions=0.08)
    yield from _rates("Unseen real scene", unseen, goals=0.75)
    yield from _rates("Unseen generated scenes", generated)


def navigation(options: argparse.Namespace) -> Iterator[Result]:
    """With each agent paid for its own progress, as BenchMARL has it."""
    task = ("env=vmas", "env.id=navigation", "env.kwargs.n_agents=3", "env.kwargs.shared_rew=false")
    each = [
        (run.seconds, run.evaluate(1024)["return_mean"])
        for run in runs(options.seeds, "algo=mappo", *task)
    ]
    seconds, returns = zip(*each, strict=True)
    yield at_most("VMAS navigation: seconds", seconds, ".0f", 40)
    yield at_least("VMAS navigation: return", returns, ".2f", 0.9)


def simple_spread(options: argparse.Namespace) -> Iterator[Result]:
    settings = ["algo=mappo", "env=pettingzoo", "env.id=mpe2.simple_spread_v3", "max_seconds=900"]
    # It stops once it is clearly past the mark.
    settings += ["stop_at_score=-9.5", "eval.every_steps=100000", "eval.episodes=288"]
    each = [
        (run.seconds, run.steps, run.evaluate(500)["return_mean"])
        for run in runs(options.seeds, *settings)
    ]
    seconds, steps, returns = zip(*each, strict=True)
    yield Result("simple_spread: seconds", spread(seconds, ".0f"))
    yield Result("simple_spread: steps", spread(steps, ",.0f"))
    yield at_least("simple_spread: return", returns, ".1f", -10)


def _rates(
    title: str,
    evaluations: Sequence[dict[str, float]],
    goals: float | None = None,
    collisions: float | None = None,
) -> Iterator[Result]:
    measures = {
        "goal_rate": ("goals", ".1%", at_least, goals),
        "collision_rate": ("collisions", ".1%", at_most, collisions),
        "ade": ("ADE", ".1f", at_most, None),
        "fde": ("FDE", ".1f", at_most, None),
    }
    for key, (word, style, judge, target) in measures.items():
        figures = [each[key] for each in evaluations]
        idle = median(each[f"idle_{key}"] for each in evaluations)
        name = f"{title}: {word} (doing nothing: {idle:{style}})"
        yield (
            Result(name, spread(figures, style))
            if target is None
            else judge(name, figures, style, target)
        )
