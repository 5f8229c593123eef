"""Train from a Lightning CLI file, such as a run's config.yaml."""

import json
import re
import warnings
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, set_parsing_settings
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from voltrl.cli import STARTED_AT
from voltrl.data.env import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.migrations import upgrade_config
from voltrl.plugins import offered
from voltrl.runs.building import validated_config
from voltrl.runs.keys import sections
from voltrl.runs.received import require_harmless
from voltrl.runs.resolver import Command
from voltrl.runs.training import train
from voltrl.runs.validating import explain_jsonargparse, parameters
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.run import RunSettings
from voltrl.utils.reading import SettingsLoader, parse_yaml, read_settings, read_yaml
from voltrl.utils.trust import require_trust, run_folder_of

_SUFFIXES = (".yaml", ".yml", ".json")
_TAKE_FILES = ("--model", "--data", "--trainer")


def main(arguments: list[str]) -> None:
    command = parse([word for word in arguments if word != "--print_config"])
    if "--print_config" in arguments:
        print(yaml.safe_dump(validated_config(command.config), sort_keys=False), end="")
    else:
        train(command, STARTED_AT)


def parse(arguments: list[str]) -> Command:
    """Read the files and options with Lightning's parser. The resolver adds the defaults."""
    set_parsing_settings(subclasses_enabled=[EnvSettings])
    warnings.filterwarnings(
        "ignore", r"\s*(Changing class_path from|By default only one JsonargparseDeprecation)"
    )
    parser = LightningArgumentParser(prog="voltrl fit", description=__doc__, exit_on_error=False)
    parser.add_argument("-c", "--config", action="config", help="a file in YAML or JSON")
    parser.add_argument("--trust", action="store_true", help="run the code that a run names")
    parser.add_class_arguments(RunSettings, instantiate=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.add_lightning_class_args(Algorithm, "model", subclass_mode=True)
    parser.add_lightning_class_args(EnvDataModule, "data", subclass_mode=True)
    trust = "--trust" in arguments
    try:
        given = parser.parse_args(_checked_arguments(arguments, trust), defaults=False)
    except (ArgumentError, ValueError) as error:
        raise error if isinstance(error, SetupError) else explain_jsonargparse(str(error)) from None
    config = yaml.safe_load(parser.dump(given, skip_unset=False, skip_validation=True))
    trust = bool(config.pop("trust", False))
    return Command.from_config(config, trust)


def _checked_arguments(arguments: list[str], trust: bool) -> list[str]:
    """Check the files that came with a run, and rewrite what the parser would misread."""
    checked = []
    for place, argument in enumerate(arguments):
        joined = re.fullmatch(r"(--[^=]+=|-c=?)(.+)", argument, re.DOTALL)
        option, value = joined.groups() if joined else (["", *arguments][place], argument)
        file, is_config = Path(value).expanduser(), option.startswith(("--conf", "-c"))
        holds_settings = option.rstrip("=") in _TAKE_FILES or value.lower().endswith(_SUFFIXES)
        if is_config and _is_file(file):
            value = _checked_config(file, trust) or value
        elif holds_settings and _is_file(file):
            read_yaml(file)
            require_trust(str(file), trust or run_folder_of(file) is None)
        elif option.rstrip("=").rpartition(".")[2].lstrip("-") in _whole_number_names():
            typed = parse_yaml(value, option, SettingsLoader)
            whole = _with_whole_numbers(typed, option.strip("-="))
            value = value if repr(whole) == repr(typed) else json.dumps(whole)
        checked.append(option * bool(joined) + value)
    return checked


def _checked_config(file: Path, trust: bool) -> str | None:
    """The text to give the parser in place of the file, or None if it can read the file itself."""
    if not (content := read_settings(file)):
        raise SetupError(f"{file} has no settings. Write each as `name: value`.")
    upgrade_config(config := deepcopy(content))
    if folder := run_folder_of(file):
        require_harmless(config, folder, trust)
    config = _with_whole_numbers(config, "")
    # jsonargparse reads a file in the locale's encoding, which need not be UTF-8.
    readable = repr(config) == repr(content) and file.read_bytes().isascii()
    return None if readable else yaml.safe_dump(config)


def _with_whole_numbers(value: Any, key: str) -> Any:
    """Turn 1e6 into an int wherever a setting needs one, since jsonargparse would refuse it."""
    if re.search(r"kwargs|wrappers|extensions", key):
        return value
    if isinstance(value, dict):
        return {name: _with_whole_numbers(x, f"{key}.{name}") for name, x in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(entry, key) for entry in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and key.rpartition(".")[2] in _whole_number_names() else value


@cache
def _whole_number_names() -> set[str]:
    """The last parts of the keys of the settings that take an int and no float."""
    envs = offered("envs").values()
    classes = [
        Trainer,
        *(x for algo in offered("algos").values() for _, x in sections(algo, *envs)),
    ]
    classes += [
        each.section for cls in classes for each in parameters(cls).values() if each.section
    ]
    types = ((name, str(x.types)) for cls in classes for name, x in parameters(cls).items())
    return {name for name, text in types if re.search(r"\bint\b", text) and "float" not in text}


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):
        # Settings that are given as JSON text may be too long for a file's name.
        return False
