"""Settings as people type them: without quotes, by another name, or with 1e6 for a whole number."""

import re
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from voltrl.presets import unknown_choice
from voltrl.runs.keys import ALIASES, unknown_setting
from voltrl.utils.errors import SetupError

# What lies between the commas and brackets of a sweep, a list or a dict.
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|(?P<bare>(?:\$\{[^}]*\}|[^][{},'"])+)""")


def as_override(word: str) -> str:
    """Replace an alias, and add the quotes that Hydra needs around ~ and letters outside ASCII."""
    key, equals, value = word.partition("=")
    key = ALIASES.get(key.lstrip("+"), key)
    word = key + equals + value
    if not equals or word.startswith("-") or _is_readable(word):
        return word
    in_dict = re.search(r"(?<!\$)\{", value) is not None

    def quote(piece: re.Match[str]) -> str:
        name, colon, text = piece[0].partition(":") if in_dict else ("", "", piece[0])
        if in_dict and not colon:
            name, text = "", name
        if not piece["bare"] or _is_readable(f"key={text}"):
            return piece[0]
        return f"{name}{colon}'{text.strip()}'"

    quoted = f"{key}={_PIECE.sub(quote, value)}"
    return quoted if _is_readable(quoted) else word


def _is_readable(word: str) -> bool:
    if re.fullmatch(r"[\w.]+=[\w./-]+", word, re.ASCII):
        return True
    try:
        OverridesParser.create().parse_overrides([word])
    except HydraException:
        return False
    return True


def parsed_overrides(words: list[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides([*map(as_override, words)])
    except HydraException as error:
        raise explain_hydra(error) from error


def read_overrides(words: list[str]) -> dict[str, Any]:
    """The value of each `KEY=VALUE`."""
    overrides = parsed_overrides(words)
    if sweeps := [each.input_line for each in overrides if each.is_sweep_override()]:
        raise SetupError(f"{sweeps[0]} has several values. Give one, or a list in brackets.")
    return {override.key_or_group: override.value() for override in overrides}


def explain_hydra(error: Exception) -> SetupError:
    """Cut Hydra's error down to the cause and the fix."""
    # The user did not type the `++` that we put before keys.
    text = str(error).replace("'++", "'")
    if "Could not find 'hydra/sweeper/optuna'" in text:
        return SetupError("There is no Optuna sweeper. Search with: voltrl tune KEY=VALUE ...")
    if missing := re.search(r"Could not find '(\w+)/(.*)'", text):
        group, choice = missing.groups()
        choices = re.findall(r"^\t([\w.-]+)$", text, re.MULTILINE)
        return unknown_choice(group, choice, choices)
    if unknown := re.search(r"Could not override '([^']*)'", text):
        return unknown_setting(unknown[1])
    if unreadable := re.search(r"Error parsing override '(.*)'", text):
        return SetupError(
            f"Cannot read {unreadable[1]}. Write each setting as KEY=VALUE, and quote a value "
            "with unusual characters, as in \"run_dir='runs/a (2)'\"."
        )
    return SetupError("\n".join(text.splitlines()[:5]))


def whole_number(text: str) -> int:
    """An argparse type that takes 1e6 as well as 1000000."""
    with suppress(ValueError):
        return int(text)
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))
