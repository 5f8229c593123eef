"""The error that users see, and the checks that most settings share."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from voltrl.settings.keys import scalars


class SetupError(ValueError):
    """A mistake that the user can fix. The command line shows its text without a traceback."""


def require_range(
    prefix: str,
    settings: object,
    *names: str,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
) -> None:
    """Refuse any of the named settings that is a number outside the range, NaN or infinite."""
    limits = {"at least": at_least, "above": above, "at most": at_most}
    wanted = " and ".join(f"{word} {limit}" for word, limit in limits.items() if limit is not None)
    for name in names:
        value = getattr(settings, name)
        if isinstance(value, int | float) and not (
            math.isfinite(value)
            and (at_least is None or value >= at_least)
            and (above is None or value > above)
            and (at_most is None or value <= at_most)
        ):
            raise SetupError(f"{prefix}{name}={value} is out of range. Use a number {wanted}.")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def missing_extra(what: str, extra: str) -> SetupError:
    return SetupError(
        f"{what} needs the '{extra}' extra. In voltrl's folder, run: pip install -e \".[{extra}]\""
    )


def unreadable(path: object, error: OSError) -> SetupError:
    fix = "Check its permissions." if isinstance(error, PermissionError) else "Check the disk."
    return SetupError(f"Cannot read {path}: {error.strerror}. {fix}")


def require_numbers(settings: Mapping[str, Any]) -> None:
    """Refuse NaN, which no comparison is true of. The user's own classes may have a use for it."""
    for key, value in settings.items():
        if "kwargs." not in key and key != "env.wrappers" and any(x != x for x in scalars(value)):
            raise SetupError(f"{key}={value} is not a number. Give it one, or leave it out.")
