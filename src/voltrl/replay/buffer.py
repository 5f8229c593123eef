"""What a learner asks of a buffer of sequences, and how rollouts are cut into those."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.trajectories import Trajectories, cat_rows, take_rows
from voltrl.envs.env_spec import AgentGroup
from voltrl.envs.spaces import mapped, storage_dtype
from voltrl.settings import ReplaySettings
from voltrl.utils.devices import CPU, move


class ReplaySample(NamedTuple):
    """A batch of items, with each one's index in the buffer and its importance weight."""

    items: Trajectories
    indices: Tensor
    weights: Tensor


class ReplayBuffer(ABC):
    """The stored items of one group of agents, on one rank. `replay.buffer` names a subclass."""

    def __init__(self, settings: ReplaySettings, group: AgentGroup, seed: int) -> None:
        self.settings, self.group = settings, group
        self.slicer = SequenceSlicer(settings.sequence_length)

    def move_to(self, device: torch.device) -> None:  # noqa: B027
        """Called before anything is stored, if the environments are on this device.

        The items' observations will then be on it too, and may be kept there.
        """

    def split(self, trajectories: Trajectories, restarted: Tensor) -> Trajectories:
        """The items that a rollout completes, which by default are sequences of one length.

        `restarted` flags the environments that do not go on from the rollout before.
        """
        self.slicer.forget(restarted.repeat_interleave(self.group.agents))
        return self.slicer(trajectories)

    def as_collected(self, steps: dict[str, Any]) -> dict[str, Any]:
        """Steps from a file, with their observations in the types that collectors now give."""
        if "observation" in steps:
            steps["observation"] = mapped(self.group.observation, _as_stored, steps["observation"])
        return steps

    @abstractmethod
    def add(self, items: Trajectories, priorities: Tensor) -> None:
        """Store what `split` gave, which may be nothing."""

    @abstractmethod
    def sample(self) -> ReplaySample:
        """Draw a batch. With several groups the buffer may be empty, and then gives no items."""

    def update_priority(self, indices: Tensor, priorities: Tensor) -> None:  # noqa: B027
        """Called after learning from a sample. A buffer without priorities need not write it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The buffer's content, as tensors and plain data."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], share: slice | None = None) -> None:
        """Restore the buffer; or, if the number of ranks has changed, add this `share` of it."""


def _as_stored(space: Any, rows: Tensor) -> Tensor:
    return rows.double() if storage_dtype(space) == "float64" else rows


class SequenceSlicer:
    """Cuts one group's decisions into sequences [length + 1], wherever the rollouts stopped.

    A sequence ends with its agent's episode, or after `length` decisions. Unless the last of them
    is `terminated`, the row after it holds the true next observation. Decisions that do not yet
    make a whole sequence are kept for the next rollout.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._kept: TensorDict | None = None
        """[decisions], slot after slot and in order, each with its `slot`."""

    def __call__(self, trajectories: Trajectories) -> Trajectories:
        rows = self._in_order(trajectories)
        slot, valid = rows["slot"], rows["valid"]
        numbers = torch.arange(len(rows), device=valid.device)
        ends = valid & (rows["terminated"] | rows["truncated"])
        # A decision begins a run unless it follows on from the row before.
        follows = (valid & ~ends).roll(1) & (slot == slot.roll(1)) & (numbers > 0)
        place = (numbers - (numbers * ~follows).cummax(0).values) % self._length
        last = numbers[ends | valid & (place == self._length - 1)]
        count = place[last, None] + 1

        columns = torch.arange(self._length + 1, device=valid.device)
        filled = columns < count + ~rows["terminated"][last, None]
        source = last[:, None] + 1 - count + columns * filled
        cut = take_rows(rows.exclude("slot"), source.flatten()).view(source.shape)
        cut.update({"valid": columns < count, "filled": filled})

        waiting = valid.clone()
        waiting[source[cut["valid"]]] = False
        self._kept = take_rows(rows, numbers[waiting])
        # A termination always completes its sequence, so the terminal observations are in order.
        return Trajectories(cut, None, trajectories.terminal_obs)

    def forget(self, slots: Tensor) -> None:
        """Drop what is kept for the flagged slots, whose episodes will never go on."""
        if self._kept is not None and slots.any():
            slot = self._kept["slot"]
            self._kept = take_rows(self._kept, (~slots.to(slot.device)[slot]).nonzero()[:, 0])

    def state_dict(self) -> dict[str, Any]:
        return {} if self._kept is None else self._kept.to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = TensorDict(state, state["slot"].shape) if state else None

    def _in_order(self, trajectories: Trajectories) -> TensorDict:
        """The kept steps and the new ones, agent by agent, with their global observations."""
        filled = trajectories.steps["filled"]
        rows = take_rows(trajectories.steps.reshape(-1), filled.flatten().nonzero()[:, 0])
        rows["slot"] = filled.nonzero()[:, 0]
        if trajectories.global_obs is not None:
            rows.update(take_rows(trajectories.global_obs, rows.pop("state_index")))
        if self._kept is None:
            return rows
        together = cat_rows([self._kept, rows])
        return take_rows(together, together["slot"].argsort(stable=True))


class PriorityUpdates:
    """Gives buffers their new priorities: at once from the CPU, and from a device on exit.

    Reading them from a device after each update would make the host wait for every one.
    """

    def __init__(self) -> None:
        self._buffers: list[Any] = []
        self._pending: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> Self:
        return self

    def put(self, buffer: Any, indices: Tensor, priorities: Tensor) -> None:
        if priorities.is_cpu:
            buffer.update_priority(indices, priorities)
        else:
            self._buffers.append(buffer)
            self._pending.append((indices, priorities))

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if kind is None:
            for buffer, update in zip(self._buffers, move(self._pending, CPU), strict=True):
                buffer.update_priority(*update)
