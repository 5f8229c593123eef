"""Measure a trained policy on episodes whose seeds training never used."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from voltrl.cli.stored_run import StoredRun, make_parser, open_run
from voltrl.evaluation import episodes
from voltrl.evaluation.metrics import without_nan
from voltrl.settings import EvalSettings

EPISODES = 30


def main(arguments: list[str]) -> None:
    parser = make_parser("eval", __doc__)
    parser.add_argument("--episodes", type=int, default=EPISODES, help="default: %(default)s")
    parser.add_argument(
        "--max-episode-steps",
        type=int,
        default=EvalSettings.max_episode_steps,
        help="score an episode as it stands after this many steps (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)

    # Environments like to print, and standard output is for the result alone.
    with redirect_stdout(sys.stderr):
        run = open_run(options)
        typed = [change.lstrip("+").partition("=")[0] for change in options.changes]
        episodes.require_same_rivals(run.policy, run.env, typed)
        metrics = measure(run, options.episodes, options.max_episode_steps)
    if options.json:
        print(json.dumps(without_nan(metrics)))
    else:
        for name, metric in metrics.items():
            print(f"{name:23} {metric:{'' if isinstance(metric, str) else '.6g'}}")


def measure(
    run: StoredRun, count: int, max_episode_steps: int = EvalSettings.max_episode_steps
) -> dict[str, Any]:
    settings = EvalSettings(
        episodes=count, deterministic=run.deterministic, max_episode_steps=max_episode_steps
    )
    return episodes.measure(run.policy, run.env, run.seed, settings)
