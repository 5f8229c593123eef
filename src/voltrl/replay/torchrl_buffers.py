"""Checking, saving and restoring any TorchRL replay buffer of TensorDicts."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import HERReplayBuffer, PrioritizedSampler, ReplayBuffer, RoundRobinWriter
from torchrl.data.replay_buffers import Sampler

from voltrl.collectors.direct import TRAJECTORY_IDS
from voltrl.settings import SetupError

EXAMPLE = "such as TensorDictReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=256)"


def require_torchrl_buffer(given: object) -> None:
    if not isinstance(given, ReplayBuffer):
        raise SetupError(
            f"replay_buffer cannot be a {type(given).__name__}. Give a TorchRL buffer, {EXAMPLE}."
        )


def set_priorities(buffer: ReplayBuffer, index: Tensor, priorities: Tensor) -> None:
    """Update the priorities, if the buffer has any. Otherwise TorchRL would warn."""
    if len(index) and type(_sampler(buffer)).update_priority is not Sampler.update_priority:
        # An update that overflowed is skipped or stops the run, and must not spoil the sampler.
        buffer.update_priority(index, priorities.nan_to_num(0, 0, 0))


def writes(buffer: ReplayBuffer, items: Any) -> list[Any]:
    """The items in batches that the buffer can take in one write."""
    # Once it is full, TorchRL 0.15's HER buffer fails to sample after a write of several items.
    parts = [items[:-1], items[-1:]] if isinstance(buffer, HERReplayBuffer) else [items]
    return [piece for part in parts if len(part) for piece in part.split(buffer.storage.max_size)]


def highest_trajectory_id(buffer: ReplayBuffer) -> int:
    """The highest id among the stored steps, or -1 if they have none."""
    rows = buffer.storage[:] if len(buffer.storage) else []
    ids = (part.get(TRAJECTORY_IDS, None) for part in (rows if isinstance(rows, list) else [rows]))
    return max((int(each.max()) for each in ids if each is not None), default=-1)


def saved_items(buffer: ReplayBuffer) -> dict[str, Any]:
    """The items and their priorities, as tensors and plain data.

    TorchRL's own state has the whole capacity, and objects whose loading runs code.
    """
    storage, sampler = buffer.storage, _sampler(buffer)
    if not len(storage):
        return {}
    rows = storage[:]
    rows = TensorDict.maybe_dense_stack(rows) if isinstance(rows, list) else rows
    # A memory-mapped tensor would be saved as the name of its file.
    rows = rows.to_tensordict().filter_non_tensor_data().apply(lambda x: x.as_subclass(Tensor))
    has_turned = isinstance(buffer.writer, RoundRobinWriter) and len(storage) >= storage.max_size
    state = {"rows": rows.cpu().to_dict(), "shape": list(rows.shape), "capacity": storage.max_size}
    state["oldest"] = buffer.write_count % len(rows) if has_turned else 0
    if isinstance(sampler, PrioritizedSampler) and sampler.alpha:
        own = sampler.state_dict()
        odds = torch.as_tensor(own["_sum_tree"][torch.arange(len(storage))]).double().cpu()
        priorities = (odds ** (1 / own["_alpha"]) - own["_eps"]).clamp(min=0)
        state["priorities"] = priorities.float().view(len(rows), -1)
    return state


def restore_items(buffer: ReplayBuffer, state: dict[str, Any], share: slice | None = None) -> None:
    """Add what `saved_items` gave to a buffer that has been emptied: all, or one rank's `share`."""
    if not state:
        return
    rows, oldest = TensorDict(state["rows"], state["shape"]), state["oldest"]
    order = torch.arange(len(rows))
    if share is None and state["capacity"] == buffer.storage.max_size and buffer.storage.ndim == 1:
        # Writing the rows before the oldest a second time puts the writer back where it was.
        order = torch.cat([order, order[:oldest]])
    else:
        # A share is one stretch of rows, so that it keeps its episodes whole.
        rank, ranks = (share.start, share.step) if share else (0, 1)
        order = order.roll(-oldest).tensor_split(ranks)[rank]
    for piece in writes(buffer, order):
        # `extend` would put the stored rows through the inverse transforms a second time.
        buffer.sampler.extend(index := buffer.writer.extend(rows[piece]))
        if "priorities" in state:
            set_priorities(buffer, index, state["priorities"][piece].flatten())


def _sampler(buffer: ReplayBuffer) -> Sampler:
    return getattr(buffer, "prioritized_sampler", buffer.sampler)
