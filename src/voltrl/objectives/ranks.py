"""Agreement between DDP ranks. With a single process, each function is trivial."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from voltrl.utils.devices import on_host

T = TypeVar("T")


def sum_over_ranks(part: Tensor, pooled: bool = True) -> Tensor:
    """Every rank's tensor, summed into `part`, which must be on the learner's device."""
    if pooled and _distributed():
        dist.all_reduce(part)
    return part


def count_over_ranks(count: int, device: torch.device) -> int:
    return int(sum_over_ranks(torch.full((), count, device=device))) if _distributed() else count


def copy_from_first_rank(tensors: list[Tensor]) -> None:
    for tensor in tensors if _distributed() else ():
        dist.broadcast(tensor.data, 0)


def gather(part: T) -> list[T]:
    """Every rank's object, in rank order."""
    if not _distributed():
        return [part]
    parts: list[Any] = [None] * dist.get_world_size()
    # A pickled tensor would come to life on the sender's GPU.
    dist.all_gather_object(parts, on_host(part))
    return parts


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
