"""Validating a command's settings, and building the model and the DataModule from them."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from voltrl.data.env import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.runs.keys import OBJECT_KEYS
from voltrl.runs.resolver import Command, Defaults
from voltrl.runs.trainer import TRAINER_DEFAULTS
from voltrl.runs.validating import (
    built,
    built_arguments,
    built_class,
    parameters,
    validated,
    validated_class,
)
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.ranges import Settings
from voltrl.settings.run import RunSettings
from voltrl.utils.flat import Tree, defaults_of, flatten, merged, scalars
from voltrl.utils.imports import import_class

_BASES = {"model": Algorithm, "data": EnvDataModule}


class Parts(NamedTuple):
    """What a config describes. The Trainer is made last, since it needs the run's callbacks."""

    run: RunSettings
    algorithm: Algorithm
    data: EnvDataModule
    trainer_arguments: dict[str, Any]


def completed(command: Command) -> Command:
    """The command with a validated config, and with the defaults that the classes have added."""
    config = validated_config(command.config)
    defaults = command.defaults if command.tuned_family else _declared_defaults(config)
    # The Trainer and a user's own classes have defaults that the resolver does not know.
    added = {key: value for key, value in flatten(config).items() if key not in command.own}
    plain = {k: v for k, v in (added | defaults.plain).items() if not k.endswith("class_path")}
    return replace(command, config=config, defaults=replace(defaults, plain=plain))


def validated_config(given: Tree) -> Tree:
    """What `config.yaml` is to hold: every setting, each of the type that is annotated for it."""
    top = {key: value for key, value in given.items() if key not in ("trainer", *_BASES)}
    config = validated(RunSettings, top)
    defaults = {"trainer": TRAINER_DEFAULTS}
    config["trainer"] = validated(Trainer, merged(defaults, given)["trainer"], "trainer.")
    for part, base in _BASES.items():
        config[part] = validated_class(given.get(part), base, part)
    data_arguments = config["data"]["init_args"]
    for key in OBJECT_KEYS:
        if data_arguments.get(key, ...) is None:
            del data_arguments[key]
    if data_arguments.pop("seed", 0):
        raise SetupError("The DataModule takes the run's seed. Set seed at the top level.")
    for key, value in flatten(config).items():
        # A user's own classes may have a use for NaN.
        if "kwargs." not in key and key != "env.wrappers" and any(x != x for x in scalars(value)):
            raise SetupError(f"{key}={value} is not a number. Give it one, or leave it out.")
    return config


def build(config: Tree, chosen: Collection[str] = ()) -> Parts:
    """The objects of a validated config. `chosen` has the keys that the user decided on."""
    run = built(RunSettings, {name: config[name] for name in parameters(RunSettings)})
    trainer_arguments = built_arguments(Trainer, config["trainer"], "trainer.")
    algorithm, kind = built_class(config["model"]), _class_of(config["data"])
    arguments = built_arguments(kind, config["data"]["init_args"])
    for section, own in arguments.items():
        # The user's collector or buffer overrules a default or tuned value, but not a chosen one.
        if isinstance(own, Settings) and section != "env":
            own.set_given_fields([x.name for x in fields(own) if f"{section}.{x.name}" in chosen])
    arguments |= {"seed": run.seed} if "seed" in parameters(kind) else {}
    data = built(kind, {}, **config["data"].get("dict_kwargs", {}), **arguments)
    return Parts(run, algorithm, data, trainer_arguments)


def _declared_defaults(config: Tree) -> Defaults:
    """The defaults of the settings classes that a config's model and DataModule take."""
    declared = parameters(_class_of(config["data"])) | parameters(_class_of(config["model"]))
    sections = {name: each.section for name, each in declared.items() if each.section}
    sections["env"] = import_class(config["data"]["init_args"]["env"]["class_path"], EnvSettings)
    plain = defaults_of(RunSettings)
    for name, cls in sections.items():
        plain |= defaults_of(cls, f"{name}.")
    classes = [sections[name].__name__ for name in ("algo", "env") if name in sections]
    return Defaults(classes, flatten(plain))


def _class_of(part: Tree) -> Any:
    return import_class(part["class_path"], object)
