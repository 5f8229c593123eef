"""Play an environment at random, and name what would silently spoil training in it."""

import argparse
import math
import textwrap
from typing import Any

from voltrl.cli import explaining_failures
from voltrl.cli.printing import wrapped
from voltrl.cli.stored_run import env_settings
from voltrl.cli.train import compose_or_sweep
from voltrl.cli.typed import whole_number
from voltrl.envs.detecting import as_env_settings
from voltrl.evaluation.checking import EnvChecker
from voltrl.settings import EnvSettings, Range, SetupError
from voltrl.utils.machine import one_torch_thread, usable_cores

# What a small policy and the collector cost for each step of a whole batch.
_SECONDS_PER_BATCH_STEP = 4e-4
_FEWEST_ENVS_EACH, _MOST_ENVS_EACH = 4, 64


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl check", description=__doc__)
    parser.register("type", int, whole_number)
    parser.add_argument("settings", nargs="+", metavar="env=CHOICE | env.KEY=VALUE")
    parser.add_argument("--steps", type=int, default=2500, help="of each of four copies, at most")
    parser.add_argument("--seconds", type=float, default=20, help="stop playing after this long")
    parser.add_argument("--config-dir", help="your own folder of groups, as for `voltrl train`")
    parser.add_argument("--trust", action="store_true", help="import from a run folder you are in")
    options = parser.parse_intermixed_args(arguments)
    Range(above=0).require("--steps", options.steps)
    Range(above=0).require("--seconds", options.seconds)
    if not any(word.startswith("env=") for word in options.settings):
        raise SetupError("Name the environment, as in: voltrl check env=gym env.id=my_module:MyEnv")
    folder = ["--config-dir", options.config_dir] if options.config_dir else []
    (config,) = compose_or_sweep([*folder, *options.settings, "tuned=none"])
    env = env_settings(config["data"]["init_args"]["env"] | {"lost": []}, {})
    if _report(env, options.steps, options.seconds):
        raise SystemExit(1)


def check(env: Any, steps: int = 2500, seconds: float = 20) -> list[str]:
    """Print what `voltrl check` would, and return the problems that are certain.

    Args:
        env: whatever `voltrl.train` takes.
        steps, seconds: how long each of a few copies is played, at most.
    """
    with explaining_failures():
        return _report(as_env_settings(env), steps, seconds)


def _report(env: EnvSettings, steps: int, seconds: float) -> list[str]:
    with one_torch_thread():
        checker = EnvChecker(env, steps, seconds)

    for name, group in checker.env_spec.groups.items() if checker.env_spec else ():
        _say(f"{name} ({group.agents}): sees {group.observation}, and chooses {group.action}.")
    _say(f"Played {checker.steps:,} steps and {len(checker.lengths):,} whole episodes.")
    if each := checker.seconds_per_step:
        advice = "" if checker.single_instance else f" Try {_suggestion(each)}."
        _say(f"It takes {1 / each:,.0f} steps a second on one core.{advice}")
    for certain, text in checker.findings:
        _say(f"{'Problem' if certain else 'Warning'}: {text}")
    if not checker.findings:
        _say("Nothing is amiss.")
    return [text for certain, text in checker.findings if certain]


def _suggestion(seconds_per_step: float) -> str:
    """Enough environments each to outweigh the policy's cost, and more workers if they are slow."""
    each = 2 ** math.ceil(math.log2(_SECONDS_PER_BATCH_STEP / seconds_per_step))
    each, cores = min(max(each, _FEWEST_ENVS_EACH), _MOST_ENVS_EACH), usable_cores()
    workers = cores if each == _FEWEST_ENVS_EACH else cores // 2
    return f"workers={workers if cores > 1 else 0} env.num_envs={each * max(workers, 1)}"


def _say(text: str) -> None:
    print(wrapped(textwrap.shorten(text, 600)))
