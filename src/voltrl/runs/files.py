"""Writing files so that a crash leaves either the old one or the new one."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from voltrl.settings import SetupError

# Windows's ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION.
_IN_USE = (5, 32)
_SECONDS_FOR_READERS = 10


@contextmanager
def replacing(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    """Write to a sibling file, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    # One that was left behind may be a link, and writing through it would spoil another file.
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") if binary else draft.open("x", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        once_free(draft.replace, path)
        # Or a power cut could undo this, and not the deletion of what it has made needless.
        # Windows cannot open a folder.
        if hasattr(os, "O_DIRECTORY"):
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            os.fsync(folder)
            os.close(folder)
    finally:
        draft.unlink(missing_ok=True)


def once_free(move: Callable[[Path], Path], target: Path) -> Path:
    """Windows moves nothing that is open, as it may be in `voltrl eval` or a virus scanner."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return move(target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def write_output(path: Path, content: bytes) -> None:
    """For a command whose `--output` chose the place."""
    try:
        with replacing(path.expanduser(), binary=True) as file:
            file.write(content)
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
