"""`voltrl.train`: the command's twin, for a script or a notebook."""

import gc
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException
from hydra.types import RunMode
from jsonargparse import Namespace
from lightning.pytorch import Callback
from omegaconf import OmegaConf

from voltrl.cli import explaining_failures, fit, schema
from voltrl.cli.compose import as_stored, command_of, to_fit_config
from voltrl.cli.errors import ALIASES, explain_hydra, unknown_setting
from voltrl.cli.resume import resumed_config
from voltrl.cli.train import mended_hydra
from voltrl.envs.detecting import as_env_settings, is_choice
from voltrl.evaluation.streams import own_streams
from voltrl.plugins import CONFIGS
from voltrl.policies.policy import Policy
from voltrl.policies.stored import policy_from, read_checkpoint
from voltrl.runs.folder import holds_work, recorded_defaults, stored_settings
from voltrl.runs.result import Run
from voltrl.runs.stored import read_record
from voltrl.runs.trainer import listed
from voltrl.settings import AlgoSettings, EnvSettings, SetupError
from voltrl.settings.ranges import Settings
from voltrl.utils.flat import Command, Flat, flatten, kwargs_in, scalars
from voltrl.utils.imports import class_path, untagged
from voltrl.utils.objects import as_plain, with_named_paths

_GROUPS = ("algo", "env", "policy", "logger", "tuned")
_DEFAULT: Any = ...


def train(
    env: Any,
    algo: str | AlgoSettings = _DEFAULT,
    total_steps: int | None = _DEFAULT,
    seed: int = _DEFAULT,
    run_dir: str | os.PathLike[str] | None = _DEFAULT,
    callbacks: Sequence[Callback] | Callback | None = (),
    settings: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    trust: bool = False,
    **top_level: Any,
) -> Run:
    """Train as `voltrl train` does, with the same tuned settings and run folder.

    Args:
        env: a Gymnasium id or a choice of `env=`; a Gymnasium, PettingZoo or TorchRL environment,
            its class, or a function that makes one; or an `EnvSettings`.
        algo: a choice of `algo=`, or its settings. `configs/python.yaml` has the default.
        total_steps, seed, run_dir: as on the command line, and with its defaults.
        callbacks: Lightning's.
        settings: any keys of the command line, such as `{"algo.lr": 1e-3, "policy": "lstm"}`. A
            class or a function may stand where the command takes an import path.
        resume: go on with the run in `run_dir`, under its stored settings where none are given, and
            return it even if it is finished. If the folder holds no run, one is started.
        trust: let that folder's settings and checkpoint run the code that they name.
        top_level: more of them, such as `workers=2` or `init_from=run`.
    """
    began = time.monotonic()
    if "callback" in top_level:
        raise SetupError("callback is not a setting. Did you mean callbacks?")
    named = {"algo": algo, "total_steps": total_steps, "seed": seed, "run_dir": run_dir}
    with _leaving_the_process_as_it_was(), explaining_failures():
        choices, values = _sorted_out(env, settings or {}, named | top_level)
        return _train(choices, values, _checked(callbacks), began, resume, trust)


@contextmanager
def _leaving_the_process_as_it_was() -> Iterator[None]:
    threads, variables = torch.get_num_threads(), dict(os.environ)
    try:
        with own_streams():
            yield
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        torch.set_num_threads(threads)
        for name in os.environ.keys() - variables:
            del os.environ[name]
        os.environ.update(variables)
        # The Trainer, the algorithm and the replay buffers refer to one another.
        gc.collect()


def _train(
    choices: dict[str, str],
    values: Flat,
    callbacks: list[Callback],
    began: float,
    resume: bool,
    trust: bool,
) -> Run:
    # The Trainer's objects say how to watch a run, and not what it is.
    objects = {k: v for k, v in values.items() if k.startswith("trainer.") and _holds_objects(v)}
    config = _compose(choices, {k: as_plain(v) for k, v in values.items() if k not in objects})
    if resume:
        config = _with_stored_settings(config, choices, values, trust)
    finish = partial(_put_in, values, objects, callbacks)
    training = fit.fit(config | {"trust": bool(trust)}, began, finish, resume)
    algorithm, folder = training.algorithm, training.folder.path
    checkpoint = read_checkpoint(folder)
    named_here = [algorithm.policy_settings.encoder, class_path(algorithm.network_class)]
    stored = checkpoint["voltrl"]["policy"]["settings"]
    if untagged(stored["encoder"]) == untagged(named_here[0]):
        # A finished run's checkpoint has the name that an earlier process gave the encoder.
        stored["encoder"] = named_here[0]
    score = read_record(folder / "summary.json")["eval_score"]
    return Run(folder.absolute(), score, policy_from(checkpoint, named_here), training.data.env)


def _with_stored_settings(
    config: Flat, choices: dict[str, str], values: Flat, trust: bool
) -> dict[str, Any]:
    """The settings of the run in `run_dir`, and over them all that the call has chosen."""
    if not config["run_dir"]:
        raise SetupError("resume=True needs the run to go on with. Name its folder as run_dir.")
    if not holds_work(folder := Path(config["run_dir"]).expanduser()):
        return config
    command = Command.from_plain(config["command"])
    keys = {*as_stored(values), "env.class_path"}
    for group, choice in choices.items():
        keys |= command.defaults.groups.get(f"{group}={choice}", {}).keys()
    keys |= {"model.class_path", "data.class_path"} if "algo" in choices else set()
    keys |= {"model.class_path"} if "module" in values else set()
    starts, stored = tuple(f"{key}." for key in keys), stored_settings(folder)
    chosen = {key: x for key, x in flatten(config).items() if f"{key}.".startswith(starts)}
    began_with = recorded_defaults(folder) or command.defaults
    other_algo = "algo" in choices and began_with.classes[0] != command.defaults.classes[0]
    if other_algo or any(chosen[k] != stored.get(k) for k in chosen if k.endswith("class_path")):
        # The folder refuses these, and names the differences.
        return config
    return resumed_config(folder, chosen, bool(trust))


def _sorted_out(env: Any, settings: Mapping[str, Any], named: Flat) -> tuple[dict[str, str], Flat]:
    """The choice for each group, and the other settings under their dotted keys."""
    given = [*settings.items(), *(pair for pair in named.items() if pair[1] is not _DEFAULT)]
    pairs = [pair for key, value in given for pair in _spread(key, value)]
    if "env" in dict(pairs):
        raise SetupError("The environment is train's first argument. Take env out of settings.")
    if isinstance(env, str) and is_choice(env):
        pairs.insert(0, ("env", env))
    else:
        pairs[:0] = _spread("env", as_env_settings(env, kwargs_in(dict(pairs))))
    values = dict(pairs)
    choices = {group: values.pop(group) for group in _GROUPS if group in values}
    if isinstance(module := values.get("module"), type):
        values["module"] = f"{module.__module__}.{module.__qualname__}"
    if isinstance(run := values.get("init_from"), Run) and run.policy.settings.has_own_encoder:
        # The program has imported it already, so it needs no trust.
        values.setdefault("policy.encoder", run.policy.settings.encoder)
    return choices, values


def _spread(key: Any, value: Any) -> Iterator[tuple[str, Any]]:
    key = ALIASES.get(key := str(key).lstrip("+"), key)
    if isinstance(value, AlgoSettings | EnvSettings):
        yield key, schema.choice_for(key, type(value))
    if isinstance(value, Settings):
        value = {name: getattr(value, name) for name in value.given_fields()}
    if isinstance(value, Mapping) and "kwargs." not in key and not key.startswith("trainer."):
        yield from (pair for name, x in value.items() for pair in _spread(f"{key}.{name}", x))
    elif key in _GROUPS and not isinstance(value, str | None):
        policy = "init_from" if isinstance(value, Policy | Run) else None
        instead = {"algo": "module", "logger": "trainer.logger", "policy": policy}.get(key)
        other = f", or pass this as {instead}" if instead else ""
        if key == "policy" and isinstance(value, torch.nn.Module) and not instead:
            other = ", or name an encoder's class as policy.encoder"
        raise SetupError(f"{key} cannot take {value!r:.60}. Give the name of a choice{other}.")
    else:
        yield key, value


def _checked(callbacks: Any) -> list[Callback]:
    for each in listed(callbacks):
        if not isinstance(each, Callback):
            raise SetupError(
                f"callbacks has a {type(each).__name__}. Give instances of lightning.Callback."
            )
    return listed(callbacks)


def _holds_objects(value: Any) -> bool:
    return not all(isinstance(x, str | int | float | None) for x in scalars(value))


def _compose(choices: dict[str, str], values: Flat) -> dict[str, Any]:
    """With a loader of its own, since the caller may be a Hydra application too."""
    schema.register()
    if not isinstance(version.getbase(), version.Version):
        version.setbase("1.3")
    loader = ConfigLoaderImpl(create_config_search_path(str(CONFIGS)))
    words = [f"{group}={'null' if name is None else name}" for group, name in choices.items()]
    try:
        with mended_hydra(may_set_mode=False):
            composed = loader.load_configuration("python", words, RunMode.RUN, from_shell=False)
    except HydraException as error:
        raise explain_hydra(error) from error
    OmegaConf.set_struct(composed, False)
    chosen = dict(composed.pop("hydra").runtime.choices)
    known = flatten(OmegaConf.to_container(composed))
    for key, value in values.items():
        value = _escaped(value)
        head, free, name = key.partition("kwargs.")
        opened = OmegaConf.select(composed, f"{head}kwargs") is not None if free else False
        if not (key in known or opened or key.startswith("trainer.")):
            raise unknown_setting(key)
        if free:
            OmegaConf.select(composed, f"{head}kwargs")[name] = value
        else:
            OmegaConf.update(composed, key, value, merge=False)
    config = to_fit_config(composed, name=f"{chosen['algo']}-{chosen['env']}")
    return config | {"command": asdict(command_of(composed, chosen, values))}


def _escaped(value: Any) -> Any:
    """Text from Python stays text, where OmegaConf would take `${...}` for an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_escaped(part) for part in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _put_in(values: Flat, trainer: Flat, callbacks: list[Callback], built: Namespace) -> None:
    """Give what was built the program's own objects, for which the settings have only names."""
    if kwargs := kwargs_in(values):
        built["data"].env.kwargs = built["data"].env.kwargs | kwargs
    if "env.wrappers" in values:
        built["data"].env.wrappers = with_named_paths(values["env.wrappers"])
    if "algo.extensions" in values:
        built["model"].algo.extensions = with_named_paths(values["algo.extensions"])
    for key, value in trainer.items():
        if key not in built:
            raise unknown_setting(key)
        built[key] = value
    built["trainer.callbacks"] = [*listed(built["trainer.callbacks"]), *callbacks]
    devices = built["trainer.devices"]
    several = len(devices) > 1 if isinstance(devices, list) else str(devices) not in ("1", "auto")
    if several and not hasattr(sys.modules["__main__"], "__file__"):
        raise SetupError(
            "Each device runs the program again, which a notebook cannot. Use a script."
        )
