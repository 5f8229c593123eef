"""A group's sequences, made ready for a network to go over many times."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from voltrl.acting.packing import Sequences
from voltrl.policies.actor_critic import ActorCritic


class Scores(NamedTuple):
    """What a network makes of some rows."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor
    """In the units that the critic predicts."""


class Experience:
    """Rows are numbered slot after slot, so a [slots, rows] tensor is read with `take`."""

    def __init__(self, sequences: Sequences, network: ActorCritic) -> None:
        self.network = network
        self.rows = sequences.rows
        self.valid: Tensor = self.rows["valid"]
        self.decisions = self.valid.flatten().nonzero()[:, 0]
        """The numbers of the valid rows."""
        self._numbers = torch.arange(self.valid.numel(), device=self.valid.device)
        self._flat = {
            key: self.rows[key].flatten(0, 1)
            for key in ("choice", "action_mask", "memory", "first")
            if key in self.rows
        }
        # Normalising once serves every epoch, since the statistics move only between updates.
        self._inputs = network.prepare(sequences.seen())

    @torch.no_grad()
    def score_all(self, batch_size: int) -> Scores:
        """Scores [slots, rows] under the present weights, with memory running unbroken."""
        length = self.valid.shape[1] if self.network.memory_size else 1
        batches = self._numbers.view(-1, length).split(max(1, batch_size // length))
        parts = zip(*(self._score(numbers) for numbers in batches), strict=True)
        return Scores(*(torch.cat(part).view(self.valid.shape) for part in parts))

    def minibatches(
        self, count: int, chunk_length: int, generator: Generator
    ) -> Iterator[tuple[Tensor, Scores]]:
        """Go once through the decisions in `count` random shares, any of which may be empty.

        Each share is scored when it is asked for. With memory, a share is made of whole chunks,
        each of which starts from the memory that the actor had there.

        Yields:
            The numbers of the share's rows, and their scores.
        """
        if not self.network.memory_size:
            for numbers in _shares(self.decisions, count, generator):
                yield numbers, self._score(numbers[:, None])
            return
        slots, length = self.valid.shape
        chunk_length = min(chunk_length, length)
        spare = math.ceil(length / chunk_length) * chunk_length - length
        chunks = torch.nn.functional.pad(self._numbers.view(slots, length), (0, spare))
        valid = torch.nn.functional.pad(self.valid, (0, spare))
        chunks, valid = chunks.view(-1, chunk_length), valid.view(-1, chunk_length)
        for picked in _shares(valid.any(1).nonzero()[:, 0], count, generator):
            keep = valid[picked].flatten()
            scores = self._score(chunks[picked])
            yield chunks[picked].flatten()[keep], Scores(*(part[keep] for part in scores))

    def _score(self, numbers: Tensor) -> Scores:
        """Flat scores of the rows numbered in [sequences, rows]."""
        flat = numbers.flatten()
        inputs = [rows.index_select(0, flat) for rows in self._inputs]
        mask = self._flat["action_mask"][flat] if "action_mask" in self._flat else None
        memory = first = None
        if self.network.memory_size:
            memory, first = self._flat["memory"][numbers[:, 0]], self._flat["first"][numbers]
        distribution, value = self.network(inputs, mask, memory, first)
        choice = self._flat["choice"].index_select(0, flat)
        return Scores(distribution.log_prob(choice), distribution.entropy(), value)


def _shares(items: Tensor, count: int, generator: Generator) -> tuple[Tensor, ...]:
    order = torch.randperm(len(items), generator=generator).to(items.device)
    return items[order].tensor_split(count)
