"""Numba's decorators, for the simulators' loops that do not vectorise."""

import hashlib
import inspect
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba


def compiled(function: Any, **options: Any) -> Any:
    """Compile a function, with a cache that lasts as long as its whole package is unchanged.

    Numba checks only the function's own file, and so would keep old copies of what it calls.
    """
    package, usual = Path(inspect.getfile(function)).parent, numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(Path(usual or package / "__pycache__", _digest(package)))
    try:
        return numba.njit(cache=True, error_model="numpy", **options)(function)
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _digest(package: Path) -> str:
    source = b"".join(file.read_bytes() for file in sorted(package.glob("*.py")))
    return hashlib.sha256(source).hexdigest()[:16]


inner = partial(compiled, forceinline=True, _nrt=False)
"""Compiles a helper that allocates no array, without the reference counting that would dominate it.
"""

Record = Any
"""One element of a structured array, whose fields compiled code reads as attributes."""
