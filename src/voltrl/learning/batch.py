"""A group's trajectories, made ready for a network to go over many times."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from voltrl._compat import KeepsReleasedNames
from voltrl.collectors.trajectories import Trajectories
from voltrl.objectives.advantages import successor
from voltrl.policies.network import Network


class PolicyOutput(NamedTuple):
    """What a network makes of some steps. Without a critic or features, those are zeros."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    """In the units that the critic predicts."""
    features: Tensor
    """What the action head was given. It has one more dimension."""
    out_of_bounds: Tensor
    """The squared excess of a Box action's mean over its bounds, and the squared shortfall of the
    options that are all but ruled out. It is 0 unless the batch `measures_bounds`.
    """

    def select(self, mask: Tensor) -> "PolicyOutput":
        return PolicyOutput(*(part[mask] for part in self))


class TrainBatch(KeepsReleasedNames):
    """Tensors are [agents, steps]. An index counts through them flat, as `Tensor.take` does.

    Args:
        group: the name of a group of agents.
        trajectories, network: that group's.
        chunk_length: with memory, how many steps in a row a minibatch trains on together.
    """

    def __init__(
        self, group: str, trajectories: Trajectories, network: Network, chunk_length: int = 1
    ) -> None:
        self.group, self.network = group, network
        self.steps = trajectories.steps.copy()
        self.valid: Tensor = self.steps["valid"]
        """Which steps are decisions. The others are padding, or a last observation."""
        self.decisions = self.valid.flatten().nonzero()[:, 0]
        """The indices of those."""
        self.measures_bounds = False
        """Whether outputs have `out_of_bounds`, which takes time."""
        self._chunk_length = min(chunk_length, self.valid.shape[1])
        self._grid = torch.arange(self.valid.numel(), device=self.valid.device).view_as(self.valid)
        self._flat = {
            key: self.steps[key].flatten(0, 1).clone()
            for key in ("raw_action", "action_mask", "rnn_state", "episode_start")
            if key in self.steps
        }
        self.observations = trajectories.observations()
        # Normalising once serves every epoch, since the statistics move only between updates.
        self._inputs = network.prepare(self.observations)

    def inputs(self, indices: Tensor | None = None) -> list[Any]:
        """The normalised observations of these steps, or of all, as a trunk takes them."""
        return [x if indices is None else x.index_select(0, indices) for x in self._inputs]

    def successor(self, values: Tensor) -> Tensor:
        """For each decision, the value at the step that it led to; or 0 if it was terminated."""
        return successor(values).where(self.valid & ~self.steps["terminated"], 0)

    def evaluate_with_grad(self) -> PolicyOutput:
        """The network's output for all steps, in one pass. That of padding is 0."""
        indices, output, _ = self._evaluate(self._grid, self.steps["filled"])
        size, shape = self.valid.numel(), self.valid.shape
        whole = (x.new_zeros(size, *x.shape[1:]).index_copy(0, indices, x) for x in output)
        return PolicyOutput(*(part.unflatten(0, shape) for part in whole))

    def evaluate_at(self, indices: Tensor) -> PolicyOutput:
        """The output of a network without memory, for these steps alone."""
        return self._evaluate(indices[:, None])[1]

    @torch.no_grad()
    def evaluate_actions(self, batch_size: int) -> PolicyOutput:
        """The same in batches, without gradients, up to `value`. Padding's output means nothing.

        The memory runs unbroken through each trajectory, and replaces the recorded one at the start
        of each later chunk, so that minibatches begin from this very output.
        """
        whole = torch.zeros(3, self.valid.numel(), device=self.valid.device)
        recurrent = bool(self.network.memory_size)
        blocks = self._grid.split(self._chunk_length, 1) if recurrent else [self._grid.view(-1, 1)]
        filled = self.steps["filled"].flatten()
        for block in blocks:
            for chunks in block[filled[block[:, 0]]].split(max(1, batch_size // block.shape[1])):
                indices, output, rnn_state = self._evaluate(chunks)
                whole[:, indices] = torch.stack(output[:3])
                if rnn_state is not None and block is not blocks[-1]:
                    self._flat["rnn_state"][chunks[:, -1] + 1] = rnn_state
        log_prob, entropy, value = whole.unflatten(1, self.valid.shape)
        features = value.new_zeros(*value.shape, 0)
        return PolicyOutput(log_prob, entropy, value, features, torch.zeros_like(value))

    def minibatches(
        self, count: int, generator: Generator
    ) -> Iterator[tuple["TrainBatch", Tensor, PolicyOutput]]:
        """Go once through the decisions in `count` random shares, any of which may be empty.

        Each is as in `Minibatch.groups`. With memory, a share is made of whole chunks.
        """
        if not self.network.memory_size:
            for indices in _shares(self.decisions, count, generator):
                yield self, *self._evaluate(indices[:, None])[:2]
            return
        spare = -self.valid.shape[1] % self._chunk_length
        chunks, filled, valid = (
            torch.nn.functional.pad(steps, (0, spare)).view(-1, self._chunk_length)
            for steps in (self._grid, self.steps["filled"], self.valid)
        )
        for picked in _shares(valid.any(1).nonzero()[:, 0], count, generator):
            indices, output, _ = self._evaluate(chunks[picked], filled[picked])
            keep = self.valid.take(indices)
            yield self, indices[keep], output.select(keep)

    def _evaluate(
        self, chunks: Tensor, filled: Tensor | None = None
    ) -> tuple[Tensor, PolicyOutput, Tensor | None]:
        """Run the steps indexed in [sequences, steps], but for the padding at their ends.

        Returns:
            The indices that were run, their output, and the `rnn_state` after the last of them.
        """
        if filled is None:
            indices, counts = chunks.T.flatten(), [len(chunks)] * chunks.shape[1]
        else:
            longest_first = filled.sum(1).argsort(descending=True, stable=True)
            chunks, filled = chunks[longest_first], filled[longest_first]
            indices, counts = chunks.T[filled.T], [n for n in filled.sum(0).tolist() if n] or [0]
        flat, memory = self._flat, []
        mask = flat["action_mask"][indices] if "action_mask" in flat else None
        if self.network.memory_size:
            memory = [flat["rnn_state"][chunks[:, 0]], flat["episode_start"][indices].split(counts)]
        distribution, rnn_state, value, features = self.network(self.inputs(indices), mask, *memory)
        log_prob = distribution.log_prob(flat["raw_action"].index_select(0, indices))
        value = torch.zeros_like(log_prob) if value is None else value
        features = log_prob.new_zeros(len(indices), 0) if features is None else features
        bounded = self.measures_bounds and hasattr(distribution, "out_of_bounds")
        beyond = distribution.out_of_bounds() if bounded else torch.zeros_like(log_prob)
        output = PolicyOutput(log_prob, distribution.entropy(), value, features, beyond)
        return indices, output, rnn_state


class Minibatch(NamedTuple):
    """The decisions of one gradient step."""

    groups: list[tuple[TrainBatch, Tensor, PolicyOutput]]
    """Each group's batch, the indices of some of its decisions, and the output for those."""
    weight: float
    """Of each decision. It is the same on all ranks, however the decisions fall among them."""


def _shares(items: Tensor, count: int, generator: Generator) -> tuple[Tensor, ...]:
    order = torch.randperm(len(items), generator=generator).to(items.device)
    return items[order].tensor_split(count)
