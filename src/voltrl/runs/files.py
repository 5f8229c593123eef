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
    # An old draft may be a link, and writing through it would spoil another file.
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") if binary else draft.open("x", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        once_free(draft.replace, path)
        # Unless the folder is synced, a power cut could undo the rename but not a later deletion.
        # Windows cannot open a folder.
        if hasattr(os, "O_DIRECTORY"):
            folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            os.fsync(folder)
            os.close(folder)
    finally:
        draft.unlink(missing_ok=True)


def once_free(move: Callable[[Path], Path], target: Path) -> Path:
    """Retry a move for as long as Windows refuses it because a reader has the file open."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return move(target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def write_output(path: Path, content: bytes) -> None:
    """Write a command's output file. An error points to `--output`."""
    try:
        with replacing(path.expanduser(), binary=True) as file:
            file.write(content)
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
