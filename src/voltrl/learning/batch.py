"""A group's trajectories, made ready for a network to go over many times."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from voltrl.collectors.trajectories import Trajectories
from voltrl.objectives.advantages import successor
from voltrl.objectives.moments import Moments
from voltrl.objectives.ranks import count_over_ranks
from voltrl.policies.encoders import Repeated
from voltrl.policies.network import Network
from voltrl.utils.devices import device_of, map_tensors, to_device

_FEWEST_ROWS = 8
Groups = list[tuple["TrainBatch", Tensor, "PolicyOutput"]]


class PolicyOutput(NamedTuple):
    """A network's output for some steps. A missing critic or missing features give zeros."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    """The critic's output, in the units that it predicts."""
    features: Tensor
    """The input of the action head. It has one dimension more than the other fields."""
    out_of_bounds: Tensor
    """The squared excess of a Box action's mean over its bounds, and the squared shortfall of the
    options that are all but ruled out. It is 0 unless the batch `measures_bounds`.
    """

    def select(self, mask: Tensor) -> "PolicyOutput":
        return PolicyOutput(*(part[mask] for part in self))


class Rows(NamedTuple):
    """Some steps of a batch, as a network takes them."""

    inputs: list[Any]
    raw_action: Tensor
    mask: Tensor | None
    memory: list[Any]

    def through(self, network: Network, bounds: bool) -> tuple[PolicyOutput, Tensor | None]:
        """The network's output for these steps, and the `rnn_state` after them."""
        distribution, rnn_state, value, features = network(self.inputs, self.mask, *self.memory)
        log_prob = distribution.log_prob(self.raw_action)
        value = torch.zeros_like(log_prob) if value is None else value
        features = log_prob.new_zeros(len(log_prob), 0) if features is None else features
        bounded = bounds and hasattr(distribution, "out_of_bounds")
        beyond = distribution.out_of_bounds() if bounded else torch.zeros_like(log_prob)
        return PolicyOutput(log_prob, distribution.entropy(), value, features, beyond), rnn_state


class Share(NamedTuple):
    """One group's part of a minibatch, before its network has run."""

    batch: "TrainBatch"
    indices: Tensor
    """The decisions that it trains on."""
    rows: Rows
    keep: Tensor | None = None
    """With memory, the rows that are those decisions."""
    real: Tensor | None = None
    """In a fused step, false for each index that only repeats another to fill a fixed shape."""

    targets: Any = None
    """Those decisions' entries of the tensors that `minibatches` was given."""

    def evaluate(self) -> tuple["TrainBatch", Tensor, PolicyOutput]:
        output, _ = self.rows.through(self.batch.network, self.batch.measures_bounds)
        return self.batch, self.indices, output if self.keep is None else output.select(self.keep)


class Pick(NamedTuple):
    """One group's part of a minibatch, before its rows are gathered."""

    batch: "TrainBatch"
    picked: Tensor
    """Its decisions; or with memory, the numbers of its chunks."""
    fixed_size: int
    """The decisions to which a fused step pads it."""
    targets: Any
    """Tensors [agents, steps], alone or in a list, a tuple or a dict."""

    def gather(self, fixed: bool) -> Share:
        share = self.batch.share(self.picked, self.fixed_size if fixed else None)
        return Share(*share[:-1], map_tensors(lambda x: x.take(share.indices), self.targets))


class TrainBatch:
    """Tensors are [agents, steps]. An index counts through them flat, as `Tensor.take` does.

    Args:
        group: the name of a group of agents.
        trajectories, network: the group's experience and its network.
        chunk_length: with memory, how many steps in a row a minibatch trains on together.
        device: the network's device. By default, where the observations are.
    """

    def __init__(
        self,
        group: str,
        trajectories: Trajectories,
        network: Network,
        chunk_length: int = 1,
        device: torch.device | None = None,
    ) -> None:
        self.group, self.network = group, network
        self._device = device or device_of(trajectories.steps)
        # Indices come from these host copies, so that the host never waits for a GPU's shapes.
        self._host = {
            key: trajectories.steps[key].cpu()
            for key in ("valid", "filled", "state_index")
            if key in trajectories.steps
        }
        trajectories = trajectories.to(self._device)
        self.steps = trajectories.steps.copy()
        """Has `observation`, `raw_action`, the actor's `log_prob`, `reward` and `terminated`."""
        self.valid: Tensor = self.steps["valid"]
        """Which steps are decisions. The others are padding, or a last observation."""
        self._decisions = self._host["valid"].flatten().nonzero()[:, 0]
        self.decisions = self._indices_of("valid", len(self._decisions))
        """The flat indices of the valid steps."""
        self.measures_bounds = False
        """Whether outputs have `out_of_bounds`, which takes time."""
        self.is_sample = False
        """Whether it was drawn only for the normalisers, and is no new experience."""
        self._chunk_length = min(chunk_length, self.valid.shape[1])
        self._grid = torch.arange(self.valid.numel()).view(self.valid.shape)
        self._flat = {
            key: self.steps[key].flatten(0, 1).clone()
            for key in ("raw_action", "action_mask", "rnn_state", "episode_start")
            if key in self.steps
        }
        self.observations = trajectories.observations()
        # Normalising once serves every epoch, since the statistics move only between updates.
        self._inputs = network.prepare(self.observations)

    @cached_property
    def decisions_of_all_ranks(self) -> int:
        return count_over_ranks(len(self._decisions), self._device)

    def at_decisions(self, steps: Tensor) -> Tensor:
        """`steps[valid]`, which on a GPU would make the host wait."""
        return steps.flatten(0, 1).index_select(0, self.decisions)

    def observation_moments(self) -> dict[int, Moments]:
        """The moments of all ranks' observations, as `Network.add_moments` takes them."""
        given, rows = dict(self.observations), self.decisions
        if "state_index" in given:
            given["state_index"], rows = self._host["state_index"].flatten(), self._decisions
        return self.network.observation_moments(given, rows, pooled=True)

    def inputs(self, indices: Tensor | None = None) -> list[Any]:
        """The normalised observations of these steps, or of all, as a trunk takes them."""
        return [x if indices is None else x.index_select(0, indices) for x in self._inputs]

    def successor(self, values: Tensor) -> Tensor:
        """For each decision, the value at the step that it led to; or 0 if it was terminated."""
        return successor(values).where(self.valid & ~self.steps["terminated"], 0)

    def evaluate_with_grad(self) -> PolicyOutput:
        """The network's output for all steps, in one pass. It is 0 for padding."""
        indices, rows = self._sequences(self._grid, self._host["filled"])
        output, _ = rows.through(self.network, self.measures_bounds)
        size, shape = self.valid.numel(), self.valid.shape
        whole = (x.new_zeros(size, *x.shape[1:]).index_copy(0, indices, x) for x in output)
        return PolicyOutput(*(part.unflatten(0, shape) for part in whole))

    @torch.no_grad()
    def evaluate_actions(self, batch_size: int) -> PolicyOutput:
        """The log-probabilities, entropies and values of all steps, without gradients.

        The memory runs unbroken through each trajectory, and replaces the recorded one at the start
        of each later chunk, so that minibatches begin from this very output.
        """
        whole = torch.zeros(3, self.valid.numel(), device=self.valid.device)
        filled = self._host["filled"].flatten()
        if not self.network.memory_size:
            for indices in self._indices_of("filled", int(filled.sum())).split(batch_size):
                output, _ = self._rows(indices).through(self.network, bounds=False)
                whole[:, indices] = torch.stack(output[:3])
        blocks = self._grid.split(self._chunk_length, 1) if self.network.memory_size else []
        for block in blocks:
            for chunks in block[filled[block[:, 0]]].split(max(1, batch_size // block.shape[1])):
                indices, rows = self._sequences(chunks)
                output, rnn_state = rows.through(self.network, bounds=False)
                whole[:, indices] = torch.stack(output[:3])
                if rnn_state is not None and block is not blocks[-1]:
                    self._flat["rnn_state"][self._upload(chunks[:, -1] + 1)] = rnn_state
        log_prob, entropy, value = whole.unflatten(1, self.valid.shape)
        features = value.new_zeros(*value.shape, 0)
        return PolicyOutput(log_prob, entropy, value, features, torch.zeros_like(value))

    def shuffled(self, count: int, generator: Generator) -> Sequence[Tensor]:
        """The decisions in `count` random parts, any of which may be empty.

        With memory, a part has the numbers of whole chunks, and the generator is the host's.
        """
        if self.network.memory_size:
            return torch.randperm(len(self._chunks[0]), generator=generator).tensor_split(count)
        order = torch.randperm(len(self.decisions), generator=generator, device=self._device)
        return self.decisions[order].tensor_split(count)

    def share(self, picked: Tensor, size: int | None = None) -> Share:
        """The rows of one of those parts, padded to `size` decisions if that is given."""
        if self.network.memory_size:
            return self._share_of_chunks(picked, size)
        if size is None:
            return Share(self, picked, self._rows(picked))
        indices, real = _padded(picked, size)
        return Share(self, indices, _without_tables(self._rows(indices)), None, real)

    def longest_share(self, count: int) -> int:
        """The most decisions that one of so many shares can have."""
        if not self.network.memory_size:
            return math.ceil(len(self._decisions) / count)
        return math.ceil(len(self._chunks[0]) / count) * self._chunk_length

    @cached_property
    def _chunks(self) -> tuple[Tensor, Tensor]:
        """For the chunks that hold a decision: their steps' indices, and which are filled."""
        spare = -self.valid.shape[1] % self._chunk_length
        chunks, filled, valid = (
            torch.nn.functional.pad(steps, (0, spare)).view(-1, self._chunk_length)
            for steps in (self._grid, self._host["filled"], self._host["valid"])
        )
        return chunks[valid.any(1)], filled[valid.any(1)]

    def _share_of_chunks(self, picked: Tensor, size: int | None) -> Share:
        (chunks, filled), valid = self._chunks, self._host["valid"]
        if size is None:
            order, counts, firsts = _packed(chunks[picked], filled[picked])
            keep, real = valid.take(order).nonzero()[:, 0], None
        else:
            # Whole chunks are run, and the output for their padding is dropped.
            shape = (size // self._chunk_length, self._chunk_length)
            whole, counted = chunks.new_zeros(shape), filled.new_zeros(shape)
            whole[: len(picked)], counted[: len(picked)] = chunks[picked], filled[picked]
            order, counts, firsts = _packed(whole)
            keep, real = _padded((valid.take(order) & counted.T.flatten()).nonzero()[:, 0], size)
        rows = self._rows(self._upload(order), firsts, counts)
        indices, keep = self._upload(order[keep]), self._upload(keep)
        if real is None:
            return Share(self, indices, rows, keep)
        return Share(self, indices, _without_tables(rows), keep, self._upload(real))

    def _upload(self, indices: Tensor) -> Tensor:
        return to_device(indices, self._device)

    def _indices_of(self, flag: str, count: int) -> Tensor:
        """The flagged steps, found on the device. Knowing their count spares a blocking read."""
        return self.steps[flag].flatten().nonzero_static(size=count)[:, 0]

    def _sequences(self, chunks: Tensor, filled: Tensor | None = None) -> tuple[Tensor, Rows]:
        """The indices and rows of the steps in [sequences, steps], without the padding."""
        order, counts, firsts = _packed(chunks, filled)
        indices = self._upload(order)
        return indices, self._rows(indices, firsts, counts)

    def _rows(
        self, indices: Tensor, firsts: Tensor | None = None, counts: Sequence[int] = ()
    ) -> Rows:
        flat, memory = self._flat, []
        mask = flat["action_mask"][indices] if "action_mask" in flat else None
        if self.network.memory_size and firsts is not None:
            starts = flat["episode_start"][indices].split(counts)
            memory = [flat["rnn_state"][self._upload(firsts)], starts]
        return Rows(self.inputs(indices), flat["raw_action"].index_select(0, indices), mask, memory)


class Minibatch:
    """The decisions of one gradient step.

    Args:
        parts: each group's decisions.
        weight: the weight of each decision. It is equal on all ranks, however many each has.
        groups: in place of the parts, if the networks have run already.
    """

    def __init__(
        self, parts: Sequence[Pick | Share], weight: float | Tensor, groups: Groups | None = None
    ) -> None:
        self.parts, self.weight, self._groups = parts, weight, groups

    @property
    def groups(self) -> Groups:
        """Each group's batch, the indices of some of its decisions, and the output for those.

        The networks run when this is first read.
        """
        if self._groups is None:
            self._groups = [share.evaluate() for share in self._shares()]
        return self._groups

    @property
    def targets(self) -> list[Any]:
        """For each group, those decisions' entries of the targets that `minibatches` was given."""
        return [share.targets for share in self._shares()]

    @property
    def real(self) -> dict[int, Tensor]:
        """For each padded group, by its number of rows, which of those are no padding."""
        flags = (part.real for part in self.parts if isinstance(part, Share))
        return {len(own): own for own in flags if own is not None}

    @property
    def needs_padding(self) -> bool:
        picks = (part for part in self.parts if isinstance(part, Pick))
        return any(x.batch.network.memory_size or len(x.picked) != x.fixed_size for x in picks)

    def with_fixed_shapes(self, device: torch.device) -> "Minibatch":
        parts = [x.gather(fixed=True) if isinstance(x, Pick) else x for x in self.parts]
        return Minibatch(parts, torch.full((), float(self.weight), device=device))

    def _shares(self) -> list[Share]:
        shares = [x.gather(fixed=False) if isinstance(x, Pick) else x for x in self.parts]
        self.parts = shares
        return shares


def padded_size(rows: int) -> int:
    """The next power of two, or three quarters of that, so that batches come in few sizes."""
    power = 1 << (max(rows, _FEWEST_ROWS) - 1).bit_length()
    return power * 3 // 4 if _FEWEST_ROWS < rows <= power * 3 // 4 else power


def without_padding(values: Tensor, real: Mapping[int, Tensor]) -> Tensor:
    """The values with 0 in each row that is padding. `real` is as `Minibatch.real` gives it."""
    if values.ndim and len(values) in real:
        return values.where(real[len(values)].view(-1, *[1] * (values.ndim - 1)), 0)
    return values


def _padded(items: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The items, repeated until they have that size, and flags for the first of each."""
    places = torch.arange(size, device=items.device)
    if len(items) == size:
        return items, places < size
    return items[places % len(items)] if len(items) else places * 0, places < len(items)


def _without_tables(rows: Rows) -> Rows:
    """Rows with fixed shapes. A table's length changes from one rollout to the next."""
    return Rows([x.whole() if isinstance(x, Repeated) else x for x in rows.inputs], *rows[1:])


def _packed(chunks: Tensor, filled: Tensor | None = None) -> tuple[Tensor, list[int], Tensor]:
    """The indices in [sequences, steps], laid out as `RecurrentCore` takes them.

    Returns:
        The indices, how many sequences reach each step, and each sequence's first index.
    """
    if filled is None:
        return chunks.T.flatten(), [len(chunks)] * chunks.shape[1], chunks[:, 0]
    longest_first = filled.sum(1).argsort(descending=True, stable=True)
    chunks, filled = chunks[longest_first], filled[longest_first]
    return chunks.T[filled.T], [n for n in filled.sum(0).tolist() if n] or [0], chunks[:, 0]
