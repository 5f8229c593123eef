"""What must stay open until the process ends, because closing it may end the process."""

import atexit
import sys
from contextlib import ExitStack

CLOSED_LAST = ExitStack()
"""A command runs within this stack, so that its contexts see how the command has ended."""


@atexit.register
def _close() -> None:
    error = getattr(sys, "last_value", None)
    CLOSED_LAST.__exit__(type(error) if error else None, error, None)
