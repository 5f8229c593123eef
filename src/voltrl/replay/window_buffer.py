"""The TorchRL replay buffer that voltrl's algorithms store their experience in."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, RoundRobinWriter, TensorDictReplayBuffer

from voltrl.collectors.trajectories import Trajectories
from voltrl.replay.samplers import WindowSampler
from voltrl.replay.storage import WindowStorage
from voltrl.replay.windows import TorchRLFormat


class WindowBuffer(TensorDictReplayBuffer):
    """TorchRL's buffer over a `WindowStorage` and a `WindowSampler`.

    A learner reads the storage directly while there are no transforms. TorchRL's `sample` gives one
    step where the learner needs n, and with the translation there and back it is several times
    slower.
    """

    def __init__(
        self, storage: WindowStorage, sampler: WindowSampler, batch_size: int, seed: int
    ) -> None:
        super().__init__(
            storage=storage,
            sampler=sampler,
            writer=_Writer(),
            collate_fn=_as_it_is,
            batch_size=batch_size,
            generator=torch.Generator().manual_seed(seed),
        )

    @property
    def generator(self) -> torch.Generator:
        return self._rng

    @property
    def write_count(self) -> int:
        return self.storage.ring.added

    def draw(self) -> tuple[Tensor, Tensor]:
        """The indices of a batch of items, and their importance weights."""
        index, info = self.sampler.sample(self.storage, self.batch_size)
        return index, info["priority_weight"] if "priority_weight" in info else torch.ones(
            len(index)
        )

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """TorchRL's own method ignores every sampler but its `PrioritizedSampler`."""
        if (priority := data.get(self.priority_key, None)) is not None:
            count = len(data) if data.ndim else 1
            index = data["index"].reshape(count, -1)[:, 0]
            self.update_priority(index, priority.reshape(count, -1).amax(1))


def sample_windows(
    buffer: ReplayBuffer, format: TorchRLFormat, batch_size: int, length: int
) -> tuple[Trajectories, Tensor, Tensor]:
    """Any TorchRL buffer's own sample of items of `length` steps.

    Returns:
        The items as windows, their indices in the buffer and their importance weights.
    """
    data, info = buffer.sample(batch_size, return_info=True)
    # Some samplers give a tuple, with an index for each dimension of the storage.
    index = info["index"][0] if isinstance(info["index"], tuple) else info["index"]
    index = torch.as_tensor(index).cpu().flatten()
    weights = torch.as_tensor(info.get("priority_weight", torch.ones(len(index))))
    weights = weights.float().cpu().flatten()
    return format.from_torchrl(data.reshape(-1, length)), index, weights / weights.max()


class _Writer(RoundRobinWriter):
    """Leaves it to the storage where an item goes, since one may take several rows."""

    def add(self, data: TensorDictBase) -> Tensor:
        return self.extend(data.unsqueeze(0))[0]

    def extend(self, data: TensorDictBase) -> Tensor:
        return self._storage.write(data)


def _as_it_is(batch: Any) -> Any:
    return batch
