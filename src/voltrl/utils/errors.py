"""The error that users see, and the messages that several modules share."""

from collections.abc import Iterable
from difflib import get_close_matches


class SetupError(ValueError):
    """A mistake that the user can fix. The command line shows its text without a traceback."""


class Diverged(SetupError):
    """Training's weights or losses are no longer finite."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    known = sorted(known)
    nearest = get_close_matches(name, known, n=1) or get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def missing_extra(what: str, extra: str) -> SetupError:
    return SetupError(
        f"{what} needs the '{extra}' extra. In voltrl's folder, run: pip install -e \".[{extra}]\""
    )


def unreadable(path: object, error: OSError) -> SetupError:
    fixes = {PermissionError: "Check its permissions.", OSError: "Check the disk."}
    fix = fixes.get(type(error), "Check the path.")
    return SetupError(f"Cannot read {path}: {error.strerror}. {fix}")


def not_utf8(path: object) -> SetupError:
    return SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.")
