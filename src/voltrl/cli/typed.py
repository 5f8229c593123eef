"""Settings as people type them: without quotes, by another name, or with 1e6 for a whole number."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, get_args
from unittest.mock import patch

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from voltrl.cli.errors import ALIASES

# What lies between the commas and brackets of a sweep, a list or a dict.
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|(?P<bare>(?:\$\{[^}]*\}|[^][{},'"])+)""")


def as_override(word: str) -> str:
    """Hydra takes letters outside ASCII, and a few signs such as ~, only between quotes."""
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
    try:
        OverridesParser.create().parse_overrides([word])
    except HydraException:
        return False
    return True


def whole_number(text: str) -> int:
    """For argparse."""
    return int(str(_whole(text)))


@contextmanager
def taking_whole_floats() -> Iterator[None]:
    """Have jsonargparse take them for an int. It has no setting for that."""
    from jsonargparse._typehints import adapt_typehints

    def adapt(value: Any, hint: Any, *arguments: Any, **options: Any) -> Any:
        # To the Trainer, 1.0 can mean all the batches and 1 just one.
        if {int, float} <= set(filter(callable, get_args(hint))) and _whole(value) is not value:
            return float(value)
        return adapt_typehints(_whole(value) if hint is int else value, hint, *arguments, **options)

    with patch("jsonargparse._typehints.adapt_typehints", adapt):
        yield


def _whole(value: Any) -> Any:
    if isinstance(value, float) or (isinstance(value, str) and {".", "e"} & set(value.lower())):
        with suppress(ValueError):
            if float(value).is_integer():
                return int(float(value))
    return value
