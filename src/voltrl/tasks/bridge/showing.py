"""Boards as text."""

from itertools import zip_longest

import numpy as np

from voltrl.tasks.bridge import auction as rules, table
from voltrl.tasks.bridge.notation import CALLS, SEATS, SUITS, VULNERABILITIES, holding
from voltrl.utils.compiling import Record


def show_deal(board: Record, dealer: int) -> list[str]:
    heading = f"Dealer {SEATS[dealer]}, vulnerable: {VULNERABILITIES[board['vulnerable']]}"
    rows = ["  " + "".join(f"{name:15}" for name in ("North", "East", "South", "West"))]
    for suit in (3, 2, 1, 0):
        hands = (holding(board["owners"], seat, suit) or "-" for seat in range(4))
        rows.append(f"{SUITS[suit]} " + "".join(f"{cards:15}" for cards in hands))
    return [heading, *(row.rstrip() for row in rows)]


def show_auction(title: str, board: Record, dealer: int, calls: list[int]) -> list[str]:
    (auction,) = np.zeros(1, rules.AUCTION)
    rules.begin(auction, dealer)
    for call in calls:
        rules.make(auction, call)
    cells = [*SEATS, *[""] * dealer, *(CALLS[call] for call in calls)]
    rows = ["".join(f"{cell:6}" for cell in cells[at : at + 4]) for at in range(0, len(cells), 4)]
    result = "Passed out"
    if auction["bid"]:
        seat, (_, strain) = rules.declarer(auction), rules.level_and_strain(auction["bid"])
        score = table.north_south_score(board, auction)
        result = (
            f"{contract_name(auction)} by {SEATS[seat]}, "
            f"{board['tricks'][strain, seat]} tricks, NS {score:+}"
        )
    return [title, *rows, result]


def contract_name(auction: Record) -> str:
    return CALLS[auction["bid"]] + "X" * auction["doubled"]


def side_by_side(left: list[str], right: list[str]) -> list[str]:
    return [f"{a:36}{b}".rstrip() for a, b in zip_longest(left, right, fillvalue="")]
