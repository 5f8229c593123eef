"""A group's sequences, made ready for a network to go over many times."""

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
    """Rows are numbered slot after slot, so a [slots, rows] tensor is read with `take`.

    Args:
        sequences: one group's.
        network: that group's.
        chunk_length: with memory, how many rows in a row a minibatch trains on together.
    """

    def __init__(self, sequences: Sequences, network: ActorCritic, chunk_length: int = 1) -> None:
        self.network = network
        self.rows = sequences.rows
        self.valid: Tensor = self.rows["valid"]
        self.decisions = self.valid.flatten().nonzero()[:, 0]
        """The numbers of the valid rows."""
        self._chunk_length = min(chunk_length, self.valid.shape[1])
        self._numbers = torch.arange(self.valid.numel(), device=self.valid.device)
        self._numbers = self._numbers.view(self.valid.shape)
        self._flat = {
            key: self.rows[key].flatten(0, 1).clone()
            for key in ("choice", "action_mask", "memory", "first")
            if key in self.rows
        }
        self.seen = sequences.seen()
        # Normalising once serves every epoch, since the statistics move only between updates.
        self._inputs = network.prepare(self.seen)

    def score_whole(self) -> Scores:
        """Scores [slots, rows] in one pass, with gradients. Those of padding are 0."""
        numbers, found, _ = self._score(self._numbers, self.rows["filled"])
        blank = found.value.new_zeros(self.valid.numel())
        return Scores(*(blank.index_copy(0, numbers, part).view_as(self.valid) for part in found))

    @torch.no_grad()
    def score_all(self, batch_size: int) -> Scores:
        """As `score_whole`, but in batches and without gradients. Padding's scores mean nothing.

        Memory runs unbroken through each sequence, and replaces the actor's at the start of each
        later chunk, so that minibatches begin from these very scores.
        """
        scores = torch.zeros(len(Scores._fields), self.valid.numel(), device=self.valid.device)
        recurrent = bool(self.network.memory_size)
        blocks = (
            self._numbers.split(self._chunk_length, 1) if recurrent else [self._numbers.view(-1, 1)]
        )
        filled = self.rows["filled"].flatten()
        for block in blocks:
            for chunks in block[filled[block[:, 0]]].split(max(1, batch_size // block.shape[1])):
                numbers, found, memory = self._score(chunks)
                scores[:, numbers] = torch.stack(found)
                if memory is not None and block is not blocks[-1]:
                    self._flat["memory"][chunks[:, -1] + 1] = memory
        return Scores(*scores.unflatten(1, self.valid.shape))

    def minibatches(self, count: int, generator: Generator) -> Iterator[tuple[Tensor, Scores]]:
        """Go once through the decisions in `count` random shares, any of which may be empty.

        Each share is scored when it is asked for. With memory, a share is made of whole chunks.

        Yields:
            The numbers of the share's rows, and their scores.
        """
        if not self.network.memory_size:
            for numbers in _shares(self.decisions, count, generator):
                yield self._score(numbers[:, None])[:2]
            return
        spare = -self.valid.shape[1] % self._chunk_length
        chunks, filled, valid = (
            torch.nn.functional.pad(rows, (0, spare)).view(-1, self._chunk_length)
            for rows in (self._numbers, self.rows["filled"], self.valid)
        )
        for picked in _shares(valid.any(1).nonzero()[:, 0], count, generator):
            numbers, scores, _ = self._score(chunks[picked], filled[picked])
            keep = self.valid.take(numbers)
            yield numbers[keep], Scores(*(part[keep] for part in scores))

    def _score(
        self, chunks: Tensor, filled: Tensor | None = None
    ) -> tuple[Tensor, Scores, Tensor | None]:
        """Score the rows numbered in [sequences, rows], but for the padding at their ends.

        Returns:
            The numbers that were scored, their scores, and the memory after the last of them.
        """
        if filled is None:
            numbers, counts = chunks.T.flatten(), [len(chunks)] * chunks.shape[1]
        else:
            longest_first = filled.sum(1).argsort(descending=True, stable=True)
            chunks, filled = chunks[longest_first], filled[longest_first]
            numbers, counts = chunks.T[filled.T], [n for n in filled.sum(0).tolist() if n] or [0]
        inputs = [rows.index_select(0, numbers) for rows in self._inputs]
        mask = self._flat["action_mask"][numbers] if "action_mask" in self._flat else None
        memory = first = None
        if self.network.memory_size:
            memory, first = self._flat["memory"][chunks[:, 0]], self._flat["first"][numbers]
        steps = None if first is None else first.split(counts)
        distribution, value, memory = self.network(inputs, mask, memory, steps)
        choice = self._flat["choice"].index_select(0, numbers)
        return numbers, Scores(distribution.log_prob(choice), distribution.entropy(), value), memory


def _shares(items: Tensor, count: int, generator: Generator) -> tuple[Tensor, ...]:
    order = torch.randperm(len(items), generator=generator).to(items.device)
    return items[order].tensor_split(count)
