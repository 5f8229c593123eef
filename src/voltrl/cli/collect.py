"""Record a trained policy's episodes as a Minari data set."""

from pathlib import Path
from statistics import fmean

from voltrl.cli.stored_run import make_parser, open_run
from voltrl.evaluation.collecting import collect
from voltrl.settings import EvalSettings, Range


def main(arguments: list[str]) -> None:
    parser = make_parser("collect", __doc__)
    parser.add_argument("--episodes", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--output", "-o", type=Path, required=True, help="a new folder")
    options = parser.parse_intermixed_args(arguments)
    Range(at_least=1).require("--episodes", options.episodes)

    run, folder = open_run(options), options.output.expanduser()
    settings = EvalSettings(episodes=options.episodes, deterministic=run.deterministic)
    returns = collect(run.policy, run.env, run.seed, settings, folder)
    print(
        f"Wrote {len(returns):,} episodes to {folder}. Their mean return is {fmean(returns):.6g}."
    )
