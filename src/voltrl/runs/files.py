"""Writing files so that a crash leaves either the old one or the new one."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from voltrl.settings import SetupError


@contextmanager
def replacing(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    """Write to a sibling file, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") if binary else draft.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        # Or a power cut could undo this, and not the deletion of what it has made needless.
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
    finally:
        draft.unlink(missing_ok=True)


def lack_of_space(error: BaseException | None) -> OSError | None:
    """The error's cause, if that is a full disk. torch reports it as a fault of its own."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__context__
    return None


def write_output(path: Path, content: bytes) -> None:
    """For a command whose `--output` chose the place."""
    try:
        with replacing(path.expanduser(), binary=True) as file:
            file.write(content)
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
