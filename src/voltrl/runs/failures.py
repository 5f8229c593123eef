"""Turning failures that the user can mend into short errors."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from voltrl.utils.errors import SetupError
from voltrl.utils.memory import out_of_memory

_MAY_EXIT = ("voltrl", "hydra", "jsonargparse", "lightning")


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Explain a lack of permission or of memory, and a call of `exit` in the user's code."""
    try:
        yield
    except PermissionError as error:
        text = f"Cannot use {error.filename}: {error.strerror}. Check its permissions."
        raise SetupError(text) from error
    except (MemoryError, RuntimeError) as error:
        if refusal := out_of_memory(error):
            raise refusal from error
        raise
    except SystemExit as stop:
        if place := _stray_exit(stop):
            raise SystemExit(
                f"Error: {place} called exit({stop.code!r}) before the work was done. "
                "Have it raise an exception, or end its episode."
            ) from None
        raise


def lack_of_space(error: BaseException | None) -> OSError | None:
    """The error's cause, if that is a full disk. torch reports one as a fault of its own."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__context__
    return None


def _stray_exit(stop: SystemExit) -> str | None:
    """The line at which the user's code ended the process, whose status may claim success."""
    for frame, line in reversed(list(traceback.walk_tb(stop.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _MAY_EXIT:
            return None
        # wandb puts a function of its own in the place of `sys.exit`.
        if package not in ("_sitebuiltins", "argparse", "wandb"):
            return f"{frame.f_code.co_filename}, line {line},"
    return None
