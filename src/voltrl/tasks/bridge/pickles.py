"""Integer arrays from a pickled dict, without running anything that the file names."""

import operator
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.tasks.bridge.notation import Flaw


class _Call:
    """Stands in for every class and function, and only keeps what it is given."""

    arguments: tuple = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # A new class each time, since a pickle may also set attributes on it.
        return type("Call", (_Call,), {})


def read_arrays(path: Path, widths: dict[str, int]) -> list[np.ndarray]:
    """The entries under these keys, each as [rows, its width]."""
    try:
        with path.open("rb") as file:
            tree = _Inert(file, encoding="latin1").load()
            more = file.read(1)
    except OSError:
        raise
    except Exception as error:  # The unpickler raises a dozen kinds on bytes that are not its own.
        raise Flaw(f"it is cut short or is not a pickle ({type(error).__name__})") from error
    if more:
        raise Flaw("it has more data after its dict, as if two files had been joined")
    arrays = []
    for key, width in widths.items():
        try:
            entry = tree[key]
            array = _stacked(entry, width) if type(entry) is list else _rebuilt(entry)
            fits = array.dtype.kind in "iu" and array.shape[1:] == (width,)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            fits = False
        if not fits:
            raise Flaw(f"it is not a dict with `{key}` as integers of shape (deals, {width})")
        arrays.append(array)
    return arrays


def _stacked(rows: list[Any], width: int) -> np.ndarray:
    """Each row is checked as it comes, since a small pickle can repeat a long one very often."""
    return np.array([_rebuilt(row).reshape(width) for row in rows])


def _rebuilt(entry: Any) -> np.ndarray:
    """A flat list, or an array in either of the two ways in which NumPy pickles one."""
    if type(entry) is list:
        return np.fromiter(map(operator.index, entry), np.int64)
    if entry.state is None:
        content, kind, shape, order = entry.arguments[:4]
    else:
        _, shape, kind, fortran, content = entry.state
        order = "F" if fortran else "C"
    # The oldest protocols spell bytes as text.
    content = content.arguments[0] if isinstance(content, _Call) else content
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, kind.state[1] + kind.arguments[0]).reshape(shape, order=order)
