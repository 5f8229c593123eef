"""Moving tensors between the host and a device, in few copies and with little waiting.

The host runs ahead of a GPU until it has to read something. So large arrays stay on the device,
and the flags that decide shapes and indices stay on the host, where they can be read for free.

Further blocking reads come from DDP, which makes one for each group and some for metrics; from
self-imitation, for each group after the first; from an archive of novelty; and from a teacher that
is a Python function.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

CPU = torch.device("cpu")
DEVICE_KEYS = (
    *("observation", "shared", "state", "action_mask"),
    *("action", "raw_action", "log_prob", "rnn_state"),
)
"""The entries of a step that stay on a device. Rewards, flags and counts are kept on the host."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to`, but an upload does not wait for the work that the GPU has queued."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_fixed_shapes(tensor: Tensor) -> bool:
    """Whether no shape may depend on the tensor's values, as on a device or in a fused step."""
    return not tensor.is_cpu or torch.compiler.is_compiling()


def move(tree: Any, device: torch.device) -> Any:
    """Nested dicts, lists and TensorDicts, with all their tensors moved in a single copy."""
    away = [tensor for tensor in tensors_in(tree) if tensor.device != device]
    if len(away) < 2:
        return map_tensors(lambda tensor: to_device(tensor, device), tree) if away else tree
    # The widest numbers first, so that each array begins at a multiple of its own width.
    away.sort(key=Tensor.element_size, reverse=True)
    parts = to_device(as_bytes(away), device).split([tensor.nbytes for tensor in away])
    moved = {id(x): part.view(x.dtype).view(x.shape) for x, part in zip(away, parts, strict=True)}
    return map_tensors(lambda tensor: moved.get(id(tensor), tensor), tree)


def as_bytes(tensors: Sequence[Tensor]) -> Tensor:
    """The bytes of all the tensors, end to end."""
    # A lone number counts as contiguous whatever its stride, and `view` would refuse that.
    flat = (x.detach().contiguous().as_strided([x.numel()], [1]) for x in tensors)
    return torch.cat([numbers.view(torch.uint8) for numbers in flat])


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors_in(part)


def map_tensors(function: Callable[..., Any], tree: Any, *alike: Any) -> Any:
    """Apply a function to each tensor, together with its counterparts in the trees `alike`."""
    if isinstance(tree, Tensor):
        return function(tree, *alike)
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, *each) for each in zip(tree, *alike, strict=True))
    if hasattr(tree, "_fields") and isinstance(tree, tuple):
        return type(tree)(*map_tensors(function, tuple(tree), *alike))
    if not isinstance(tree, Mapping):
        return tree
    found = {k: map_tensors(function, x, *(other[k] for other in alike)) for k, x in tree.items()}
    return TensorDict(found, tree.batch_size) if isinstance(tree, TensorDict) else found


def chunks(tree: Any, count: int) -> list[Any]:
    """So many trees, each with an equal part of every tensor's rows."""
    parts = {id(tensor): tensor.chunk(count) for tensor in tensors_in(tree)}
    return [map_tensors(lambda tensor: parts[id(tensor)][n], tree) for n in range(count)]  # noqa: B023


def on_host(tree: Any) -> Any:
    """The tree on the CPU, to be saved or sent. Unlike after `move`, tensors share no storage."""
    return tree if device_of(tree) == CPU else map_tensors(Tensor.cpu, tree)


def device_of(tree: Any) -> torch.device:
    """The device of the tree's first tensor that is not on the CPU, or else the CPU."""
    return next((tensor.device for tensor in tensors_in(tree) if not tensor.is_cpu), CPU)
