"""Numba's decorators, for the simulators' loops that do not vectorise."""

from typing import Any

import numba

# Numba renews its cache only when a function's own file changes. After editing a function that
# other files call, delete their __pycache__.
compiled = numba.njit(cache=True, error_model="numpy")
inner = numba.njit(cache=True, error_model="numpy", forceinline=True, _nrt=False)
"""Compiles a helper that allocates no array, without the reference counting that would dominate it.
"""

Record = Any
"""One element of a structured array, whose fields compiled code reads as attributes."""
