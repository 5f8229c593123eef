"""Measure a trained policy on episodes whose seeds training never used."""

import argparse
import json
import sys
from contextlib import closing, redirect_stdout

from voltrl.cli.stored_run import make_parser, open_run
from voltrl.envs.seeds import Purpose, env_seeds, seed_global_streams
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.figures import summarize, without_nan
from voltrl.settings import EvalSettings


def main(arguments: list[str]) -> None:
    parser = make_parser("eval", __doc__)
    parser.add_argument("--episodes", type=int, default=30, help="how many (default: %(default)s)")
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
        figures = _evaluate(options)
    if options.json:
        print(json.dumps(without_nan(figures)))
    else:
        print("\n".join(f"{name:23} {figure:.6g}" for name, figure in figures.items()))


def _evaluate(options: argparse.Namespace) -> dict[str, float]:
    policy, env, seed, deterministic = open_run(options)
    settings = EvalSettings(
        episodes=options.episodes,
        deterministic=deterministic,
        max_episode_steps=options.max_episode_steps,
    )
    seeds = env_seeds(seed, Purpose.TEST, 0, env_count(settings.episodes, env.num_envs))
    seed_global_streams(seeds[0])
    with closing(Evaluator(env, seeds, settings)) as evaluator:
        policy.layout.require_compatible(evaluator.layout)
        episodes = evaluator.play(policy, settings.episodes)
    figures = summarize(episodes, evaluator.layout.score)
    return {
        "episodes": len(episodes),
        "return_mean": figures.pop("return"),
        "return_sem": figures.pop("return_sem"),
        **figures,
    }
