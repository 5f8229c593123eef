"""Report on runs of RICE-N, or pack one as a submission."""

import argparse
import json
import zipfile
from contextlib import closing
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from voltrl.cli.eval import EPISODES, measure
from voltrl.cli.stored_run import StoredRun, make_parser, open_run, output_file
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.metrics import without_nan
from voltrl.migrations import current_format
from voltrl.policies import stored
from voltrl.policies.actor import Actor
from voltrl.runs.files import write_output
from voltrl.settings import SetupError
from voltrl.tasks.rice import files, loading
from voltrl.tasks.rice.economy import hypervolume
from voltrl.tasks.rice.env import RiceEnv
from voltrl.tasks.rice.report import (
    Series,
    Shown,
    plot_by_year,
    plot_plane,
    series_files,
    series_of,
)
from voltrl.tasks.rice.settings import RiceSettings
from voltrl.tasks.rice.world import World
from voltrl.utils.objects import settings_to_plain


class _Played(NamedTuple):
    """One episode of a run, and the run's scores."""

    settings: RiceSettings
    world: World
    series: Series
    years: np.ndarray
    scores: dict[str, Any]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl rice", description=__doc__)
    parser.add_argument("command", choices=("report", "submit"))
    command = parser.parse_args(arguments[:1]).command
    {"report": _report, "submit": _submit}[command](arguments[1:])


def _report(arguments: list[str]) -> None:
    """Save an episode of each run, plot them, and place the runs on the climate-economy plane."""
    parser = make_parser("rice report", _report.__doc__, several=True)
    where = "the folder to write (default: report in a single run's folder, or else rice-report)"
    parser.add_argument("--output", "-o", type=Path, help=where)
    options = parser.parse_intermixed_args(arguments)
    words = [options.run, *options.changes]
    options.changes = [word for word in words if word.lstrip("+").startswith("env.")]
    names = [word for word in words if word not in options.changes]
    if not names:
        raise SetupError("There is no run to report on. Name one.")
    runs = [
        _play(name, open_run(argparse.Namespace(**vars(options) | {"run": name}))) for name in names
    ]
    first = Path(options.run).expanduser()
    alone = len(runs) == 1 and first.is_dir()
    folder = options.output or (first / "report" if alone else Path("rice-report"))

    for number, run in enumerate(runs, 1):
        for name, content in series_files(run.series, run.years).items():
            write_output(folder / (f"run{number}" if len(runs) > 1 else "") / name, content)
    points = [(run.scores["climate_index"], run.scores["economic_index"]) for run in runs]
    listed = [{"run": name, **run.scores} for name, run in zip(names, runs, strict=True)]
    write_output(
        folder / "scores.json", _json({"hypervolume": hypervolume(points), "runs": listed})
    )

    shown = [
        Shown(f"{name} ({run.scores['label']})", run.series, run.years, point)
        for name, run, point in zip(names, runs, points, strict=True)
    ]
    write_output(folder / "by-year.png", plot_by_year(shown))
    write_output(folder / "plane.png", plot_plane(shown))
    for label, _, _, (climate, economic) in shown:
        print(f"{label}: climate index {climate:.3f}, economic {economic:.3f}")
    print(f"Hypervolume {hypervolume(points):.3f}. Wrote {folder}")


def _submit(arguments: list[str]) -> None:
    """Write one zip with all that `voltrl eval` needs to reproduce a run's scores."""
    parser = make_parser("rice submit", _submit.__doc__, "submission.zip")
    options = parser.parse_intermixed_args(arguments)
    output = output_file(options, "submission.zip")
    if output.resolve() == Path(options.run).expanduser().resolve():
        raise SetupError(f"Cannot write the archive to {output}. Give another --output NAME.zip.")
    run = open_run(options)
    played = _play(options.run, run)

    protocol = loading.load_protocol(played.settings.chosen_protocol)
    env, checkpoint = settings_to_plain(played.settings, "env"), run.checkpoint
    del env["init_args"]["num_regions"], env["init_args"]["world_seed"]
    env["init_args"] |= {"regions": stored.THIS_ARCHIVE, "region_defaults": None}
    for name in played.settings.user_code():
        env["init_args"]["protocol"] = f"{stored.THIS_ARCHIVE}:{name.rpartition(':')[2]}"
    facts = checkpoint["voltrl"] | {"env": env, "seed": run.seed}
    facts["eval"]["deterministic"] = run.deterministic
    weights = BytesIO()
    torch.save({"voltrl": facts, "state_dict": checkpoint["state_dict"]}, weights)
    settings = {
        "env": env["init_args"],
        "policy": facts["policy"]["settings"],
        "env_steps": facts["progress"]["env_steps"],
        "seed": run.seed,
        "deterministic": run.deterministic,
    }
    world = files.world_files(played.world)
    contents: dict[str, str | bytes] = {
        files.DESCRIPTION_FILE: _json(
            {"format": current_format("submission"), **settings, "scores": played.scores}
        ),
        stored.CHECKPOINT_IN_ARCHIVE: weights.getvalue(),
        files.PROTOCOL_FILE: protocol.source,
        **{files.WORLD_FOLDER + name: text for name, text in world.items()},
        **series_files(played.series, played.years),
    }
    packed = BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in contents.items():
            zipped.writestr(name, content)
    for name in played.settings.user_code():
        loading.run_source(protocol.source, output.name, name.rpartition(":")[2])
    write_output(output, packed.getvalue())
    print(f"Wrote {output} ({played.scores['label']}, return {played.scores['return_mean']:.3f})")


@torch.no_grad()
def _play(name: str, run: StoredRun) -> _Played:
    """Evaluate a run, and record the series of one more episode."""
    if not isinstance(run.env, RiceSettings):
        raise SetupError(f"{name} was not trained on env=rice. Name a run that was.")
    if run.env.max_episode_steps is not None:
        raise SetupError("The indices are for whole episodes. Add env.max_episode_steps=null.")
    scores = without_nan(measure(run, EPISODES))
    with closing(RiceEnv(run.env, env_seeds(run.seed, Purpose.TEST, 0, 1))) as env:
        env.use_global_state(central=False)
        runner, step = Actor(run.policy, env, run.seed, run.deterministic), env.reset()
        states = [env.state]
        while not step["done"]:
            step = env.step(runner(step))["next"]
            states.append(env.state)
    series, given = series_of(states), env.world.values
    years = given["first_year"] + given["years_per_period"] * series["activity_timestep"][:, 0]
    return _Played(run.env, env.world, series, years, scores)


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
