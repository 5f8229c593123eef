"""The settings files that `voltrl fit` is given, some of which may have come with a run."""

from copy import deepcopy
from pathlib import Path

import yaml

from voltrl.cli.received import require_harmless
from voltrl.migrations import upgrade_config
from voltrl.settings.checks import SetupError
from voltrl.settings.reading import read_yaml
from voltrl.settings.trust import require_trust, run_folder_of

_SUFFIXES = (".yaml", ".yml", ".json")
_TAKE_FILES = ("--model", "--data", "--trainer")


def checked_arguments(arguments: list[str]) -> list[str]:
    """The arguments, with the text of a config in place of its file if that had to be upgraded."""
    words = [x for word in arguments for x in (word.split("=", 1) if word[:1] == "-" else [word])]
    trust, checked = "--trust" in words, list(arguments)
    for option, word in zip(["", *words], words, strict=False):
        is_config = option.startswith("--conf") or option == "-c"
        holds_settings = is_config or option in _TAKE_FILES or word.lower().endswith(_SUFFIXES)
        if not (holds_settings and _is_file(file := Path(word))):
            continue
        content = read_yaml(file)
        if is_config and not isinstance(content, dict):
            raise SetupError(f"{file} has no settings. Write each as `name: value`.")
        if (folder := run_folder_of(file)) and not is_config:
            require_trust(str(file), trust)
        if is_config:
            upgrade_config(config := deepcopy(content))
            if folder:
                require_harmless(config, folder, trust)
            if config != content:
                text = yaml.safe_dump(config)
                checked = [
                    text if x == word else x.replace(f"={word}", f"={text}") for x in checked
                ]
    return checked


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Settings that are given as JSON text are too long for a file's name.
        return False
