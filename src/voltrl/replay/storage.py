"""voltrl's TorchRL replay buffer, with a storage of linked steps or one of whole sequences.

The buffer can be sampled, iterated, indexed and extended, and its priorities updated. An index
cannot be assigned to, since transitions share their observations. A row has:

- `observation` and `("next", "observation")`. A Dict's entries lie at the root instead, unless one
  has the name of another key.
- `action`, as the environment takes it. `extend` also takes a discrete one as one-hot.
- `reward`, `terminated`, `truncated` and `done` under "next", each [batch, 1].
- `action_mask`, `shared` and `state`, at the root and under "next", if the environment has them.
- `agent`, its number in its group; `version`, the updates that the acting policy had had; and
  `raw_action`, the network's form of the action.
- `("collector", "traj_ids")`, which is equal in neighbouring rows that are consecutive steps.

Transforms get the `algo.n_step` steps of each target end to end in one flat batch, and must keep
the observations' shapes. `extend` links each row to the next if that begins where it led, and a row
that is not linked and did not terminate takes the room of two. A `SliceSampler` is refused; for
slices, extend another buffer with `replay_buffer[:]`.

Samples of sequences are [batch, replay.sequence_length], with each step's `log_prob`, and with
`("collector", "mask")` false on the padding.
"""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data.replay_buffers import (
    RoundRobinWriter,
    Sampler,
    SliceSampler,
    Storage,
    TensorDictReplayBuffer,
)

from voltrl.collectors.direct import TRAJECTORY_IDS
from voltrl.collectors.trajectories import Trajectories, take_rows
from voltrl.replay.flattening import groups_in
from voltrl.replay.ring import Ring, unpack
from voltrl.replay.windows import (
    MASK,
    OBSERVED,
    TorchRLFormat,
    overwrite,
    require_keys,
    take_windows,
    terminates,
)
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, map_tensors, move, on_host, tensors_in

DECISION = (*OBSERVED, "agent", "action_mask", "raw_action", "version", "episode_start")
"""The entries of a transition's step that a network or a loss reads."""
OUTCOME = ("reward", "terminated", "truncated", "valid")

_ROWS_PER_LOAD = 512
# The slot of the transitions that come through TorchRL's `extend`, and not from an environment.
_NO_SLOT = -1


class SavedAsState:
    """TorchRL's `dumps` and `loads`, for a class whose state is tensors and plain data."""

    def dumps(self: Any, path: Path) -> None:
        torch.save(self.state_dict(), path)

    def loads(self: Any, path: Path) -> None:
        self.load_state_dict(torch.load(path, weights_only=True))


class WindowStorage(SavedAsState, Storage):
    """Holds voltrl's steps, and shows TorchRL its items 0 to `len - 1` in TorchRL's format."""

    def __init__(self, ring: Ring, format: TorchRLFormat) -> None:
        super().__init__(ring.capacity)
        self.ring, self.format, self.times_emptied = ring, format, 0
        self._empty()

    @abstractmethod
    def windows(self, index: np.ndarray) -> Trajectories:
        """These items, with their terminal observations."""

    @abstractmethod
    def write(self, data: TensorDictBase) -> Tensor:
        """Store items that are in TorchRL's format, and return their indices."""

    @abstractmethod
    def _register(self, rows: np.ndarray, steps: TensorDict) -> np.ndarray:
        """Note the steps that were just written to these rows. Returns the new items' indices."""

    def append(self, new: Trajectories) -> np.ndarray:
        """Store each row of `new.steps` as a row of the ring, and return where they are."""
        if len(new.steps) > self.max_size:
            pieces = torch.arange(len(new.steps)).split(self.max_size)
            return np.concatenate([self.append(take_windows(new, piece)) for piece in pieces])
        if not len(new.steps):
            return np.zeros(0, np.int64)
        rows = self.ring.extend(new.steps)
        for row in self._terminal_obs.keys() & rows.tolist():
            del self._terminal_obs[row]
        if new.terminal_obs is not None:
            table = move(new.terminal_obs.to_dict(), self.ring.device)
            ended = rows[terminates(new.steps).numpy()].tolist()
            self._terminal_obs |= {row: (table, place) for place, row in enumerate(ended)}
        if len(index := self._register(rows, new.steps)):
            for buffer in self._attached_entities:
                buffer.mark_update(torch.from_numpy(index))
        return rows

    def terminal_obs(self, rows: np.ndarray) -> TensorDict:
        """What these rows' terminations led to; or their own first step, if that is unknown."""
        found = self.ring.get(rows, OBSERVED)
        found = (found[:, 0] if found.ndim > 1 else found).clone()
        kept = {n: self._terminal_obs.get(row) for n, row in enumerate(rows.tolist())}
        if kept := {n: entry for n, entry in kept.items() if entry}:
            tables, places = zip(*kept.values(), strict=True)

            def stacked(*columns: Tensor) -> Tensor:
                return torch.stack([x[place] for x, place in zip(columns, places, strict=True)])

            overwrite(found, torch.tensor(list(kept)), map_tensors(stacked, *tables))
        return found

    def pack(self, numbers: range) -> dict[str, Any]:
        """The ring's rows with these numbers, as data for a file."""
        packed, rows = self.ring.pack(numbers), np.array(numbers, np.int64) % self.max_size
        if numbers:
            ended = rows[terminates(self.ring.get(rows, OUTCOME)).numpy()]
            packed["terminal_obs"] = on_host(self.terminal_obs(ended).to_dict())
        return packed

    def load_packed(self, packed: Mapping[str, Any], share: slice | None = None) -> None:
        """Append what `pack` gave: all of it in its old place, or only a `share` of its slots."""
        if share is None:
            self.ring.added = packed["first"]
        terminal_obs = packed.get("terminal_obs")
        table = None if terminal_obs is None else TensorDict(terminal_obs).auto_batch_size_(1)
        for first in range(0, packed["count"], _ROWS_PER_LOAD):
            steps = unpack(packed, slice(first, first + _ROWS_PER_LOAD))
            steps.batch_size = steps["valid"].shape
            new = Trajectories(steps)
            if table is not None:
                count = int(terminates(steps).sum())
                new.terminal_obs, table = table[:count], table[count:]
            if share:
                new = take_windows(new, (steps["slot"] % share.step == share.start).nonzero()[:, 0])
            self.append(new)

    # TorchRL's interface

    def get(self, index: Any) -> TensorDictBase:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = index.cpu().numpy() if isinstance(index, Tensor) else np.asarray(index)
        index = np.flatnonzero(index) if index.dtype == bool else index
        if not index.size:
            return TensorDict(batch_size=[0])
        if not -len(self) <= index.min() <= index.max() < len(self):
            raise IndexError(f"The replay buffer has only {len(self)} items.")
        flat = index.ravel() % len(self)
        items = self._as_items(self.format.to_torchrl(self.windows(flat)), flat)
        return items.reshape(*index.shape, *items.shape[1:]) if index.ndim else items[0]

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise NotImplementedError(
            "This buffer's items share their observations, so none can be replaced. "
            "Use append_transform to change what is sampled, or extend to add items."
        )

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def state_dict(self) -> dict[str, Any]:
        return self.pack(range(self.ring.oldest, self.ring.added))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._empty()
        self.load_packed(state)

    def _as_items(self, steps: TensorDict, index: np.ndarray) -> TensorDict:
        return steps

    def _empty(self) -> None:
        self.ring.clear()
        self.times_emptied += 1
        self._terminal_obs: dict[int, tuple[dict[str, Any], int]] = {}
        """For each row with a termination, a table of observations and its place in that. Few rows
        have one, so they are kept beside the ring and not as a column.
        """


class SequenceStorage(WindowStorage):
    """Each item is one row of the ring: a window of up to `length` decisions."""

    def __init__(self, ring: Ring, format: TorchRLFormat, length: int) -> None:
        super().__init__(ring, format)
        self._length = length

    def __len__(self) -> int:
        return len(self.ring)

    def windows(self, index: np.ndarray) -> Trajectories:
        steps = self.ring.get(index)
        return Trajectories(steps, None, self.terminal_obs(index[terminates(steps).numpy()]))

    def write(self, data: TensorDictBase) -> Tensor:
        if data.ndim != 2 or data.shape[1] > self._length:
            raise SetupError(
                f"This buffer holds sequences, and was given steps of shape {tuple(data.shape)}. "
                f"Give [sequences, steps], of at most replay.sequence_length={self._length} steps."
            )
        require_keys(data, ["log_prob"])
        windows = self.format.from_torchrl(data, self._length)
        if int(windows.steps["valid"].sum()) != int(data.get(MASK, torch.ones(data.shape)).sum()):
            raise SetupError(f"A sequence goes on after its episode. Make {MASK} false from there.")
        return torch.from_numpy(self.append(windows))

    def _register(self, rows: np.ndarray, steps: TensorDict) -> np.ndarray:
        return rows


class TransitionStorage(WindowStorage):
    """Each row of the ring is one step, with a link to its agent's next one.

    So each observation is stored once, and a window of any length is read along the links. An item
    is a decision that has a successor or needs none. The other rows are last observations before
    time limits, and the newest decisions. An item keeps its index until it is overwritten, unless
    the items become fewer, when the last ones move into the gaps.

    Besides `DECISION` and `OUTCOME`, a row has its `slot`, which is one agent of one environment,
    and whether it `follows` on from that slot's row before.
    """

    last_written: np.ndarray
    """The rows of the latest write."""
    _next: np.ndarray
    """Each row's successor, or the row itself if it has none."""
    _previous: np.ndarray
    """The row that each row followed on from when it was written, or else the row itself."""
    _rows: np.ndarray
    """Each item's row."""
    _items: np.ndarray
    """For each row, 1 more than the index of its item; or 0 if it is none."""
    _latest: dict[int, int]
    """The number of each slot's latest row."""
    _length: int

    def __len__(self) -> int:
        return self._length

    def rows_of(self, index: np.ndarray) -> np.ndarray:
        return self._rows.take(index)

    def index_of(self, rows: np.ndarray) -> np.ndarray:
        """The item that each row is, or -1."""
        return self._items.take(rows) - 1

    def follow(self, index: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows [items, length + 1] from these items on, and which [items, length] are valid.

        A path that ends sooner repeats its last row.
        """
        rows = [self.rows_of(index)]
        for _ in range(length):
            rows.append(self._next.take(rows[-1]))
        path = np.stack(rows, 1)
        valid = self._items.take(path[:, :-1]) > 0
        valid[:, 1:] &= path[:, 1:-1] != path[:, :-2]
        return path, valid

    def later_item(self, index: np.ndarray, shares: np.ndarray, most: int) -> np.ndarray:
        """For each item, the one at a share in [0, 1) of its episode's stored items from it on."""
        rows, counts = [self.rows_of(index)], np.ones(len(index), np.int64)
        while len(rows) < most:
            after = self._next.take(rows[-1])
            if not (moves := (after != rows[-1]) & (self._items.take(after) > 0)).any():
                break
            rows.append(np.where(moves, after, rows[-1]))
            counts += moves
        return self.index_of(np.stack(rows)[(shares * counts).astype(int), np.arange(len(index))])

    def history(self, index: np.ndarray, length: int) -> np.ndarray:
        """The rows [items, length + 1] up to these items. A shorter path repeats its first."""
        rows = [self.rows_of(index)]
        for _ in range(length):
            before = self._previous.take(rows[-1])
            # A row that has been overwritten since leads elsewhere.
            rows.append(np.where(self._next.take(before) == rows[-1], before, rows[-1]))
        return np.stack(rows[::-1], 1)

    def windows(self, index: np.ndarray, length: int = 1) -> Trajectories:
        path, valid = self.follow(index, length)
        steps = self.ring.get(path.ravel(), (*DECISION, *OUTCOME)).view(path.shape)
        steps["valid"] = pad(torch.from_numpy(valid), (0, 1))
        return Trajectories(steps, None, self.terminal_obs(path[terminates(steps).numpy(), -1]))

    def write(self, data: TensorDictBase) -> Tensor:
        """A transition is linked to the one before it if it begins where that one went on to."""
        if groups := groups_in(data):
            raise SetupError(
                "This buffer holds each agent's step as a row of its own. Give it "
                f"voltrl.agent_steps(batch, group), where group is its own among {groups}."
            )
        if data.ndim != 1:
            raise SetupError(
                f"This buffer holds transitions, and was given steps of shape {tuple(data.shape)}. "
                "Flatten them with reshape(-1)."
            )
        pairs = self.format.from_torchrl(data.unsqueeze(1))
        now, observed = pairs.steps[:, 0], pairs.steps.select(*OBSERVED, "agent", strict=False)
        linked = ~(now["terminated"] | now["truncated"])
        linked[-1] = False
        for x in tensors_in(observed):
            linked &= move((x[:, 1] == x[:, 0].roll(-1, 0)).reshape(len(x), -1).all(1), CPU)
        new = as_rows(pairs, ~linked & ~now["terminated"])
        valid = new.steps["valid"]
        new.steps["slot"] = torch.full([len(valid)], _NO_SLOT)
        new.steps["follows"] = pad(valid & ~new.steps["terminated"], (1, -1))
        return torch.from_numpy(self.index_of(self.append(new)[valid.numpy()]))

    def end_trajectories(self) -> None:
        """Let no later row follow on from one that is stored now."""
        self._latest.clear()

    def _as_items(self, steps: TensorDict, index: np.ndarray) -> TensorDict:
        """A stretch of linked items gets the number of its first row as its trajectory id."""
        rows, oldest = self.rows_of(index), self.ring.oldest
        # A row that terminates is its own successor.
        starts = np.append(True, (self._next[rows[:-1]] != rows[1:]) | (rows[:-1] == rows[1:]))
        ids = (oldest + (rows[starts] - oldest) % self.max_size)[starts.cumsum() - 1]
        items = steps.exclude(MASK[0])[:, 0]
        return items.set(TRAJECTORY_IDS, torch.from_numpy(ids).to(items["version"].device))

    def _register(self, rows: np.ndarray, steps: TensorDict) -> np.ndarray:
        ring, overwritten = self.ring, self.index_of(rows)
        self.last_written, self._next[rows], self._items[rows] = rows, rows, 0
        before = self._predecessors(steps["slot"].tolist(), ring.added - len(rows))
        linked = steps["follows"].numpy() & (before >= ring.oldest)
        before %= ring.capacity
        self._next[before[linked]] = rows[linked]
        self._previous[rows] = np.where(linked, before, rows)
        # A row completes its predecessor, and itself if it terminates. Each slot's stay in order.
        completes = np.array([linked, terminates(steps).numpy()])
        completed = np.array([before, rows]).T[completes.T]

        # The new items take the indices of the overwritten ones, so that the indices have no gaps.
        gaps = np.sort(overwritten[overwritten >= 0])
        length = self._length - len(gaps) + len(completed)
        free = np.concatenate([gaps[gaps < length], np.arange(self._length, length)])
        if length < self._length:
            moved = self._rows[np.setdiff1d(np.arange(length, self._length), gaps)]
            completed = np.concatenate([completed, moved])
        self._rows[free], self._items[completed] = completed, free + 1
        new = free[: length - self._length + len(gaps)]
        self._length = length
        return new

    def _predecessors(self, slots: list[int], first: int) -> np.ndarray:
        """For each new row from the number `first` on, the number of its slot's last row, or -1."""
        before = []
        for number, slot in enumerate(slots, first):
            before.append(self._latest.get(slot, -1))
            self._latest[slot] = number
        return np.array(before)

    def _empty(self) -> None:
        super()._empty()
        self._length, self._latest, self.last_written = 0, {}, np.zeros(0, np.int64)
        # Arrays of zeros take their memory only as they are written.
        self._next, self._previous, self._rows, self._items = np.zeros((4, self.max_size), np.int64)


def as_rows(pairs: Trajectories, closes: Tensor) -> Trajectories:
    """Transitions [n, 2] as single steps. Those that `closes` flags keep their second step."""
    kept = torch.stack([torch.ones_like(closes), closes], 1).flatten().nonzero()[:, 0]
    flat = pairs.steps.select(*DECISION, *OUTCOME, strict=False).reshape(-1)
    return Trajectories(take_rows(flat, kept), None, pairs.terminal_obs)


class WindowBuffer(TensorDictReplayBuffer):
    """TorchRL's buffer over a `WindowStorage`.

    A learner reads the storage directly while there are no transforms. TorchRL's `sample` gives one
    step where the learner needs n, and with the translation there and back it is several times
    slower.
    """

    def __init__(
        self, storage: WindowStorage, sampler: Sampler, batch_size: int, seed: int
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

    def set_sampler(self, sampler: Sampler) -> Sampler:
        if isinstance(sampler, SliceSampler):
            raise SetupError(
                "voltrl's own buffer cannot be sampled in slices. Give the DataModule a TorchRL "
                "buffer with this sampler as replay_buffer=, or extend one with replay_buffer[:]."
            )
        return super().set_sampler(sampler)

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


class _Writer(RoundRobinWriter):
    """Leaves it to the storage where an item goes, since one may take several rows."""

    def add(self, data: TensorDictBase) -> Tensor:
        return self.extend(data.unsqueeze(0))[0]

    def extend(self, data: TensorDictBase) -> Tensor:
        return self._storage.write(data)


def _as_it_is(batch: Any) -> Any:
    return batch
