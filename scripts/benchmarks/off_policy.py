"""SAC and DQN: whether their defaults learn, how soon, and in how much memory."""

import argparse
import sys
from collections.abc import Iterator
from math import inf

from benchmarks.measuring import HERE, Result, Run, at_least, at_most, note, output, runs, spread

_OFTEN = "eval.every_steps=10000"
# These runs are timed, and `voltrl eval` judges them afterwards.
_AT_ONCE = "eval.confirm_episodes=0"
_CHEETAH = (
    "algo=sac",
    "env=halfcheetah",
    "tuned=none",
    "total_steps=100000",
    _OFTEN,
    "eval.episodes=3",
)
_CHEETAH_MARK = 6000
_FORMS = {
    "plain": ("policy.layer_norm=false",),
    "layer norm, the default": (),
    "CrossQ": ("algo.critic_form=crossq",),
    "SimBa": ("algo.critic_form=simba", "algo.critic_hidden=[128]"),
}


def sac(options: argparse.Namespace) -> Iterator[Result]:
    # The most whole rollouts that fit in 10,000 steps.
    yield from _learns(options, "sac", "Pendulum-v1", -200, 9984, 100, "eval.every_steps=2000")
    yield from _learns(
        options, "sac", "Walker2d-v5", 3000, 300_000, 20, "stop_at_score=3300", _AT_ONCE, _OFTEN
    )


def dqn(options: argparse.Namespace) -> Iterator[Result]:
    for name, mark, stop in [
        ("LunarLander-v3", 200, 230),
        ("CartPole-v1", 475, 495),
        ("MountainCar-v0", -120, -110),
    ]:
        until = (f"stop_at_score={stop}", "eval.confirm_episodes=30", _OFTEN)
        yield from _learns(options, "dqn", name, mark, 200_000, 100, *until)
    # It has no time limit and no chance, so one episode that may be cut short says all.
    short = ("eval.episodes=1", "eval.max_episode_steps=100")
    yield from _learns(options, "dqn", "CliffWalking-v1", -13, 30_000, 1, *short)


def dqn_pong(options: argparse.Namespace) -> Iterator[Result]:
    trained = list(runs(options.seeds, "algo=dqn", "env=pong"))
    yield at_least("Pong, dqn", [run.evaluate(10)["return_mean"] for run in trained], "+.1f", 18)
    yield at_most("Pong, dqn: steps", [run.steps for run in trained], ",.0f", 600_000)
    yield Result("Pong, dqn: seconds", spread([run.seconds for run in trained], ",.0f"))


def replay_memory(options: argparse.Namespace) -> Iterator[Result]:
    """Few updates, since they take time and no lasting memory."""
    game = ("env=atari", "env.id=breakout", "total_steps=1000000", "workers=0", "eval.episodes=1")
    little = ("replay.updates_per_step=0.0005", "eval.max_episode_steps=100")
    trained = list(runs(options.seeds, "algo=dqn", *game, *little))
    stored = [run.logged("replay/transitions")[-1] for run in trained]
    yield Result("Breakout at 84x84: transitions stored", spread(stored, ",.0f"))
    yield at_most("Peak memory of the run, GB", [x.peak_bytes / 1e9 for x in trained], ".2f", 8)
    files = [sum(f.stat().st_size for f in x.folder.glob("*/replay-*")) / 1e9 for x in trained]
    yield Result("Replay files, GB", spread(files, ".2f"))


def sac_race(options: argparse.Namespace) -> Iterator[Result]:
    """A peer is stopped once it has had the time that the target allows it."""
    trained = list(runs(options.seeds, *_CHEETAH, f"stop_at_score={_CHEETAH_MARK + 100}", _AT_ONCE))
    returns = [run.evaluate(10)["return_mean"] for run in trained]
    yield at_least("HalfCheetah-v5, sac", returns, ",.0f", _CHEETAH_MARK)
    steps, seconds = zip(*map(_at_the_mark, trained), strict=True)
    yield at_most("Steps to 6,000", steps, ",.0f", 100_000)
    yield Result("Seconds of training to 6,000", spread(seconds, ",.0f"))
    peers = {"SB3": ("stable_baselines3", sys.executable, 4), "SBX": ("sbx", options.sbx, 1)}
    for name, (library, python, target) in peers.items():
        if python is None:
            yield Result(f"{name}: times voltrl's seconds", "not run: --sbx is missing", met=False)
            continue
        found = []
        for seed, ours, run in zip(options.seeds, seconds, trained, strict=True):
            limit = target * min(ours, run.seconds)
            race = (library, "HalfCheetah-v5", _CHEETAH_MARK, limit, seed)
            printed = output(HERE / "sb3_sac.py", *race, python=python).splitlines()[-1]
            note(name, f"seed {seed}: {printed}")
            theirs, its_steps, score = map(float, printed.split())
            found.append((theirs / ours, its_steps, score))
        ratios, its_steps_each, scores = zip(*found, strict=True)
        yield at_least(f"{name}: stopped at this multiple of those", ratios, ".1f", target)
        yield Result(f"{name}: steps by then", spread(its_steps_each, ",.0f"))
        yield Result(f"{name}: return by then", spread(scores, ",.0f"))


def sac_forms(options: argparse.Namespace) -> Iterator[Result]:
    yield from _race_of_forms(options, "HalfCheetah", *_CHEETAH)


def sac_forms_walker(options: argparse.Namespace) -> Iterator[Result]:
    """The same on a task whose episodes terminate."""
    task = (word.replace("halfcheetah", "walker2d") for word in _CHEETAH)
    yield from _race_of_forms(options, "Walker2d", *task)


def choosing(options: argparse.Namespace) -> Iterator[Result]:
    """Each with the settings that it has by itself, which for ES are tuned ones."""
    for algo, every in {"ppo": 20_000, "sac": 2500, "es": 50_000}.items():
        limits = ("max_seconds=60", f"eval.every_steps={every}", "eval.episodes=2", "workers=0")
        trained = list(runs(options.seeds, f"algo={algo}", "env=halfcheetah", *limits))
        returns = [run.logged("eval/return")[-1] for run in trained]
        yield Result(f"HalfCheetah in one minute, {algo}", spread(returns, ",.0f"))
        yield Result("Its steps", spread([run.steps for run in trained], ",.0f"))


def _race_of_forms(options: argparse.Namespace, task: str, *command: str) -> Iterator[Result]:
    for name, settings in _FORMS.items():
        trained = list(runs(options.seeds, *command, "max_seconds=120", *settings))
        returns = [run.logged("eval/return")[-1] for run in trained]
        yield Result(f"{task} in two minutes, {name}", spread(returns, ",.0f"))
        yield Result("Its steps", spread([run.steps for run in trained], ",.0f"))


def _learns(
    options: argparse.Namespace,
    algo: str,
    name: str,
    mark: int,
    budget: int,
    episodes: int,
    *settings: str,
) -> Iterator[Result]:
    """The last policy is judged on new episodes, so a run stops some way past the mark."""
    task = (f"algo={algo}", "env=gym", f"env.id={name}", f"total_steps={budget}")
    trained = list(runs(options.seeds, *task, "tuned=none", *settings))
    returns = [run.evaluate(episodes)["return_mean"] for run in trained]
    yield at_least(f"{name}, {algo}", returns, ",.0f", mark)
    yield Result("Its steps", spread([run.steps for run in trained], ",.0f"))
    yield Result("Its seconds", spread([run.seconds for run in trained], ",.0f"))


def _at_the_mark(run: Run) -> tuple[float, float]:
    """The steps and the seconds until an evaluation has it, without start-up and evaluations."""
    columns = (run.logged("eval/score", name) for name in (None, "env_steps", "wall_seconds"))
    evaluating = run.logged("perf/evaluating_seconds")
    began = run.logged("updates", "wall_seconds")[0]
    for count, (score, steps, seconds) in enumerate(zip(*columns, strict=True), 1):
        if score >= _CHEETAH_MARK:
            return steps, seconds - began - sum(evaluating[:count])
    return inf, inf
