"""From Hydra's composed config to the one that the Lightning CLI reads."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from voltrl.cli import schema
from voltrl.plugins import config_folders
from voltrl.settings.run import MachineSettings, all_defaults
from voltrl.utils.flat import Command, Defaults, Flat, flatten
from voltrl.utils.reading import read_text

_FOR_THE_TRAINER = tuple(setting.name for setting in fields(MachineSettings))


def to_fit_config(composed: DictConfig, name: str) -> dict[str, Any]:
    tree = schema.resolved(composed)
    kind, _ = schema.classes_in(composed)
    del tree["use_tuned"], tree["algo"]["class_path"]
    algo, env = tree.pop("algo"), tree.pop("env")
    data_keys = [setting.name for setting in fields(kind.data_settings)]
    data: dict[str, Any] = {key: tree.pop(key) for key in data_keys if key in tree}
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
    plain = all_defaults(algo, env) | algo.env_defaults(env)
    groups = {
        f"{group}={choices[group]}": _set_by(group, file)
        for group in ("algo", "env", "policy", "logger")
        for folder in config_folders()[::-1]
        if (file := folder / group / f"{choices.get(group)}.yaml").is_file()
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
        as_stored(flatten(plain)),
        as_stored(schema.tuned_for(composed)),
        {choice: as_stored(values) for choice, values in groups.items()},
    )
    return Command([*as_stored(own)], defaults, composed.use_tuned, f"{algo.family}/{env.family}")


def _set_by(group: str, file: Path) -> Flat:
    text = read_text(file)
    tree = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))
    tree.pop("defaults", None)
    return flatten(tree if "@package _global_" in text else {group: tree})


def as_stored(values: Flat) -> Flat:
    """Under the keys that they have in a run's `config.yaml`."""
    return {
        "trainer." * (key in _FOR_THE_TRAINER) + key.removeprefix("module_kwargs."): value
        for key, value in values.items()
    }
