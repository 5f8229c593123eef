"""Putting back what making an environment has changed in the user's own objects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

# Not an argument, since users write adapters too, and theirs take only settings and seeds.
_CHANGES: ContextVar[ExitStack | None] = ContextVar("changes", default=None)


@contextmanager
def collecting_changes() -> Iterator[ExitStack]:
    """Closing the stack undoes them. That happens at once if there is an error."""
    token = _CHANGES.set(changes := ExitStack())
    try:
        yield changes
    except BaseException:
        changes.close()
        raise
    finally:
        _CHANGES.reset(token)


def undo_on_close(function: Callable[..., Any], *arguments: Any) -> bool:
    """Have this called when the environment that is being made is closed, if one is being made."""
    if (changes := _CHANGES.get()) is not None:
        changes.callback(function, *arguments)
    return changes is not None
