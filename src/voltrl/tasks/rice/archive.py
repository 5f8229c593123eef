"""Opening a submission, which may be a stranger's."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voltrl.settings import SetupError
from voltrl.utils.reading import read_json, upgraded

DESCRIPTION_FILE, PROTOCOL_FILE, WORLD_FOLDER = "submission.json", "protocol.py", "world/"
_LARGEST_TEXT_MB = 1


@contextmanager
def opened(path: Path) -> Iterator[zipfile.Path]:
    """The root of an archive whose format this voltrl reads."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                is_text = member.filename.startswith(
                    (DESCRIPTION_FILE, PROTOCOL_FILE, WORLD_FOLDER)
                )
                if is_text and member.file_size > _LARGEST_TEXT_MB * 2**20:
                    raise zipfile.BadZipFile(f"{member.filename} is past {_LARGEST_TEXT_MB} MB")
            root = zipfile.Path(archive)
            if not (root / DESCRIPTION_FILE).is_file():
                raise zipfile.BadZipFile(f"it has no {DESCRIPTION_FILE}")
            upgraded("submission", read_json(root / DESCRIPTION_FILE), path)
            yield root
    # The last two are for a member that is cut short, and for one that is encrypted.
    except (OSError, KeyError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SetupError(
            f"Cannot read the submission {path}: {error}. Make it again with `voltrl rice submit`."
        ) from error
