"""Solved deals, and the array layout in which Pgx stores them."""

from typing import NamedTuple

import numpy as np

# Most significant digit first: the ace and then the two to the king; clubs to no-trump.
_RANK_SHIFTS = 2 * np.array([*range(11, -1, -1), 12], np.int32)
_STRAIN_SHIFTS = 4 * np.arange(4, -1, -1, dtype=np.int32)


class Deals(NamedTuple):
    owners: np.ndarray
    """[deals, 52]: each card's seat."""
    tricks: np.ndarray
    """[deals, 5, 4]: what each declarer takes in each strain, with all cards in view."""


def unpack(packed: np.ndarray) -> Deals:
    """From [2, deals, 4]: the owners in each suit from spades down, and each seat's tricks."""
    owners = packed[0, :, None, ::-1] >> _RANK_SHIFTS[:, None] & 3
    tricks = packed[1, :, None] >> _STRAIN_SHIFTS[:, None] & 15
    return Deals(owners.reshape(-1, 52).astype(np.int8), tricks.astype(np.int8))


def pack(deals: Deals) -> np.ndarray:
    owners = deals.owners.reshape(-1, 13, 4)[..., ::-1].astype(np.int32) << _RANK_SHIFTS[:, None]
    tricks = deals.tricks.astype(np.int32) << _STRAIN_SHIFTS[:, None]
    return np.stack([owners.sum(1), tricks.sum(1)]).astype(np.int32)
