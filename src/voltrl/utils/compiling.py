"""Numba, for simulator loops that do not vectorise."""

from typing import Any

import numba

# The cache is renewed only when a function's own file changes. After editing a function that
# other files call, delete their __pycache__.
compiled = numba.njit(cache=True, error_model="numpy")
inner = numba.njit(cache=True, error_model="numpy", forceinline=True, _nrt=False)
"""For functions that make no array. Counting references to their arguments would dominate them."""

Record = Any
"""One element of a structured array."""
