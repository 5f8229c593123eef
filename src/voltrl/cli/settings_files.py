"""The settings files that users give: whether they can be read, and what code they may name."""

from pathlib import Path
from typing import Any

import yaml

from voltrl.settings.checks import SetupError, not_utf8, unreadable
from voltrl.settings.defaults import texts
from voltrl.settings.trust import is_inside, is_run_folder, lies_with, require_trust

_SUFFIXES = (".yaml", ".yml", ".json")


def check_given_files(arguments: list[str]) -> None:
    """For `voltrl fit`. A run's `config.yaml` may have been received along with code."""
    words = (word.partition("=")[2] if word.startswith("-") else word for word in arguments)
    for file in (Path(word) for word in words if word.lower().endswith(_SUFFIXES)):
        content = read_settings(file) if file.is_file() else None
        if is_run_folder(file.parent):
            for text in texts(content):
                if _names_code_in(text, file.parent.absolute()):
                    require_trust(text, "--trust" in arguments)


def read_settings(file: Path) -> Any:
    """Hydra and jsonargparse would give a traceback that does not name the file."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        return yaml.load(text, yaml.CSafeLoader)
    except OSError as error:
        raise unreadable(file, error) from error
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise not_utf8(file) from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        where = f"{file}, line {line + 1}"
        if "\t" in "".join(text.splitlines()[line : line + 1]):
            raise SetupError(f"{where} has a tab, which YAML forbids. Use spaces.") from error
        raise SetupError(f"{where} is not valid YAML: {error.problem}. Correct it.") from error


def _names_code_in(text: str, folder: Path) -> bool:
    place = text.rpartition(":")[0]
    if place.lower().endswith((".py", ".zip")):
        return is_inside(Path(place).expanduser().absolute(), folder)
    return lies_with(text, folder)
