"""The Lightning CLI, which validates and builds for `voltrl train` and `voltrl fit` alike."""

import argparse
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from functools import partial
from typing import Any, get_args
from unittest.mock import patch

import yaml
from jsonargparse import ArgumentError, Namespace, set_parsing_settings
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from voltrl.cli.errors import explain_jsonargparse
from voltrl.cli.typed import taking_whole_floats
from voltrl.data.base import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.plugins import is_installed
from voltrl.runs.trainer import TRAINER_DEFAULTS
from voltrl.settings import EnvSettings
from voltrl.settings.run import RunSettings
from voltrl.utils import flat
from voltrl.utils.exports import public_path
from voltrl.utils.flat import Command, Defaults, Flat, defaults_of, flatten, leaves
from voltrl.utils.imports import import_class


class Parser(LightningCLI):
    """It only parses when it is made. Nothing is built until `build`."""

    def __init__(self, arguments: list[str] | dict[str, Any], description: str | None) -> None:
        set_parsing_settings(subclasses_enabled=[EnvSettings])
        options = {"prog": "voltrl fit", "description": description, "exit_on_error": False}
        with _explaining():
            super().__init__(
                Algorithm,
                EnvDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                trainer_defaults=TRAINER_DEFAULTS,
                parser_kwargs=options,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                args=arguments,
                run=False,
            )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunSettings, instantiate=False)
        parser.add_argument(
            "--trust", action="store_true", help="run the code that a run's folder names"
        )
        # How `voltrl train` came by its settings.
        parser.add_argument("--command", type=dict, help=argparse.SUPPRESS)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("seed", "data.init_args.seed")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        self._spell_out_sections()
        told = self.config.pop("command")
        self.command = Command.from_plain(told) if told else self._command_of(args)
        self._dump()
        # The Trainer's, and those of the user's own classes.
        unsaid = {k: v for k, v in flatten(self.dumped).items() if k not in self.command.own}
        self.command.defaults.plain = {
            key: value
            for key, value in (unsaid | self.command.defaults.plain).items()
            if not key.endswith("class_path")
        }

    def instantiate_classes(self) -> None:
        """Not before the run's folder has been looked at."""

    def _set_seed(self) -> None:
        """Not before the seed has been checked."""

    def change(self, settings: Flat) -> None:
        whole_keys = {flat.short_name(key): key for key, _ in leaves(self.config.as_dict())}
        for key, value in settings.items():
            self.config[whole_keys[key]] = value
        with _explaining():
            self.parser.validate(self.config)
        self._dump()

    def build(self) -> Namespace:
        """All but the Trainer."""
        with _explaining():
            return self.parser.instantiate(self.config)

    def _dump(self) -> None:
        text = self.parser.dump(self.config, skip_unset=False, skip_validation=True)
        self.dumped: dict[str, Any] = yaml.load(text, yaml.CSafeLoader)
        """What `config.yaml` is to hold."""
        self.trust: bool = self.dumped.pop("trust")
        env = self.dumped["data"]["init_args"]["env"]
        env["class_path"] = public_path(env["class_path"])

    def _spell_out_sections(self) -> None:
        """Settings that a file leaves out altogether are to be on record like any others."""
        for part in ("model", "data"):
            if is_installed(self.config[part].class_path):
                arguments = self.config[part].init_args
                for name, cls in _sections(self.config[part].class_path).items():
                    if arguments[name] is None:
                        arguments[name] = Namespace(**asdict(cls()))

    def _command_of(self, arguments: Any) -> Command:
        if isinstance(arguments, dict):
            given = arguments
        else:
            given = self.parser.parse_args(["--seed=0", *arguments], defaults=False).as_dict()
        sections = _sections(self.config.data.class_path) | _sections(self.config.model.class_path)
        sections["env"] = import_class(self.config.data.init_args.env.class_path, EnvSettings)
        plain = defaults_of(RunSettings)
        for name, cls in sections.items():
            plain |= defaults_of(cls, f"{name}.")
        classes = [sections[name].__name__ for name in ("algo", "env") if name in sections]
        return Command(list(flatten(given)), Defaults(classes, flatten(plain)))


def _sections(path: str) -> dict[str, Any]:
    """The dataclasses that a class, or else its nearest base, is annotated to take."""
    return {
        name: cls
        for base in reversed(import_class(path, object).__mro__)
        for name, parameter in inspect.signature(base.__init__).parameters.items()
        for cls in get_args(parameter.annotation)
        if is_dataclass(cls)
    }


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        # jsonargparse would read files in the locale's encoding, as on Windows.
        utf8 = partial(open, encoding="utf-8-sig")
        with taking_whole_floats(), patch("jsonargparse._paths.open", utf8, create=True):
            yield
    except (ArgumentError, ValueError) as error:
        raise explain_jsonargparse(str(error)) from error
