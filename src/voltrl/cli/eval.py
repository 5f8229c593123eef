"""Measure a trained policy on episodes whose seeds training never used."""

import argparse
import json
import sys
from contextlib import closing, redirect_stdout
from functools import reduce
from typing import Any

import jsonargparse
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from voltrl.cli.errors import explain_hydra, explain_jsonargparse
from voltrl.envs.seeds import Purpose, env_seeds, seed_global_streams
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.figures import summarize, without_nan
from voltrl.policies.stored import policy_from, read_checkpoint
from voltrl.settings import EnvSettings, EvalSettings, SetupError
from voltrl.settings.classes import import_class, require_trust


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl eval", description=__doc__)
    parser.add_argument("run", help="a checkpoint, or a run folder for its latest checkpoint")
    parser.add_argument(
        "changes", nargs="*", metavar="env.KEY=VALUE", help="change the environment"
    )
    parser.add_argument("--episodes", type=int, default=30, help="how many (default: %(default)s)")
    parser.add_argument(
        "--sample",
        action=argparse.BooleanOptionalAction,
        help="sample actions, or take the likeliest (default: as the run's evaluations did)",
    )
    parser.add_argument(
        "--seed", type=int, help="another set of episodes (default: the run's seed)"
    )
    parser.add_argument(
        "--max-episode-steps",
        type=int,
        default=EvalSettings.max_episode_steps,
        help="score an episode as it stands after this many steps (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--trust", action="store_true", help="import classes that the run names")
    options = parser.parse_intermixed_args(arguments)

    # Environments like to print, and standard output is for the result alone.
    with redirect_stdout(sys.stderr):
        figures = _evaluate(options)
    if options.json:
        print(json.dumps(without_nan(figures)))
    else:
        print("\n".join(f"{name:20}{figure:.6g}" for name, figure in figures.items()))


def _evaluate(options: argparse.Namespace) -> dict[str, float]:
    checkpoint = read_checkpoint(options.run)
    stored, policy = checkpoint["voltrl"], policy_from(checkpoint)
    env = _env_settings(stored["env"], options.changes, options.trust)
    settings = EvalSettings(
        episodes=options.episodes,
        deterministic=stored["eval"]["deterministic"]
        if options.sample is None
        else not options.sample,
        max_episode_steps=options.max_episode_steps,
    )
    seed = stored["seed"] if options.seed is None else options.seed
    seeds = env_seeds(seed, Purpose.TEST, 0, env_count(settings.episodes, env.num_envs))
    seed_global_streams(seeds[0])
    with closing(Evaluator(env, seeds, settings)) as evaluator:
        policy.layout.require_compatible(evaluator.env.layout)
        episodes = evaluator.play(policy, settings.episodes)
    figures = summarize(episodes, policy.layout.score)
    return {
        "episodes": len(episodes),
        "return_mean": figures.pop("return"),
        "return_sem": figures.pop("return_sem"),
        **figures,
    }


def _env_settings(stored: dict[str, Any], changes: list[str], trust: bool) -> EnvSettings:
    require_trust(stored["class_path"], trust)
    cls = import_class(stored["class_path"], EnvSettings)
    config, changed = {"env": stored["init_args"]}, []
    try:
        overrides = OverridesParser.create().parse_overrides(changes)
    except HydraException as error:
        raise explain_hydra(error) from error
    for override in overrides:
        changed.append(override.key_or_group)
        *parents, key = changed[-1].split(".")
        if parents not in (["env"], ["env", "kwargs"]):
            raise SetupError(f"{changed[-1]} cannot be changed here. Give only env.KEY=VALUE.")
        reduce(lambda node, name: node.setdefault(name, {}), parents, config)[key] = (
            override.value()
        )
    for name in stored["lost"]:
        if not name.startswith(tuple(changed)):
            raise SetupError(
                f"{name} was an object that a checkpoint cannot hold. Give it as {name}=VALUE, "
                "or evaluate from Python with voltrl.load."
            )
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, "env")
    try:
        return parser.instantiate(parser.parse_object(config)).env
    except jsonargparse.ArgumentError as error:
        raise explain_jsonargparse(str(error)) from error
