"""Named models with numbered versions, in a folder."""

import errno
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from voltrl.runs.files import once_free
from voltrl.settings import SetupError
from voltrl.settings.checks import unreadable
from voltrl.settings.references import versions_of

REGISTRY_FORMAT = 1
METADATA_FILE = "metadata.json"


@contextmanager
def drafting(model: Path) -> Iterator[Path]:
    """A folder to put a version's files in. Readers never see it, and it is gone afterwards."""
    draft = model / f".draft-{uuid.uuid4().hex}"
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path) -> Path:
    """Make it the next version. No lock is needed: a rename cannot replace a folder with files."""
    number = max(versions_of(draft.parent), default=0)
    while True:
        number += 1
        try:
            return once_free(draft.rename, draft.with_name(str(number)))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise


def read_metadata(version: Path) -> dict[str, Any]:
    path = version / METADATA_FILE
    try:
        metadata = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = metadata["format"] > REGISTRY_FORMAT
    except PermissionError as error:
        raise unreadable(path, error) from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{path} is damaged. Restore it, or delete its folder.") from error
    if newer:
        raise SetupError(f"{version} was written by a newer voltrl. Upgrade voltrl.")
    return metadata
