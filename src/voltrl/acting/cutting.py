"""From the sequences of rollouts to ones that can be replayed by themselves."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.acting.packing import Sequences, take_rows


class Cutter:
    """Cuts one group's decisions into sequences [length + 1], wherever the rollouts stopped.

    A sequence ends with its agent's episode, or after `length` decisions. Unless the last of them
    is `terminated`, the row after it holds the true next observation. Decisions that do not yet
    make a whole sequence are kept for the next rollout.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._kept: TensorDict | None = None
        """[decisions], slot after slot and in order, each with its `slot`."""

    def __call__(self, sequences: Sequences) -> Sequences:
        rows = self._in_order(sequences)
        slot, valid = rows["slot"], rows["valid"]
        numbers = torch.arange(len(rows), device=valid.device)
        ends = valid & (rows["terminated"] | rows["truncated"])
        # A decision begins a run unless it follows on from the row before.
        follows = (valid & ~ends).roll(1) & (slot == slot.roll(1)) & (numbers > 0)
        place = (numbers - _latest(~follows)) % self._length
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
        return Sequences(cut, None)

    def forget(self, slots: Tensor) -> None:
        """Drop what is kept for the flagged slots, whose episodes will never go on."""
        if self._kept is not None and slots.any():
            slot = self._kept["slot"]
            self._kept = take_rows(self._kept, (~slots.to(slot.device)[slot]).nonzero()[:, 0])

    def state_dict(self) -> dict[str, Any]:
        return {} if self._kept is None else self._kept.to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = TensorDict(state, state["slot"].shape) if state else None

    def _in_order(self, sequences: Sequences) -> TensorDict:
        """The kept rows and the new ones, slot after slot, each with its own copy of the world."""
        filled = sequences.rows["filled"]
        rows = take_rows(sequences.rows.reshape(-1), filled.flatten().nonzero()[:, 0])
        rows["slot"] = filled.nonzero()[:, 0]
        if sequences.world is not None:
            rows.update(take_rows(sequences.world, rows.pop("moment")))
        if self._kept is None:
            return rows
        together = TensorDict.cat([self._kept.to(filled.device), rows])
        return take_rows(together, together["slot"].argsort(stable=True))


def _latest(flags: Tensor) -> Tensor:
    """For each place, the last one up to it that is flagged."""
    return (torch.arange(len(flags), device=flags.device) * flags).cummax(0).values
