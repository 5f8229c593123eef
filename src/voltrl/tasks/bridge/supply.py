"""Which board comes next."""

import logging
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.envs.seeds import Purpose, purpose_of
from voltrl.tasks.bridge.files import read_auctions, read_deals
from voltrl.tasks.bridge.notation import SEATS, VULNERABILITIES, Deals, unpack
from voltrl.tasks.bridge.settings import BridgeSettings

SHIPPED = Path(__file__).parent / "shipped"
_SUIT_ORDERS = np.array(list(permutations(range(4))))

_log = logging.getLogger(__name__)


class BoardSupply:
    """Training draws deals at random. Evaluation goes through its own half of a file in order.

    The first half is for the evaluations that choose checkpoints, and the second for `voltrl eval`.
    """

    def __init__(self, settings: BridgeSettings, seeds: Sequence[int]) -> None:
        self._settings = settings
        self._random = np.random.default_rng(list(seeds))
        self.records = read_auctions(Path(settings.auctions)) if settings.auctions else []
        # Under `voltrl eval`, `env.deals=FILE` names the deals to play, as `eval_deals` does.
        named = settings.deals or (settings.eval_deals if settings.evaluating else None)
        shipped = SHIPPED / ("eval.npy" if settings.evaluating else "train.npy")
        self._packed = read_deals(Path(named or shipped))
        if settings.evaluating:
            middle = self._packed.shape[1] // 2
            testing = purpose_of(seeds[0]) is Purpose.TEST
            self._packed = self._packed[:, middle:] if testing else self._packed[:, : middle or 1]
        elif purpose_of(seeds[0]) is Purpose.PROBE:
            _warn_of_overlap(self._packed, Path(settings.eval_deals or SHIPPED / "eval.npy"))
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
            self.numbers[which] = self._next[which] % self._packed.shape[1]
            self._next[which] += self._stride
        else:
            self.numbers[which] = self._random.integers(self._packed.shape[1], size=count)
            if settings.symmetries:
                conditions[:, 2] = self._random.integers(4, size=count)
                conditions[:, 3:] = _SUIT_ORDERS[self._random.integers(24, size=count)]
        return unpack(self._packed[:, self.numbers[which]]), conditions

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state, "numbers": self.numbers.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]
        self.numbers = np.array(state["numbers"])

    def _one_of(self, names: tuple[str, ...], chosen: str, count: int) -> Any:
        if chosen == "random":
            return self._random.integers(len(names), size=count)
        return [name.lower() for name in names].index(chosen.lower())


def _warn_of_overlap(training: np.ndarray, for_eval: Path) -> None:
    # Two suits' 52 bits are enough to tell deals apart.
    ours, theirs = (
        packed[0, :, 0].astype(np.int64) << 26 | packed[0, :, 1]
        for packed in (training, read_deals(for_eval))
    )
    if common := np.isin(theirs, ours).sum():
        _log.warning("Warning: %d deals of %s are also trained on.", common, for_eval)
