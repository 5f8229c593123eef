"""A prioritized buffer of whole sequences."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from voltrl.acting.packing import Sequences
from voltrl.data.sum_tree import SumTreeSampler
from voltrl.settings import ReplaySettings


class Draw(NamedTuple):
    """Sequences, their places in the buffer, and their importance weights, the largest being 1."""

    sequences: Sequences
    places: Tensor
    weights: Tensor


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


class SequenceBuffer:
    """TorchRL's replay buffer with a prioritized sampler, on the CPU."""

    def __init__(self, settings: ReplaySettings, seed: int) -> None:
        self._settings = settings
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

    def __len__(self) -> int:
        return len(self._buffer)

    def add(self, sequences: Sequences, priorities: Tensor) -> None:
        rows = sequences.rows[-self._settings.capacity :].cpu()
        self._nothing = rows[:0].clone()
        if len(rows):
            # One level down, or the buffer would add an index of its own to every row.
            places = self._buffer.extend(TensorDict({"rows": rows}, len(rows)))
            self.reprioritize(places, priorities[-len(rows) :])

    def draw(self) -> Draw:
        """A batch; or no sequences at all, if a group has not yet finished any."""
        if not len(self):
            return Draw(Sequences(self._nothing, None), torch.zeros(0).long(), torch.zeros(0))
        drawn = self._buffer.sample()
        # The sampler divides by the whole buffer's largest weight, which can make them all tiny.
        weights = drawn["priority_weight"] / drawn["priority_weight"].max()
        filled = drawn["rows", "filled"]
        rows = TensorDict(drawn["rows"].to_dict(), filled.shape)[:, : int(filled.sum(1).max())]
        return Draw(Sequences(rows, None), drawn["index"], weights)

    def reprioritize(self, places: Tensor, priorities: Tensor) -> None:
        if len(places):
            self._priorities[places] = priorities.cpu()
            # In float32 a power rounds by its place in the batch, which a restore would change.
            floored = self._priorities[places].double() + self._settings.min_priority
            odds = floored**self._settings.alpha
            self._sampler.update_priority(places, odds.float())

    def state_dict(self) -> dict[str, Any]:
        state = {"random": self._generator.get_state(), "added": self._buffer.write_count}
        if len(self):
            state["rows"] = self._buffer[:]["rows"].clone().to_dict()
            state["priorities"] = self._priorities[: len(self)].clone()
        return state

    def adopt(self, state: dict[str, Any], share: slice) -> None:
        """Add some of the sequences that another buffer saved."""
        if "rows" in state:
            rows = TensorDict(state["rows"], state["rows"]["valid"].shape)
            self.add(Sequences(rows[share], None), state["priorities"][share])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["random"])
        if "rows" in state:
            rows = TensorDict(state["rows"], state["rows"]["valid"].shape)
            self.add(Sequences(rows, None), state["priorities"])
            # Writing those before the oldest again puts the writer back where it was.
            newest = state["added"] % len(rows)
            self.add(Sequences(rows[:newest], None), state["priorities"][:newest])
