"""A prioritized buffer of whole sequences."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from voltrl.collectors.trajectories import Trajectories
from voltrl.envs.env_spec import AgentGroup
from voltrl.replay.buffer import ReplayBuffer, ReplaySample
from voltrl.replay.device_rows import DeviceRows
from voltrl.replay.sum_tree import SumTreeSampler
from voltrl.settings import ReplaySettings
from voltrl.utils.devices import CPU, DEVICE_KEYS, move, on_host


class _WholeRowStorage(LazyTensorStorage):
    """Indexing by a tensor copies number by number, which took a quarter of the learner's time."""

    def get(self, index: Any) -> Any:
        if not isinstance(index, Tensor):
            return super().get(index)
        everything = super().get(slice(None))
        size = [len(index)]
        return everything.apply(lambda rows: rows.index_select(0, index), batch_size=size)

    def set(self, cursor: Tensor, data: TensorDict, **options: Any) -> None:
        first, last = int(cursor[0]), int(cursor[-1])
        super().set(slice(first, last + 1) if first <= last else cursor, data, **options)


class SequenceBuffer(ReplayBuffer):
    """TorchRL's replay buffer with a prioritized sampler, on the CPU.

    With environments on a device, the observations and actions are kept there instead.
    """

    def __init__(self, settings: ReplaySettings, group: AgentGroup, seed: int) -> None:
        super().__init__(settings, group, seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._sampler = SumTreeSampler(settings.capacity, settings.beta)
        self._buffer = TensorDictReplayBuffer(
            storage=_WholeRowStorage(settings.capacity),
            sampler=self._sampler,
            batch_size=settings.batch_size,
            generator=self._generator,
        )
        # As they were given, which is how they are saved. The sampler has only their powers.
        self._priorities = torch.zeros(settings.capacity)
        self._nothing: TensorDict | None = None
        self._on_device: DeviceRows | None = None

    def move_to(self, device: torch.device) -> None:
        self._on_device = DeviceRows(self.settings.capacity, device)

    def __len__(self) -> int:
        return len(self._buffer)

    def add(self, items: Trajectories, priorities: Tensor) -> None:
        whole = items.steps[-self.settings.capacity :]
        rows = move(whole if self._on_device is None else whole.exclude(*DEVICE_KEYS), CPU)
        self._nothing = whole[:0].clone()
        if len(rows):
            # One level down, or the buffer would add an index of its own to every row.
            indices = self._buffer.extend(TensorDict({"rows": rows}, len(rows)))
            if self._on_device is not None:
                self._on_device.put(indices, whole)
            self.update_priority(indices, priorities[-len(rows) :])

    def sample(self) -> ReplaySample:
        if not len(self):
            return ReplaySample(Trajectories(self._nothing), torch.zeros(0).long(), torch.zeros(0))
        drawn = self._buffer.sample()
        # The sampler divides by the whole buffer's largest weight, which can make them all tiny.
        weights = drawn["priority_weight"] / drawn["priority_weight"].max()
        filled = drawn["rows", "filled"]
        rows = TensorDict(self._whole(drawn["rows"], drawn["index"]), filled.shape)
        rows = rows[:, : int(filled.sum(1).max())]
        return ReplaySample(Trajectories(rows), drawn["index"], weights)

    def update_priority(self, indices: Tensor, priorities: Tensor) -> None:
        if len(indices):
            self._priorities[indices] = priorities.cpu()
            # In float32 a power rounds by its place in the batch, which a restore would change.
            floored = self._priorities[indices].double() + self.settings.min_priority
            odds = floored**self.settings.alpha
            self._sampler.update_priority(indices, odds.float())

    def state_dict(self) -> dict[str, Any]:
        state = {"random": self._generator.get_state(), "added": self._buffer.write_count}
        if len(self):
            rows = self._whole(self._buffer[:]["rows"].clone(), torch.arange(len(self)))
            state["rows"] = on_host(rows)
            state["priorities"] = self._priorities[: len(self)].clone()
        return state

    def _whole(self, rows: TensorDict, indices: Tensor) -> dict[str, Any]:
        return rows.to_dict() | ({} if self._on_device is None else self._on_device.get(indices))

    def load_state_dict(self, state: dict[str, Any], share: slice | None = None) -> None:
        if share is None:
            self._generator.set_state(state["random"])
        if "rows" in state:
            steps = TensorDict(self.as_collected(state["rows"]), state["rows"]["valid"].shape)
            # Writing those before the oldest again puts the writer back where it was.
            for part in [share] if share else [slice(None), slice(state["added"] % len(steps))]:
                self.add(Trajectories(steps[part]), state["priorities"][part])
