"""Stores rollouts in a TorchRL replay buffer that the user brings, and draws batches from it.

- Targets are of one step, so a larger `algo.n_step` is refused, and so is `MultiStepTransform`.
- `replay.warmup` and `replay.updates_per_step` still apply, and `replay.batch_size` if the buffer
  has none. A full buffer ends the warm-up. Changing any other setting under `replay` is refused.
- If it is filled beforehand, new transitions get the keys, shapes and types of the stored ones,
  with zeros for what voltrl does not record. A buffer for sequences must be empty or hold
  sequences.
- `voltrl.train` saves its rows and priorities beside `last.ckpt`, and a plain Trainer in every
  checkpoint. To continue, give a buffer again, and its content is replaced.
- A `SliceSampler` must go by `("collector", "traj_ids")`, as it does without an `end_key`. With
  several environments or agents, a slice is at most `rollout.steps` long.
- TorchRL's `HERReplayBuffer` is given whole episodes.
- Its storage must have `ndim=1`. Several groups need a dict of buffers, and under DDP each rank
  fills its own.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torchrl import data as torchrl
from torchrl.envs.transforms import MultiStepTransform

from voltrl.collectors.direct import TRAJECTORY_IDS
from voltrl.collectors.trajectories import Trajectories, cat_rows, take_rows
from voltrl.envs.env_spec import AgentGroup
from voltrl.replay.buffer import ReplayBuffer, ReplaySample, SequenceSlicer
from voltrl.replay.sequences import empty_sample, trimmed
from voltrl.replay.torchrl_buffers import (
    EXAMPLE,
    highest_trajectory_id,
    require_torchrl_buffer,
    restore_items,
    saved_items,
    set_priorities,
    writes,
)
from voltrl.replay.transitions import Part, TransitionBuffer, Transitions, as_transitions
from voltrl.replay.windows import TorchRLFormat, require_keys, sample_windows
from voltrl.settings import ReplaySettings, SetupError, TransitionSettings
from voltrl.utils.devices import CPU, move

# A buffer that was filled beforehand may lack these entries of voltrl's transitions.
_OPTIONAL = ("raw_action", "version", TRAJECTORY_IDS, ("next", "done"), ("next", "truncated"))


def require_usable(buffer: Any) -> None:
    """Refuse an object that cannot take voltrl's steps and give them back as they were."""
    require_torchrl_buffer(buffer)
    if isinstance(buffer, torchrl.ReplayBufferEnsemble) or buffer.service_backend != "direct":
        raise SetupError(f"replay_buffer must be a single buffer in this process, {EXAMPLE}.")
    if isinstance(buffer.writer, torchrl.ImmutableDatasetWriter):
        raise SetupError(f"replay_buffer cannot be written to. Copy its steps into one {EXAMPLE}.")
    if buffer.storage.ndim > 1:
        raise SetupError("replay_buffer is given one row for each item. Use a storage of ndim=1.")
    if any(isinstance(each, MultiStepTransform) for each in buffer.transform.modules()):
        raise SetupError(
            "Targets would not discount the steps that MultiStepTransform skips. Remove it from "
            "replay_buffer; or leave replay_buffer out, and set algo.n_step."
        )


class _UserBuffer:
    """What the two kinds of buffer below do alike."""

    replay_buffer: torchrl.ReplayBuffer
    format: TorchRLFormat

    def __len__(self) -> int:
        return len(self.replay_buffer)

    def move_to(self, device: torch.device) -> None:
        """The user's storage decides where the items are kept."""

    def update_priority(self, indices: Tensor, priorities: Tensor) -> None:
        set_priorities(self.replay_buffer, indices, priorities)

    def state_dict(self) -> dict[str, Any]:
        return saved_items(self.replay_buffer)

    def _first_item(self) -> TensorDictBase | None:
        storage = self.replay_buffer.storage
        item = storage[0] if len(storage) else None
        if not isinstance(item, TensorDictBase | None):
            raise SetupError(
                f"replay_buffer holds a {type(item).__name__}. Give it TensorDicts, or empty it."
            )
        return item

    def _extend(self, items: TensorDict) -> Tensor:
        """Store at least one item, and return their indices."""
        device = getattr(self.replay_buffer.storage, "device", None)
        items = move(items, device if isinstance(device, torch.device) else CPU)
        return torch.cat([*map(self.replay_buffer.extend, writes(self.replay_buffer, items))])


class UserTransitionBuffer(_UserBuffer, TransitionBuffer):
    """Gives the user's buffer one-step transitions, and learns from whatever it samples."""

    def __init__(
        self, settings: TransitionSettings, group: AgentGroup, replay_buffer: torchrl.ReplayBuffer
    ) -> None:
        self.settings, self.group, self.format = settings, group, TorchRLFormat(group)
        self.replay_buffer = replay_buffer
        self._needs_episodes = isinstance(replay_buffer, torchrl.HERReplayBuffer)
        if self._needs_episodes and replay_buffer.goal_key[:1] == ("observation",):
            self.format.entries_at_root = False
        self._layout: TensorDictBase | None = None
        """A transition that the user had stored. New ones get its keys, shapes and types."""
        self._unfinished: TensorDict | None = None
        """For hindsight: the transitions of the episodes under way, each with its `slot`."""
        self._last_id = -1
        """The highest trajectory id in the buffer."""
        self._open_slot = -1
        """The slot of the newest transition if its episode goes on, and otherwise -1."""
        self._has_begun = False
        self._adopt_layout()

    def add(self, trajectories: Trajectories, restarted: Tensor) -> None:
        if not self._has_begun:
            # The buffer may have been filled or restored since it was given.
            self._adopt_layout()
            self._last_id = highest_trajectory_id(self.replay_buffer)
        if restarted.any():
            self._open_slot = -1
        if not (valid := trajectories.steps["valid"]).any():
            return
        new = as_transitions(SequenceSlicer(1)(trajectories), self.format)
        slot, self._has_begun = valid.nonzero()[:, 0], True
        if self._needs_episodes:
            new, slot = self._whole_episodes(move(new, CPU), slot, restarted)
        if len(new):
            new[TRAJECTORY_IDS] = self._trajectory_ids(slot, new["next", "done"].flatten().cpu())
            self._extend(new if self._layout is None else self._in_layout(new, self._layout))

    def sample(self, n_step: int) -> Transitions:
        """Draw one-step transitions, whatever `n_step` is."""
        windows, index, weights = sample_windows(
            self.replay_buffer, self.format, self.settings.batch_size, length=1
        )
        indices = torch.stack([index, torch.full_like(index, -1)], 1)
        return Transitions.of_windows(windows, indices, weights)

    def parts(self) -> dict[str, Part]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        unfinished = {} if self._unfinished is None else self._unfinished.to_dict()
        return super().state_dict() | {"unfinished": unfinished, "open_slot": self._open_slot}

    def load_state_dict(
        self, state: dict[str, Any], parts: dict[str, Part], share: slice | None = None
    ) -> None:
        restore_items(self.replay_buffer, state, share)
        self._has_begun, self._open_slot = False, state["open_slot"] if share is None else -1
        if share is None and (unfinished := state["unfinished"]):
            self._unfinished = TensorDict(unfinished, unfinished["slot"].shape)

    def _adopt_layout(self) -> None:
        """If the buffer holds transitions that voltrl did not write, check them and follow them."""
        if (item := self._first_item()) is None:
            return
        if item.ndim or "steps_to_next_obs" in item.keys():  # noqa: SIM118
            raise SetupError(
                "replay_buffer holds items of several steps. Fill it with single transitions, as "
                "in extend(rollout.reshape(-1))."
            )
        self._layout = None
        if "version" not in item.keys():  # noqa: SIM118
            self._layout = item.to_tensordict().filter_non_tensor_data()
            self.format.entries_at_root = self.format.has_entries_at_root(item)
            self.format.from_torchrl(self._layout.reshape(1, 1))

    def _in_layout(self, new: TensorDict, layout: TensorDictBase) -> TensorDict:
        # Only a central critic, which is shown `state`, asks which agent a step is of.
        optional = [*_OPTIONAL, *["agent"] * ("state" not in new)]
        require_keys(layout, new.exclude(*optional).keys(include_nested=True, leaves_only=True))
        found = {}
        for key, like in layout.items(include_nested=True, leaves_only=True):
            if (values := new.get(key, None)) is None:
                values = torch.zeros(len(new), *like.shape)
            elif values.ndim == 1 and like.numel() > 1:
                values = one_hot(values, like.numel())
            found[key] = values.reshape(len(new), *like.shape).to(like.dtype)
        return TensorDict(found, len(new))

    def _trajectory_ids(self, slot: Tensor, done: Tensor) -> Tensor:
        """A new id for each unbroken stretch of rows, so that no slice joins two of them."""
        going_on = slot.where(~done, -1)
        ids = self._last_id + (slot != pad(going_on, (1, -1), value=self._open_slot)).cumsum(0)
        self._last_id, self._open_slot = int(ids[-1]), int(going_on[-1])
        return ids

    def _whole_episodes(
        self, new: TensorDict, slot: Tensor, restarted: Tensor
    ) -> tuple[TensorDict, Tensor]:
        """Hold transitions back until their episode ends, since hindsight reads it as one piece."""
        rows = TensorDict({"step": new, "slot": slot}, len(new))
        if (earlier := self._unfinished) is not None:
            lost = restarted.repeat_interleave(self.group.agents).nonzero()[:, 0]
            rows = cat_rows([earlier[~torch.isin(earlier["slot"], lost)], rows])
            rows = take_rows(rows, rows["slot"].argsort(stable=True))
        slot, ends = rows["slot"], rows["step", "next", "done"].flatten()
        numbers = torch.arange(len(rows))
        last_end = torch.full([int(slot.max()) + 1], -1)
        last_end.scatter_reduce_(0, slot[ends], numbers[ends], "amax")
        finished = numbers <= last_end[slot]
        self._unfinished = rows[~finished]
        return rows["step"][finished], slot[finished]


class UserSequenceBuffer(_UserBuffer, ReplayBuffer):
    """Gives the user's buffer items of `replay.sequence_length` steps, padded under a mask."""

    def __init__(
        self, settings: ReplaySettings, group: AgentGroup, replay_buffer: torchrl.ReplayBuffer
    ) -> None:
        super().__init__(settings, group, seed=0)
        self.replay_buffer, self.format = replay_buffer, TorchRLFormat(group)
        self._no_items: TensorDict | None = None
        if isinstance(replay_buffer, torchrl.HERReplayBuffer):
            raise SetupError(
                "HERReplayBuffer relabels transitions, and this algorithm replays sequences. "
                "Give replay_buffer= to a TransitionDataModule, or give a TensorDictReplayBuffer."
            )
        item = self._first_item()
        if item is not None and not (
            item.shape == (settings.sequence_length,) and "log_prob" in item.keys()  # noqa: SIM118
        ):
            raise SetupError(
                f"This algorithm replays sequences of replay.sequence_length="
                f"{settings.sequence_length} steps with their log_prob, and replay_buffer holds "
                "other items. Give it empty, or as an earlier run of this algorithm filled it."
            )

    def add(self, items: Trajectories, priorities: Tensor) -> None:
        self._no_items = items.steps[:0].clone()
        if len(items.steps):
            self.update_priority(self._extend(self.format.to_torchrl(items)), priorities)

    def sample(self) -> ReplaySample:
        if not len(self):
            return empty_sample(self._no_items)
        sizes = (self.settings.batch_size, self.settings.sequence_length)
        return trimmed(*sample_windows(self.replay_buffer, self.format, *sizes))

    def load_state_dict(self, state: dict[str, Any], share: slice | None = None) -> None:
        restore_items(self.replay_buffer, state, share)
