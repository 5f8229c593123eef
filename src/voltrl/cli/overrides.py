"""KEY=VALUE as people type it."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

# What lies between the commas and brackets of a sweep, a list or a dict.
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|(?P<bare>(?:\$\{[^}]*\}|[^][{},'"])+)""")


def quoted_where_needed(word: str) -> str:
    """Hydra takes letters outside ASCII, and a few signs such as ~, only between quotes."""
    key, equals, value = word.partition("=")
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
