"""From Hydra's composed config to the one that the Lightning CLI reads."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from voltrl.cli import schema
from voltrl.settings import ReplaySettings
from voltrl.settings.defaults import Command, Defaults, Flat, defaults_of
from voltrl.settings.files import CONFIGS
from voltrl.settings.keys import flatten
from voltrl.settings.run import MachineSettings

_FOR_THE_DATA = ("rollout", "replay", "teacher", "eval", "workers", "backend", "worker")
_FOR_THE_TRAINER = tuple(setting.name for setting in fields(MachineSettings))


def to_fit_config(composed: DictConfig, name: str) -> dict[str, Any]:
    tree = schema.resolved(composed)
    kind, _ = schema.classes_in(composed)
    del tree["use_tuned"], tree["algo"]["class_path"]
    algo, env = tree.pop("algo"), tree.pop("env")
    data: dict[str, Any] = {key: tree.pop(key) for key in _FOR_THE_DATA if key in tree}
    data["env"] = {"class_path": env.pop("class_path"), "init_args": env}
    model = {"algo": algo, "policy": tree.pop("policy"), **tree.pop("module_kwargs")}
    module = (tree.pop("module") or kind.module).replace(":", ".")
    machine = {name: tree.pop(name) for name in _FOR_THE_TRAINER}
    return {
        **tree,
        "name": tree["name"] or name,
        "model": {"class_path": module, "init_args": model},
        "data": {"class_path": kind.data, "init_args": data},
        "trainer": machine | tree["trainer"],
    }


def command_of(composed: DictConfig, choices: Mapping[str, Any], typed: Iterable[str]) -> Command:
    """From the option that each group has, and the overrides as they were typed."""
    algo, env = schema.classes_in(composed)
    plain = schema.common_defaults() | defaults_of(algo, "algo.") | defaults_of(env, "env.")
    if "replay" in composed:
        plain |= defaults_of(ReplaySettings, "replay.")
    groups = {
        f"{group}={choices[group]}": _set_by(group, choices[group])
        for group in ("algo", "env", "policy", "logger")
        if (CONFIGS / group / f"{choices.get(group)}.yaml").is_file()
    }
    ours = {"env.id": plain["env.id"]} | {k: v for each in groups.values() for k, v in each.items()}
    keys = {word.lstrip("+~").partition("=")[0] for word in typed}
    own = {
        key: value
        for key, value in flatten(OmegaConf.to_container(composed)).items()
        if key in keys or not (str(value).startswith(schema.UNSET) or (key, value) in ours.items())
    }
    defaults = Defaults(
        [algo.__name__, env.__name__],
        _as_stored(flatten(plain)),
        _as_stored(schema.tuned_for(composed)),
        {choice: _as_stored(values) for choice, values in groups.items()},
    )
    return Command([*_as_stored(own)], defaults, composed.use_tuned, f"{algo.family}/{env.family}")


def _set_by(group: str, option: str) -> Flat:
    text = (CONFIGS / group / f"{option}.yaml").read_text(encoding="utf-8")
    tree = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))
    tree.pop("defaults", None)
    return flatten(tree if "@package _global_" in text else {group: tree})


def _as_stored(values: Flat) -> Flat:
    """Under the keys that they have in a run's `config.yaml`."""
    return {
        "trainer." * (key in _FOR_THE_TRAINER) + key.removeprefix("module_kwargs."): value
        for key, value in values.items()
    }
