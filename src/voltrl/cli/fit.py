"""`voltrl fit`: the Lightning CLI. It validates and builds for `voltrl train` too."""

import logging
import os
import shlex
import time
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, set_parsing_settings
from lightning.pytorch import seed_everything
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from voltrl.algorithms.base import Algorithm
from voltrl.cli import STARTED_AT, subcommand
from voltrl.cli.errors import explain_jsonargparse
from voltrl.data.base import EnvDataModule
from voltrl.runs.trainer import TRAINER_DEFAULTS
from voltrl.runs.training import train
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.references import REGISTRY_VARIABLE
from voltrl.settings.run import RunSettings


class _CLI(LightningCLI):
    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunSettings, instantiate=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("seed", "data.init_args.seed")

    def _set_seed(self) -> None:
        """`main` seeds, once the seed has been checked."""

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        try:
            super().parse_arguments(parser, args)
        except ArgumentError as error:
            raise explain_jsonargparse(str(error)) from error

    def instantiate_classes(self) -> None:
        """All but the Trainer, which `train` makes once it has looked at the run folder."""
        if self.config["registry.dir"] is not None:
            # So that `name@latest` is looked for there too.
            os.environ[REGISTRY_VARIABLE] = self.config["registry.dir"]
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:
            raise explain_jsonargparse(str(error)) from error


def main(arguments: list[str] | dict[str, Any]) -> None:
    _quiet_libraries()
    set_parsing_settings(subclasses_enabled=[EnvSettings])
    cli = _CLI(
        Algorithm,
        EnvDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        trainer_defaults=TRAINER_DEFAULTS,
        parser_kwargs={"prog": "voltrl fit", "description": __doc__, "exit_on_error": False},
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
        args=arguments,
        run=False,
    )
    built = cli.config_init
    run = RunSettings(**{setting.name: built[setting.name] for setting in fields(RunSettings)})
    seed_everything(run.seed, verbose=False)
    config = yaml.safe_load(cli.parser.dump(cli.config, skip_unset=False))
    startup = time.monotonic() - STARTED_AT
    data, trainer_arguments = built["data"], dict(built["trainer"].items())
    if folder := train(run, built["model"], data, trainer_arguments, config, startup):
        _close(data.env, folder)


@rank_zero_only
def _close(env: EnvSettings, folder: Path) -> None:
    for words in env.closing_commands:
        # Any code that the run names has just been run by its owner.
        whole = [*words, "--trust", str(folder.absolute())]
        try:
            subcommand(whole[0])(whole[1:])
        except SetupError as error:
            print(f"{error}\nThe run is saved. Then run: voltrl {shlex.join(whole)}")


def _quiet_libraries() -> None:
    """Drop the libraries' advice that does not apply here."""
    for library in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(library).setLevel(logging.WARNING)
    for advice in (
        "LightningCLI's args parameter",
        "Checkpoint directory .* exists and is not empty",
        "You're resuming from a checkpoint that ended before the epoch ended",
        r"\s*(Changing class_path from|By default only one JsonargparseDeprecationWarning)",
        r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    ):
        warnings.filterwarnings("ignore", advice)
