"""Which board comes next."""

from collections.abc import Sequence
from itertools import compress, permutations
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.envs.seeds import Purpose, purpose_of
from voltrl.settings import SetupError
from voltrl.tasks.bridge.files import UNSAID, Boards, read_auctions, read_boards, read_deals
from voltrl.tasks.bridge.notation import SEATS, VULNERABILITIES, Deals, pack, unpack
from voltrl.tasks.bridge.settings import BridgeSettings

SHIPPED = Path(__file__).parent / "shipped"
_SUIT_ORDERS = np.array(list(permutations(range(4))))
_LOW_BITS = int("01" * 13, 2)
_MIXERS = np.random.default_rng(0).integers(2**63, size=4, dtype=np.uint64) | np.uint64(1)


class BoardSupply:
    """Training draws deals at random. Evaluation goes through its boards in order."""

    def __init__(self, settings: BridgeSettings, seeds: Sequence[int]) -> None:
        self._settings = settings
        self._random = np.random.default_rng(list(seeds))
        self.records = read_auctions(Path(settings.auctions)) if settings.auctions else []
        if settings.evaluating:
            self._packed, self._conditions = _boards_for_eval(settings, purpose_of(seeds[0]))
        else:
            self._packed = read_deals(Path(settings.deals or SHIPPED / "train.npy"))
            if settings.hold_out:
                self._hold_out(Path(settings.eval_deals or SHIPPED / "eval.npy"))
        self.count = self._packed.shape[1]
        self.numbers = np.zeros(len(seeds), np.int64)
        """Of the deal or record that each environment has now."""
        self._seeds = seeds
        self.rewind(len(seeds))

    def rewind(self, total_envs: int) -> None:
        self._next, self._stride = np.array(self._seeds), total_envs

    def draw(self, which: np.ndarray) -> tuple[Deals, np.ndarray]:
        """For the environments with these numbers, deals and conditions as `table.deal` takes."""
        settings, count = self._settings, len(which)
        conditions = np.zeros((count, 7), np.int64)
        conditions[:, 3:] = range(4)
        if self.records:
            self.numbers[which] = self._random.integers(len(self.records), size=count)
            drawn = [self.records[number] for number in self.numbers[which]]
            owners, conditions[:, 0], conditions[:, 1], _ = zip(*drawn, strict=True)
            return Deals(np.array(owners), np.zeros((count, 5, 4), np.int8)), conditions
        conditions[:, 0] = self._one_of(tuple(SEATS), settings.dealer, count)
        conditions[:, 1] = self._one_of(VULNERABILITIES, settings.vulnerable, count)
        if settings.evaluating:
            self.numbers[which] = self._next[which] % self.count
            self._next[which] += self._stride
            own = self._conditions[self.numbers[which]]
            conditions[:, :2] = np.where(own == UNSAID, conditions[:, :2], own)
        else:
            self.numbers[which] = self._random.integers(self.count, size=count)
            if settings.symmetries:
                conditions[:, 2] = self._random.integers(4, size=count)
                conditions[:, 3:] = _SUIT_ORDERS[self._random.integers(24, size=count)]
        return unpack(self._packed[:, self.numbers[which]]), conditions

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state, "numbers": self.numbers.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]
        self.numbers = np.array(state["numbers"])

    def _hold_out(self, for_eval: Path) -> None:
        if self.records:
            owners = np.array([record.owners for record in self.records])
            kept = ~_among(pack(Deals(owners, np.zeros((len(owners), 5, 4)))), read_deals(for_eval))
            self.records = list(compress(self.records, kept))
        elif not (kept := ~_among(self._packed, read_deals(for_eval))).all():
            self._packed = self._packed[:, kept]
        if not kept.any():
            source = self._settings.auctions or self._settings.deals or SHIPPED / "train.npy"
            raise SetupError(
                f"Every deal of {source} is also in {for_eval}, which leaves none to train on. "
                "Name other env.eval_deals, or evaluate on training's with env.hold_out=false."
            )

    def _one_of(self, names: tuple[str, ...], chosen: str, count: int) -> Any:
        if chosen == "random":
            return self._random.integers(len(names), size=count)
        return [name.lower() for name in names].index(chosen.lower())


def _boards_for_eval(settings: BridgeSettings, purpose: Purpose) -> Boards:
    """Each board once. A run's own file is halved: one half chooses checkpoints, and one tests."""
    named = settings.named_for_eval
    packed, conditions = read_boards(Path(named or settings.halved_deals or SHIPPED / "eval.npy"))
    rows = np.ascontiguousarray(np.hstack([packed[0], conditions]))
    firsts = np.sort(np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True)[1])
    if not named:
        middle = len(firsts) // 2
        firsts = firsts[middle:] if purpose is Purpose.TEST else firsts[: middle or 1]
    return Boards(packed[:, firsts], conditions[firsts])


def _among(packed: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each deal is one of the others, with its suits in any order and its seats turned."""
    turned = [others[0]]
    for _ in range(3):
        # This adds 1 to every card's owner, a digit of two bits, without carrying into the next.
        turned.append(turned[-1] ^ _LOW_BITS ^ (turned[-1] & _LOW_BITS) << 1)
    ours, theirs = (np.sort(x).astype(np.uint64) @ _MIXERS for x in (packed[0], np.vstack(turned)))
    theirs.sort()
    return theirs[np.searchsorted(theirs, ours) % len(theirs)] == ours
