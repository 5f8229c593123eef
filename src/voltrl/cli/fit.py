"""`voltrl fit`: the Lightning CLI. It validates and builds for `voltrl train` too."""

import logging
import sys
import time
import warnings
from dataclasses import fields
from typing import Any, NoReturn

import yaml
from jsonargparse import set_parsing_settings
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from voltrl.algorithms.base import Algorithm
from voltrl.cli import STARTED_AT
from voltrl.data.base import EnvDataModule
from voltrl.runs.trainer import TRAINER_DEFAULTS
from voltrl.runs.training import train
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.run import RunSettings, short_name


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise SetupError(message) from ex


class _CLI(LightningCLI):
    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunSettings, instantiate=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("seed", "data.init_args.seed")

    def _set_seed(self) -> None:
        """`main` seeds, once the seed has been checked."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """`train` makes the Trainer, once it has looked at the run folder."""


def main(arguments: list[str] | dict[str, Any]) -> None:
    _quiet_lightning()
    set_parsing_settings(subclasses_enabled=[EnvSettings], parse_optionals_as_positionals=False)
    cli = _CLI(
        Algorithm,
        EnvDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        trainer_defaults=TRAINER_DEFAULTS,
        parser_class=_Parser,
        parser_kwargs={"prog": "voltrl fit", "description": __doc__},
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
        args=arguments,
        run=False,
    )
    built = cli.config_init
    run = RunSettings(**{setting.name: built[setting.name] for setting in fields(RunSettings)})
    seed_everything(run.seed, verbose=False)
    config = yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))
    startup = time.monotonic() - STARTED_AT
    train(run, cli.model, cli.datamodule, dict(built["trainer"].items()), config, startup)


def _quiet_lightning() -> None:
    """Drop Lightning's advice that does not apply here."""
    for library in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)
    for advice in ("LightningCLI's args parameter", "Checkpoint directory .* exists and is not empty"):
        warnings.filterwarnings("ignore", advice)
