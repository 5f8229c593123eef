"""Which scene files a setting names, and whether they have changed.

Past 512 MB in a folder, the digest covers each file's size and its first and last 8 kB. That shows
any change to a .json.gz file, but not an edit in the middle of a plain one that keeps its size.
"""

import hashlib
import os
from pathlib import Path

from voltrl.utils.errors import SetupError, unreadable
from voltrl.utils.reading import file_digest

_SUFFIXES = (".json", ".json.gz")
_NOCTURNES_INDEX = "valid_files.json"
_DIGESTED_WHOLE_MB = 512
_END_BYTES = 8192


def scene_files(path: Path) -> list[str]:
    """The path itself if it is a file, or else the scene files directly in that folder."""
    if path.is_file():
        return [str(path)]
    try:
        entries = [entry for entry in os.scandir(path) if not entry.is_dir()]
    except OSError as error:
        raise SetupError(
            f"Cannot open the scenes at {path}: {error.strerror}. "
            "Set env.scenes or env.eval_scenes to a scene file, or to a folder of them."
        ) from error
    files = sorted(
        entry.path
        for entry in entries
        if (name := entry.name.lower()).endswith(_SUFFIXES)
        and not name.startswith((".", _NOCTURNES_INDEX))
    )
    if not files:
        raise SetupError(
            f"{path} has no .json or .json.gz file. Name the folder that directly holds the scenes."
        )
    return files


def scenes_digest(path: Path) -> str:
    """A digest of the scenes' contents. In a large folder it covers each file's size and ends."""
    files = [*map(Path, scene_files(path))]
    try:
        whole = sum(file.stat().st_size for file in files) <= _DIGESTED_WHOLE_MB * 2**20
        digests = sorted(map(file_digest if whole else _ends_digest, files))
    except OSError as error:
        raise unreadable(error.filename, error) from error
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def _ends_digest(path: Path) -> str:
    """A digest of a file's size and two ends. The end of a gzip file has a checksum of the rest."""
    with path.open("rb") as file:
        start, size = file.read(_END_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(size - _END_BYTES, 0))
        return f"{size}:{hashlib.sha256(start + file.read()).hexdigest()}"
