"""Cards, deals and calls: as numbers, as players write them, and as Pgx stores them."""

from typing import NamedTuple

import numpy as np

# Pgx's digits, most significant first: the ace, then the two to the king; and clubs to no-trump.
_RANK_SHIFTS = 2 * np.array([*range(11, -1, -1), 12], np.int32)
_STRAIN_SHIFTS = 4 * np.arange(4, -1, -1, dtype=np.int32)
SEATS, SUITS, RANKS = "NESW", "CDHS", "23456789TJQKA"
STRAINS = (*SUITS, "NT")
NO_TRUMP = 4

PASS, DOUBLE, REDOUBLE, FIRST_BID = range(4)
CALLS = ("Pass", "X", "XX", *(f"{level}{strain}" for level in range(1, 8) for strain in STRAINS))
VULNERABILITIES = ("None", "NS", "EW", "All")
"""The names of the vulnerabilities. In an index, bit 0 is North-South's and bit 1 East-West's."""

_CALL_NUMBERS = {
    spelling: number
    for number, name in enumerate(CALLS)
    for spelling in (name.upper(), name.removesuffix("T"))
} | {"P": PASS, "DBL": DOUBLE, "RDBL": REDOUBLE}


class Flaw(ValueError):
    """What is wrong with one board. The file's reader adds the place."""


def call_number(name: str) -> int:
    if name.upper() not in _CALL_NUMBERS:
        raise Flaw(f"{name[:20]!r} is not a call")
    return _CALL_NUMBERS[name.upper()]


def seat_number(name: str) -> int:
    if len(name) != 1 or name.upper() not in SEATS:
        raise Flaw(f"{name[:20]!r} is not a seat")
    return SEATS.index(name.upper())


def owners_of(hands: list[list[int]]) -> np.ndarray:
    """Each card's seat [52], from each seat's cards."""
    owners = np.full(52, -1, np.int8)
    for seat, cards in enumerate(hands):
        for card in cards:
            if not 0 <= card < 52:
                raise Flaw(f"{card} is not a card")
            if owners[card] >= 0:
                raise Flaw(f"the {SUITS[card % 4]}{RANKS[card // 4]} is dealt twice")
            owners[card] = seat
        if len(cards) != 13:
            raise Flaw(f"{SEATS[seat]} has {len(cards)} cards")
    return owners


def parse_deal(text: str) -> np.ndarray:
    """Each card's seat [52], from PBN's notation: a seat, then four hands clockwise, each S.H.D.C.

    One hand may be `-`, and then has the cards that are left.
    """
    first, _, rest = text.upper().partition(":")
    written = rest.replace("10", "T").split()
    left_out = written.index("-") if written.count("-") == 1 else None
    hands = [("..." if at == left_out else hand).split(".") for at, hand in enumerate(written)]
    if len(hands) != 4 or any(len(suits) != 4 for suits in hands):
        raise Flaw("the deal does not have four hands of four suits")
    if strangers := set(rest.replace("10", "T")) - set(f"{RANKS}.- \t"):
        raise Flaw(f"{min(strangers)!r} is not a rank")
    cards = [
        [
            4 * RANKS.index(rank) + suit
            for suit in range(4)
            for rank in hand[3 - suit]
            if rank != "-"
        ]
        for hand in hands
    ]
    if left_out is not None:
        cards[left_out] = [*set(range(52)).difference(*cards)]
    start = seat_number(first.strip())
    return owners_of([cards[(seat - start) % 4] for seat in range(4)])


def holding(owners: np.ndarray, seat: int, suit: int) -> str:
    """The ranks that a seat holds in a suit, highest first."""
    return "".join(RANKS[rank] for rank in np.flatnonzero(owners[suit::4] == seat)[::-1])


def format_deal(owners: np.ndarray) -> str:
    """A deal in PBN's notation."""
    hands = (".".join(holding(owners, seat, suit) for suit in (3, 2, 1, 0)) for seat in range(4))
    return "N:" + " ".join(hands)


class Deals(NamedTuple):
    """Solved deals."""

    owners: np.ndarray
    """[deals, 52]: each card's seat."""
    tricks: np.ndarray
    """[deals, 5, 4]: what each declarer takes in each strain, with all cards in view."""


def unpack(packed: np.ndarray) -> Deals:
    """Deals from Pgx's array [2, deals, 4]: the owners in each suit, and each seat's tricks."""
    owners = packed[0, :, None, ::-1] >> _RANK_SHIFTS[:, None] & 3
    tricks = packed[1, :, None] >> _STRAIN_SHIFTS[:, None] & 15
    return Deals(owners.reshape(-1, 52).astype(np.int8), tricks.astype(np.int8))


def pack(deals: Deals) -> np.ndarray:
    """The inverse of `unpack`."""
    owners = deals.owners.reshape(-1, 13, 4)[..., ::-1].astype(np.int32) << _RANK_SHIFTS[:, None]
    tricks = deals.tricks.astype(np.int32) << _STRAIN_SHIFTS[:, None]
    return np.stack([owners.sum(1), tricks.sum(1)]).astype(np.int32)
