"""Measure a trained policy on episodes whose seeds training never used."""

import json
import sys
from contextlib import closing, redirect_stdout
from typing import Any

from voltrl.cli.stored_run import StoredRun, make_parser, open_run
from voltrl.envs.seeds import Purpose, env_seeds, seed_global_streams
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.metrics import summarize, without_nan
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
        metrics = measure(open_run(options), options.episodes, options.max_episode_steps)
    if options.json:
        print(json.dumps(without_nan(metrics)))
    else:
        for name, metric in metrics.items():
            print(f"{name:23} {metric:{'' if isinstance(metric, str) else '.6g'}}")


def measure(
    run: StoredRun, count: int, max_episode_steps: int = EvalSettings.max_episode_steps
) -> dict[str, Any]:
    policy, env, seed, deterministic, _ = run
    settings = EvalSettings(
        episodes=count, deterministic=deterministic, max_episode_steps=max_episode_steps
    )
    seeds = env_seeds(seed, Purpose.TEST, 0, env_count(settings.episodes, env.num_envs))
    seed_global_streams(seeds[0])
    with closing(Evaluator(env, seeds, settings)) as evaluator:
        policy.env_spec.require_compatible(evaluator.env_spec)
        if policy.env_spec.label != evaluator.env_spec.label:
            trained, now = policy.env_spec.label, evaluator.env_spec.label
            print(f"Note: it was trained on the {trained}, and this is the {now}.", file=sys.stderr)
        episodes = evaluator.play(policy, settings.episodes)
    metrics = summarize(episodes, evaluator.env_spec.score)
    return {
        **({"label": evaluator.env_spec.label} if evaluator.env_spec.label else {}),
        "episodes": len(episodes),
        "return_mean": metrics.pop("return"),
        "return_sem": metrics.pop("return_sem"),
        **metrics,
    }
