"""The arrays of .npz and .h5 files, which stay on disk until their rows are asked for."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from voltrl.replay.datasets.flat import KEYS
from voltrl.utils.errors import SetupError, missing_extra


@contextmanager
def npz_arrays(path: Path) -> Iterator[dict[str, Any]]:
    with zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy"): name for name in archive.namelist()}
        yield {
            key: _Member(archive.open(name)) if key.partition("/")[0] in KEYS else None
            for key, name in names.items()
        }


class _Member:
    """An array in an archive. `numpy.load` would read it whole, and cannot map it."""

    def __init__(self, file: IO[bytes]) -> None:
        is_first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        self.shape, by_columns, self.dtype = header(file)
        self._file, self._start, self._whole = file, file.tell(), None
        if by_columns:
            file.seek(0)
            self._whole = npy.read_array(file, allow_pickle=False)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._whole is not None:
            return self._whole[rows]
        first, stop, _ = rows.indices(self.shape[0])
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._start + first * size)
        content = self._file.read((stop - first) * size)
        return np.frombuffer(content, self.dtype).reshape(stop - first, *self.shape[1:])


@contextmanager
def h5_arrays(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import h5py
    except ModuleNotFoundError as error:
        raise missing_extra("An .h5 file", "datasets") from error

    def points_elsewhere(name: str, link: Any) -> str | None:
        if not isinstance(link, h5py.HardLink):
            return name
        found = file[name]
        return name if getattr(found, "external", 0) or getattr(found, "is_virtual", 0) else None

    with h5py.File(path, "r") as file:
        # A stranger's file could otherwise have any file on this machine read as data.
        if name := file.visititems_links(points_elsewhere):
            raise SetupError(f"In {path}, {name} points elsewhere. Store the array itself.")
        yield file
