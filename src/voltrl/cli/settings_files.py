"""The settings files that `voltrl fit` is given, some of which may have come with a run."""

import re
from copy import deepcopy
from pathlib import Path

import yaml

from voltrl.cli.received import require_harmless
from voltrl.migrations import upgrade_config
from voltrl.utils.errors import SetupError
from voltrl.utils.reading import read_yaml
from voltrl.utils.trust import require_trust, run_folder_of

_SUFFIXES = (".yaml", ".yml", ".json")
_TAKE_FILES = ("--model", "--data", "--trainer")


def checked_arguments(arguments: list[str]) -> list[str]:
    """The arguments, with the text of a config in place of its file if that had to be upgraded."""
    trust, checked = "--trust" in arguments, list(arguments)
    for place, argument in enumerate(arguments):
        joined = re.fullmatch(r"(--[^=]+=|-c=?)(.+)", argument, re.DOTALL)
        option, value = joined.groups() if joined else (["", *arguments][place], argument)
        is_config = option.startswith(("--conf", "-c"))
        holds_settings = option.rstrip("=") in _TAKE_FILES or value.lower().endswith(_SUFFIXES)
        if not ((is_config or holds_settings) and _is_file(file := Path(value).expanduser())):
            continue
        content, folder = read_yaml(file), run_folder_of(file)
        if not is_config:
            require_trust(str(file), trust or folder is None)
            continue
        if not isinstance(content, dict):
            raise SetupError(f"{file} has no settings. Write each as `name: value`.")
        upgrade_config(config := deepcopy(content))
        if folder:
            require_harmless(config, folder, trust)
        if config != content:
            checked[place] = "--config=" * bool(joined) + yaml.safe_dump(config)
    return checked


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (
        OSError,
        ValueError,
    ):  # Settings that are given as JSON text are too long for a file's name.
        return False
