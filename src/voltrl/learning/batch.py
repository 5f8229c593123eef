"""A group's trajectories, made ready for a network to go over many times."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from voltrl.collectors.trajectories import Trajectories
from voltrl.objectives.advantages import successor
from voltrl.objectives.moments import Moments
from voltrl.objectives.ranks import count_over_ranks
from voltrl.policies.compiling import pad_rows
from voltrl.policies.encoders import Repeated
from voltrl.policies.network import Network
from voltrl.utils.devices import device_of, to_device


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


def run_network(
    network: Network,
    inputs: list[Any],
    raw: Tensor,
    mask: Tensor | None,
    bounds: bool,
    *memory: Any,
) -> tuple[PolicyOutput, Tensor | None]:
    """The network's output for these decisions, and the `rnn_state` after them."""
    distribution, rnn_state, value, features = network(inputs, mask, *memory)
    log_prob = distribution.log_prob(raw)
    value = torch.zeros_like(log_prob) if value is None else value
    features = log_prob.new_zeros(len(raw), 0) if features is None else features
    bounded = bounds and hasattr(distribution, "out_of_bounds")
    beyond = distribution.out_of_bounds() if bounded else torch.zeros_like(log_prob)
    return PolicyOutput(log_prob, distribution.entropy(), value, features, beyond), rnn_state


class TrainBatch:
    """Tensors are [agents, steps]. An index counts through them flat, as `Tensor.take` does.

    Args:
        group: the name of a group of agents.
        trajectories, network: the group's experience and its network.
        chunk_length: with memory, how many steps in a row a minibatch trains on together.
        device: the network's device. By default, where the observations are.
        compiled: `run_network`, compiled. It is given batches of only a few shapes.
    """

    def __init__(
        self,
        group: str,
        trajectories: Trajectories,
        network: Network,
        chunk_length: int = 1,
        device: torch.device | None = None,
        compiled: Callable[..., Any] | None = None,
    ) -> None:
        self.group, self.network, self._compiled = group, network, compiled
        self._device = device or device_of(trajectories.steps)
        # Indices come from these host copies, so that the host never waits for a GPU's shapes.
        self._host = {
            key: trajectories.steps[key].cpu()
            for key in ("valid", "filled", "state_index")
            if key in trajectories.steps
        }
        trajectories = trajectories.to(self._device)
        self.steps = trajectories.steps.copy()
        self.valid: Tensor = self.steps["valid"]
        """Which steps are decisions. The others are padding, or a last observation."""
        self._decisions = self._host["valid"].flatten().nonzero()[:, 0]
        self.decisions = to_device(self._decisions, self._device)
        """The flat indices of the valid steps."""
        self.measures_bounds = False
        """Whether outputs have `out_of_bounds`, which takes time."""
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
        given = dict(self.observations)
        if "state_index" in given:
            given["state_index"] = self._host["state_index"].flatten()
        return self.network.observation_moments(given, self._decisions, pooled=True)

    def inputs(self, indices: Tensor | None = None) -> list[Any]:
        """The normalised observations of these steps, or of all, as a trunk takes them."""
        return [x if indices is None else x.index_select(0, indices) for x in self._inputs]

    def successor(self, values: Tensor) -> Tensor:
        """For each decision, the value at the step that it led to; or 0 if it was terminated."""
        return successor(values).where(self.valid & ~self.steps["terminated"], 0)

    def evaluate_with_grad(self) -> PolicyOutput:
        """The network's output for all steps, in one pass. It is 0 for padding."""
        indices, output, _ = self._evaluate(self._grid, self._host["filled"])
        size, shape, indices = self.valid.numel(), self.valid.shape, self._upload(indices)
        whole = (x.new_zeros(size, *x.shape[1:]).index_copy(0, indices, x) for x in output)
        return PolicyOutput(*(part.unflatten(0, shape) for part in whole))

    def evaluate_at(self, indices: Tensor) -> PolicyOutput:
        """The output of a network without memory, for these steps alone."""
        return self._evaluate(indices[:, None])[1]

    @torch.no_grad()
    def evaluate_actions(self, batch_size: int) -> PolicyOutput:
        """The log-probabilities, entropies and values of all steps, without gradients.

        The memory runs unbroken through each trajectory, and replaces the recorded one at the start
        of each later chunk, so that minibatches begin from this very output.
        """
        whole = torch.zeros(3, self.valid.numel(), device=self.valid.device)
        recurrent = bool(self.network.memory_size)
        blocks = self._grid.split(self._chunk_length, 1) if recurrent else [self._grid.view(-1, 1)]
        filled = self._host["filled"].flatten()
        for block in blocks:
            for chunks in block[filled[block[:, 0]]].split(max(1, batch_size // block.shape[1])):
                indices, output, rnn_state = self._evaluate(chunks)
                whole[:, self._upload(indices)] = torch.stack(output[:3])
                if rnn_state is not None and block is not blocks[-1]:
                    self._flat["rnn_state"][self._upload(chunks[:, -1] + 1)] = rnn_state
        log_prob, entropy, value = whole.unflatten(1, self.valid.shape)
        features = value.new_zeros(*value.shape, 0)
        return PolicyOutput(log_prob, entropy, value, features, torch.zeros_like(value))

    def minibatches(
        self, count: int, generator: Generator
    ) -> Iterator[tuple["TrainBatch", Tensor, PolicyOutput]]:
        """Go once through the decisions in `count` random shares, any of which may be empty.

        Each share is an item of `Minibatch.groups`. With memory, a share is made of whole chunks.
        """
        if not self.network.memory_size:
            for indices in self._upload(_shuffled(self._decisions, generator)).tensor_split(count):
                yield self, *self._evaluate(indices[:, None])[:2]
            return
        spare = -self.valid.shape[1] % self._chunk_length
        chunks, filled, valid = (
            torch.nn.functional.pad(steps, (0, spare)).view(-1, self._chunk_length)
            for steps in (self._grid, self._host["filled"], self._host["valid"])
        )
        for picked in _shuffled(valid.any(1).nonzero()[:, 0], generator).tensor_split(count):
            indices, output, _ = self._evaluate(chunks[picked], filled[picked])
            keep = self._host["valid"].take(indices).nonzero()[:, 0]
            yield self, self._upload(indices[keep]), output.select(self._upload(keep))

    def _upload(self, indices: Tensor) -> Tensor:
        return to_device(indices, self._device)

    def _evaluate(
        self, chunks: Tensor, filled: Tensor | None = None
    ) -> tuple[Tensor, PolicyOutput, Tensor | None]:
        """Run the steps indexed in [sequences, steps], but for the padding at their ends.

        Returns:
            The indices that were run, their output, and the `rnn_state` after the last of them.
        """
        recurrent = self.network.memory_size
        # Unrolling whole trajectories would take minutes to compile.
        if (
            self._compiled
            and len(chunks)
            and not (recurrent and chunks.shape[1] > self._chunk_length)
        ):
            return self._evaluate_padded(self._compiled, chunks, filled)
        if filled is None:
            indices, counts = chunks.T.flatten(), [len(chunks)] * chunks.shape[1]
        else:
            longest_first = filled.sum(1).argsort(descending=True, stable=True)
            chunks, filled = chunks[longest_first], filled[longest_first]
            indices, counts = chunks.T[filled.T], [n for n in filled.sum(0).tolist() if n] or [0]
        return indices, *self._run(run_network, indices, chunks[:, 0], counts)

    def _evaluate_padded(
        self, run: Callable[..., Any], chunks: Tensor, filled: Tensor | None
    ) -> tuple[Tensor, PolicyOutput, Tensor | None]:
        """As `_evaluate`, but padded to one of a few shapes. The padding's output is dropped."""
        if not self.network.memory_size:
            indices = chunks.T.flatten() if filled is None else chunks.T[filled.T]
            if not len(indices):
                return indices, *self._run(run_network, indices, indices, [0])
            output, _ = self._run(run, pad_rows(indices), indices, [])
            return indices, PolicyOutput(*(part[: len(indices)] for part in output)), None
        whole = torch.nn.functional.pad(pad_rows(chunks), (0, self._chunk_length - chunks.shape[1]))
        real = torch.zeros_like(whole, dtype=torch.bool)
        real[: len(chunks), : chunks.shape[1]] = True if filled is None else filled
        indices, keep = whole.T.flatten(), real.T.flatten().nonzero()[:, 0]
        output, rnn_state = self._run(run, indices, whole[:, 0], [len(whole)] * whole.shape[1])
        return indices[keep], output.select(self._upload(keep)), rnn_state[: len(chunks)]

    def _run(
        self, run: Callable[..., Any], indices: Tensor, firsts: Tensor, counts: list[int]
    ) -> tuple[PolicyOutput, Any]:
        flat, memory, indices = self._flat, [], self._upload(indices)
        mask = flat["action_mask"][indices] if "action_mask" in flat else None
        if self.network.memory_size:
            starts = flat["episode_start"][indices].split(counts)
            memory = [flat["rnn_state"][self._upload(firsts)], starts]
        inputs, raw = self.inputs(indices), flat["raw_action"].index_select(0, indices)
        if run is not run_network:
            # A table's length changes from one rollout to the next.
            inputs = [x.whole() if isinstance(x, Repeated) else x for x in inputs]
        return run(self.network, inputs, raw, mask, self.measures_bounds, *memory)


class Minibatch(NamedTuple):
    """The decisions of one gradient step."""

    groups: list[tuple[TrainBatch, Tensor, PolicyOutput]]
    """Each group's batch, the indices of some of its decisions, and the output for those."""
    weight: float
    """The weight of each decision. It is equal on all ranks, however many decisions each has."""


def _shuffled(items: Tensor, generator: Generator) -> Tensor:
    return items[torch.randperm(len(items), generator=generator)]
