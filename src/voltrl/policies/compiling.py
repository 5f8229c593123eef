"""`torch.compile`, with CUDA graphs on a GPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from voltrl.utils.workarounds import recompile_limit

Function = TypeVar("Function", bound=Callable[..., Any])

# One function serves every group, with and without gradients, and at a few sizes.
_MOST_GRAPHS = 64
_FEWEST_ROWS = 8


def compiled(function: Function, device: torch.device) -> Function:
    """The compiled function. It is recompiled for each shape of its arguments, so use few."""
    graphs = device.type == "cuda"
    own = torch.compile(function, mode="reduce-overhead" if graphs else None, dynamic=False)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        with recompile_limit(_MOST_GRAPHS):
            found = own(*arguments)
        # A CUDA graph writes its next results over its last.
        return tree_map_only(Tensor, Tensor.clone, found) if graphs else found

    return cast(Function, run)


def padded_size(rows: int) -> int:
    """The next power of two, or three quarters of that, so that batches come in few sizes."""
    power = 1 << (max(rows, _FEWEST_ROWS) - 1).bit_length()
    return power * 3 // 4 if _FEWEST_ROWS < rows <= power * 3 // 4 else power


def pad_rows(rows: Tensor) -> Tensor:
    """Pad at least one row to the `padded_size`, with copies of the last row."""
    spare = padded_size(len(rows)) - len(rows)
    return torch.cat([rows, rows[-1:].expand(spare, *rows.shape[1:])]) if spare else rows


def has_fixed_shapes(tensor: Tensor) -> bool:
    """Whether no shape may depend on the tensor's values, as on a device or under a compiler."""
    return not tensor.is_cpu or torch.compiler.is_compiling()
