"""Stores rollouts as single steps in a `WindowBuffer`, and draws n-step transitions from it."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from voltrl.collectors.trajectories import Trajectories, cat_rows, take_rows
from voltrl.envs.env_spec import AgentGroup, decision_bytes
from voltrl.replay.buffer import SequenceSlicer
from voltrl.replay.hindsight import Hindsight
from voltrl.replay.ring import Ring
from voltrl.replay.samplers import TransitionSampler
from voltrl.replay.storage import DECISION, OUTCOME, TransitionStorage, WindowBuffer, as_rows
from voltrl.replay.windows import MASK, OBSERVED, TorchRLFormat
from voltrl.settings import SetupError, TransitionSettings
from voltrl.utils.devices import CPU, DEVICE_KEYS, move

# Saving and loading take this much memory beside the buffer.
_BYTES_PER_PART = 2**26
_BYTES_DRAWN_AHEAD = 2**21

Part = Callable[[], dict[str, Any]]
"""Makes or reads one file's worth of a buffer's rows."""


class Transitions(NamedTuple):
    """A batch of decisions, each with up to n steps of what followed it."""

    steps: TensorDict
    """[2 * batch]: the decisions as in `Trajectories.steps`, and then the steps to bootstrap from.
    After a termination, the second is only a stand-in.
    """
    reward: Tensor
    """[batch, n]."""
    valid: Tensor
    """[batch, n]: which rewards count. An episode's end or the newest step may cut them short."""
    terminated: Tensor
    """[batch]: whether the last step that counts ended in a termination."""
    indices: Tensor
    """[batch, n + 1]: each step's index in the buffer, or -1. The decision's own is the first."""
    weights: Tensor
    """[batch]: importance weights, of which the largest is 1."""
    truncated: Tensor
    """[batch]: whether the last step that counts ended at a time limit."""
    between: TensorDict | None = None
    """What `TransitionBuffer.steps_between` gives, or None if that is to read the storage."""

    @classmethod
    def of_windows(cls, windows: Trajectories, indices: Tensor, weights: Tensor) -> "Transitions":
        steps = windows.steps
        shown = steps.select(*DECISION, strict=False).reshape(-1)
        places = torch.arange(len(shown)).view(steps.shape)
        return cls(
            take_rows(shown, torch.cat([places[:, 0], places[:, -1]])),
            steps["reward"][:, :-1],
            steps["valid"][:, :-1],
            steps["terminated"].any(1),
            indices,
            weights,
            steps["truncated"].any(1),
            take_rows(shown, places[:, 1:-1].flatten()),
        )

    def as_windows(self, between: TensorDict) -> Trajectories:
        """[batch, n + 1]: the sample with its steps between, as an extension takes it."""
        size, length = self.valid.shape
        item, column = torch.arange(size)[:, None], torch.arange(length + 1)
        decisions = self.valid.sum(1, keepdim=True)
        source = torch.where(column == 0, item, 2 * size + item * (length - 1) + column - 1)
        source = source.where(column < decisions, size + item)
        steps = take_rows(cat_rows([self.steps, between]), source.flatten()).view(source.shape)
        is_last = column == decisions - 1
        steps["terminated"] = is_last & self.terminated[:, None]
        steps["truncated"] = is_last & self.truncated[:, None]
        steps["filled"] = column < decisions + ~self.terminated[:, None]
        steps["reward"], steps["valid"] = pad(self.reward, (0, 1)), column < decisions
        return Trajectories(steps)


class History(NamedTuple):
    """The sequences in which a batch of transitions lies, for a network with memory."""

    steps: dict[str, Any]
    """What was observed: every sequence's first step, then every second step, and so on."""
    episode_start: Tensor
    """[steps, sequences]: true where the memory is to be cleared."""
    places: Tensor
    """[batch, n + 1]: each of `Transitions.indices`, as a row among those after the burn-in."""


class TransitionBuffer:
    """The decisions of one group of agents, on one rank. `replay.buffer` names a subclass.

    They are in the TorchRL buffer `replay_buffer`. The n steps of a target are read when a batch is
    drawn, since TorchRL's `MultiStepTransform` would bootstrap past a termination.

    A new transition gets the highest priority so far. No chunk or burn-in crosses the start of an
    episode, so an episode's first decisions lie in fewer chunks, and are weighted up to match. An
    LMU's burn-in is at least its whole window.
    """

    hindsight: Hindsight | None = None
    """Gives some of each sample other goals. The DataModule sets it."""

    def __init__(self, settings: TransitionSettings, group: AgentGroup, seed: int) -> None:
        self.settings, self.group, self.format = settings, group, TorchRLFormat(group)
        folder = None if settings.memmap_dir is None else Path(settings.memmap_dir).expanduser()
        ring = Ring(settings.capacity, folder, share_frames=True)
        self.storage = TransitionStorage(ring, self.format)
        self._sampler = TransitionSampler(settings)
        self.replay_buffer = WindowBuffer(self.storage, self._sampler, settings.batch_size, seed)
        self._open = torch.zeros(0, dtype=torch.bool)
        """The slots whose latest row waits for a successor."""
        self._parts: dict[str, range] = {}
        """The numbers of the rows in each part that has been named."""
        self._parts_since = self.storage.times_emptied
        """Rows are numbered anew when the storage is emptied, which outdates the parts."""

    def __len__(self) -> int:
        return len(self.storage)

    def move_to(self, device: torch.device) -> None:
        """Called before anything is stored, if the environments are on this device."""
        self.storage.ring.keep_on(device, DEVICE_KEYS)

    def add(self, trajectories: Trajectories, restarted: Tensor) -> None:
        """Store a rollout. `restarted` flags the environments that do not go on from the last."""
        if self.storage.ring.device == CPU:
            trajectories = Trajectories(*move([*vars(trajectories).values()], CPU))
        steps, new = trajectories.steps, restarted.repeat_interleave(self.group.agents)
        was_open = self._open & ~new if self._open.shape == new.shape else torch.zeros_like(new)
        goes_on = steps["valid"] & ~steps["terminated"]
        # The observation at which the rollout stopped will come again, as the next one's first.
        kept = steps["valid"] | pad(goes_on & steps["truncated"], (1, -1))
        # For each row, and for the one that will come after the last: whether it is a successor.
        follows = torch.cat([was_open[:, None], goes_on], 1)
        self._open = follows.gather(1, kept.sum(1, keepdim=True))[:, 0]

        slot, column = kept.nonzero(as_tuple=True)
        if len(self.replay_buffer.transform) and len(slot):
            rows = self._transformed_rows(trajectories)
        else:
            flat = steps.select(*DECISION, *OUTCOME, "state_index", strict=False).reshape(-1)
            flat = take_rows(flat, slot * kept.shape[1] + column)
            if trajectories.global_obs is not None:
                flat.update(take_rows(trajectories.global_obs, flat.pop("state_index")))
            rows = Trajectories(flat, None, trajectories.terminal_obs)
        rows.steps.update({"slot": slot, "follows": follows[slot, column]})
        self.storage.append(rows)
        if self.hindsight:
            decisions = (steps[key][steps["valid"]].cpu().numpy() for key in OUTCOME[:2])
            self.hindsight.observe(*decisions)

    def sample(self, n_step: int) -> Transitions:
        """Draw a batch. The buffer must not be empty."""
        return self.sample_batches(n_step, 1)

    @property
    def is_plain(self) -> bool:
        """Whether samples are the stored steps, drawn without priorities or code of the user's."""
        own = ("sample", "update_priority")
        is_own = all(getattr(type(self), name) is getattr(TransitionBuffer, name) for name in own)
        return is_own and not (self._takes_priorities or len(self.replay_buffer.transform))

    def batches_at_once(self, n_step: int) -> int:
        """How many batches may be drawn ahead, since learning from one does not affect the next."""
        if not self.is_plain:
            return 1
        batch = decision_bytes(self.group) * self.settings.batch_size * (n_step + 1)
        return max(1, _BYTES_DRAWN_AHEAD // batch)

    def sample_batches(self, n_step: int, count: int) -> Transitions:
        """Up to `batches_at_once` batches end to end, which is far quicker than one by one."""
        draws = zip(*(self.replay_buffer.draw() for _ in range(count)), strict=True)
        index, weights = map(torch.cat, draws)
        return self._transitions(index, weights, n_step, count)

    def sample_chunks(self, n_step: int, length: int, burn_in: int) -> tuple[Transitions, History]:
        """Draw a batch in chunks of successive decisions, with the steps that came before each."""
        storage, count = self.storage, math.ceil(self.settings.batch_size / length)
        firsts = self.replay_buffer.sampler.sample(storage, count)[0].numpy()
        before = storage.history(firsts, max(burn_in, length - 1))
        after, valid = storage.follow(firsts, length + n_step - 1)
        valid = valid[:, :length]
        # A decision near its episode's start lies in fewer chunks, and a weight makes up for that.
        age = (before[:, 1:] != before[:, :-1]).sum(1, keepdims=True) + np.arange(length)
        weights = (valid * length / np.minimum(age + 1, length)).astype(np.float32)
        columns = np.arange(length) * valid
        index = storage.index_of(np.take_along_axis(after, columns, 1))
        sample = self._transitions(
            torch.from_numpy(index.ravel()), torch.from_numpy(weights.ravel()), n_step
        )

        rows = np.concatenate([before[:, -burn_in - 1 : -1], after], 1).T
        steps = storage.ring.get(rows.ravel(), (*OBSERVED, "agent", "episode_start")).to_dict()
        # Where a history is short, the memory is cleared at each repeat of its first step.
        starts = np.zeros(rows.shape, bool)
        starts[1 : burn_in + 1] = rows[1 : burn_in + 1] == rows[:burn_in]
        episode_start = steps.pop("episode_start").view(rows.shape) | torch.from_numpy(starts)
        ahead = np.minimum(np.arange(n_step + 1), sample.valid.numpy().sum(1, keepdims=True))
        places = (columns.reshape(-1, 1) + ahead) * count + np.arange(count).repeat(length)[:, None]
        return sample, History(steps, episode_start, torch.from_numpy(places))

    def as_decisions(self, index: Tensor) -> Trajectories:
        """These transitions as a batch would have them, each a trajectory of one decision."""
        sample = self._transitions(index, torch.ones(len(index)), 1)
        steps = take_rows(sample.steps, torch.arange(len(index)))
        steps.update({"reward": sample.reward[:, 0], "terminated": sample.terminated})
        steps.update({"truncated": sample.truncated, "valid": sample.valid[:, 0]})
        return Trajectories(steps.set("filled", steps["valid"]).unsqueeze(1))

    def _with_hindsight(
        self, hindsight: Hindsight, index: Tensor, weights: Tensor, n_step: int, count: int
    ) -> Transitions:
        if len(self.replay_buffer.transform):
            raise SetupError("A buffer's transforms cannot join hindsight. Set replay.hindsight=0.")
        items, storage, buffer = index.numpy(), self.storage, self.replay_buffer
        if not self._takes_priorities:
            items = hindsight.with_progress(
                storage, items, lambda size: buffer.sampler.sample(storage, size)[0].numpy()
            )
        windows, path = hindsight.windows(storage, items, n_step, buffer.generator)
        indices = torch.from_numpy(self.storage.index_of(path))
        sample = Transitions.of_windows(windows, indices, weights)
        by_batch = torch.arange(2 * len(index)).view(2, count, -1).transpose(0, 1).flatten()
        return sample._replace(steps=take_rows(sample.steps, by_batch))

    def _transitions(
        self, index: Tensor, weights: Tensor, n_step: int, count: int = 1
    ) -> Transitions:
        if self.hindsight:
            return self._with_hindsight(self.hindsight, index, weights, n_step, count)
        path, valid = self.storage.follow(index.numpy(), n_step)
        indices = torch.from_numpy(self.storage.index_of(path))
        if len(transform := self.replay_buffer.transform):
            # Transforms get the windows end to end, as they do from TorchRL's slice samplers.
            data = self.format.to_torchrl(self.storage.windows(index.numpy(), n_step))
            data = transform(data.set("index", indices[:, :-1]).reshape(-1)).reshape(data.shape)
            return Transitions.of_windows(self.format.from_torchrl(data), indices, weights)
        ring, decisions = self.storage.ring, path[:, :-1]
        ends = path[:, [0, -1]].reshape(count, -1, 2).swapaxes(1, 2)
        steps = ring.get(ends.ravel(), DECISION)
        reward = np.where(valid, ring.columns["reward",].take(decisions), np.float32(0))
        terminated, truncated = (
            torch.from_numpy((ring.columns[key,].take(decisions) & valid).any(1))
            for key in ("terminated", "truncated")
        )
        outcome = (torch.from_numpy(reward), torch.from_numpy(valid), terminated)
        return Transitions(steps, *outcome, indices, weights, truncated)

    def steps_between(self, sample: Transitions) -> TensorDict:
        """[batch * (n - 1)]: the steps after each decision and before its bootstrap, in order.

        One that is not `valid` is some other stored step.
        """
        if sample.between is not None:
            return sample.between
        index = sample.indices.numpy()[:, 1:-1].ravel().clip(min=0)
        return self.storage.ring.get(self.storage.rows_of(index), DECISION)

    def update_priority(self, indices: Tensor, errors: Tensor) -> None:
        """Called after learning from a sample, with its decisions' absolute TD errors."""
        if self._takes_priorities:
            self.replay_buffer.update_priority(indices, errors)

    def parts(self) -> dict[str, Part]:
        """All the rows, in pieces that never change and so need to be written only once."""
        ring = self.storage.ring
        if self.storage.times_emptied != self._parts_since:
            self._parts, self._parts_since = {}, self.storage.times_emptied
        self._parts = {name: part for name, part in self._parts.items() if part.stop > ring.oldest}
        first = max([ring.oldest, *(part.stop for part in self._parts.values())])
        if new := range(first, ring.added):
            count = max(1, _BYTES_PER_PART // ring.get(np.array([first % ring.capacity])).bytes())
            # A name that no other file has, not even that of a run which died while it saved.
            self._parts |= {uuid.uuid4().hex: new[n : n + count] for n in range(0, len(new), count)}
        return {
            name: partial(self.storage.pack, range(max(part.start, ring.oldest), part.stop))
            for name, part in self._parts.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data. It has the names of the `parts`, and not their content."""
        random = self.replay_buffer.generator.get_state()
        state = {"parts": [*self.parts()], "open": self._open, "random": random}
        state |= {"hindsight": self.hindsight.state_dict()} if self.hindsight else {}
        return state | self._sampler.state_dict()

    def load_state_dict(
        self, state: dict[str, Any], parts: dict[str, Part], share: slice | None = None
    ) -> None:
        """Restore the buffer; or, on another number of ranks, add a `share` of its slots."""
        if share is None:
            self.replay_buffer.empty()
            self._parts, self._parts_since = {}, self.storage.times_emptied
        self.storage.end_trajectories()
        if self.hindsight:
            self.hindsight.load_state_dict(state.get("hindsight", {}))
        self._sampler.highest = max(self._sampler.highest, state["highest"])
        for name in state["parts"]:
            self.storage.load_packed(packed := parts[name](), share)
            if share is None:
                self._parts[name] = range(packed["first"], packed["first"] + packed["count"])
        if share is None:
            self._open = state["open"]
            self.replay_buffer.generator.set_state(state["random"])
            self._sampler.load_state_dict(state)

    @property
    def _takes_priorities(self) -> bool:
        return bool(self.settings.alpha) or self.replay_buffer.sampler is not self._sampler

    def _transformed_rows(self, trajectories: Trajectories) -> Trajectories:
        """The rollout's rows, after the transforms that act on what is written to the buffer."""
        data = as_transitions(SequenceSlicer(1)(trajectories), self.format)
        ends = data["next"].select("terminated", "truncated").clone()
        data = self.replay_buffer.transform.inv(data)
        same = data is not None and len(data) == len(ends) and "steps_to_next_obs" not in data
        if not (same and (data["next"].select("terminated", "truncated") == ends).all()):
            raise SetupError(
                "A transform changes which transitions are stored, or where they lead. Remove it "
                "from the replay buffer. For targets of several steps, set algo.n_step."
            )
        pairs = self.format.from_torchrl(data.unsqueeze(1))
        return as_rows(pairs, pairs.steps["truncated"][:, 0])


def as_transitions(pairs: Trajectories, format: TorchRLFormat) -> TensorDict:
    """Windows of one decision as TorchRL's transitions."""
    steps = pairs.steps.select(*DECISION, *OUTCOME, strict=False)
    return format.to_torchrl(Trajectories(steps, None, pairs.terminal_obs)).exclude(MASK[0])[:, 0]
