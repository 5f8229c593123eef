"""Search for better settings on this machine, and confirm them on new seeds."""

import argparse
import time
from contextlib import suppress
from functools import partial
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, QuotedString, RangeSweep

from voltrl.cli.composing import command_of, compose, with_default_env
from voltrl.cli.typed import parsed_overrides, whole_number
from voltrl.runs.resolver import Command
from voltrl.runs.search.searching import Task, search
from voltrl.runs.search.space import FloatDistribution
from voltrl.settings import SetupError
from voltrl.utils.flat import Flat, typed

_SWEEPS = (
    "To search your own values in place of the algorithm's, give several, as in "
    "algo.epochs=2,4,8, 'algo.n_step=range(1,6)' or 'algo.lr=tag(log,interval(1e-4,1e-2))'."
)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl tune", description=__doc__, epilog=_SWEEPS)
    parser.register("type", int, whole_number)
    parser.add_argument("settings", nargs="+", metavar="KEY=VALUE", help="as for `voltrl train`")
    parser.add_argument("--trials", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=5, help="to confirm on (default: %(default)s)")
    parser.add_argument("--jobs", type=int, help="trials at a time (default: one for each core)")
    parser.add_argument("--config-dir", action="append", default=[], help="as for `voltrl train`")
    parser.add_argument("--trust", action="store_true", help="import from a run folder you are in")
    options = parser.parse_intermixed_args(arguments)
    words = with_default_env(options.settings)
    pairs = list(zip(words, parsed_overrides(words), strict=True))
    space = {x.key_or_group: _values(x) for _, x in pairs if x.is_sweep_override()}
    fixed = [word for word, x in pairs if not x.is_sweep_override()]
    resolve = partial(_resolve, fixed, options.config_dir, options.trust)
    task = Task(resolve, partial(_train, resolve))
    try:
        search(task, options.trials, space or None, options.seeds, options.jobs, None)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _values(override: Any) -> Any:
    sweep = override.value()
    if isinstance(sweep, ChoiceSweep | RangeSweep):
        return [x.text if isinstance(x, QuotedString) else x for x in override.sweep_iterator()]
    if isinstance(sweep, IntervalSweep):
        with suppress(ValueError):
            return FloatDistribution(sweep.start or 0, sweep.end or 0, log="log" in sweep.tags)
    raise SetupError(f"The search cannot try {override.input_line}. {_SWEEPS}")


def _resolve(words: list[str], folders: list[str], trust: bool, settings: Flat) -> Command:
    others = [word for word in words if word.lstrip("+").partition("=")[0] not in settings]
    own = [typed({key: value}) for key, value in settings.items()]
    return command_of(*compose([*others, *own], folders, trust), trust)


def _train(resolve: Any, settings: Flat) -> None:
    from voltrl.runs import training

    training.train(resolve(settings), time.monotonic())
