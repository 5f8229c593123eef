"""Deals and auctions as text, and the table at which a person bids."""

from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np

from voltrl.envs.text_view import TextView
from voltrl.tasks.bridge import rules
from voltrl.tasks.bridge.env import BridgeEnv
from voltrl.tasks.bridge.notation import (
    CALLS,
    SEATS,
    SUITS,
    VULNERABILITIES,
    Flaw,
    call_number,
    holding,
)
from voltrl.utils.compiling import Record


class BridgeView(TextView):
    """The person bids one hand at the first table, with the policy as partner and opponents.

    At the second table the policy bids all four, since the person would hold an opponent's cards.
    """

    env: BridgeEnv

    def __init__(self, env: BridgeEnv, group: str, agent: int) -> None:
        super().__init__(env, group, agent)
        self._first_table: list[int] = []

    @property
    def asks(self) -> bool:
        return self.env.boards["table"][0] == 0

    def name(self, option: int) -> str:
        return CALLS[option]

    def option(self, typed: str) -> int | None:
        with suppress(Flaw):
            return call_number(typed.replace(" ", ""))
        return None

    def position(self, observation: Any, legal: np.ndarray) -> str:
        board, dealer = self.env.boards[0], self.env.auctions["dealer"][0]
        hand = (
            f"{SUITS[x]} {holding(board['owners'], self.agent, x) or '-'}" for x in (3, 2, 1, 0)
        )
        heading = f"{deal_lines(board, dealer)[0]}. You are {SEATS[self.agent]}, and hold:"
        return "\n".join([heading, "  ".join(hand), *_call_lines(dealer, self._calls)])

    def note_move(self, option: int) -> str | None:
        if self.asks:
            self._first_table = [*self._calls, option]
        return None

    def ending(self, observation: Any, own: float, others: float) -> str:
        board, dealer = self.env.boards[0], self.env.auctions["dealer"][0]
        tables = {"Your table": self._first_table, "The policy in all seats": self._calls}
        auctions = (auction_lines(title, board, dealer, calls) for title, calls in tables.items())
        imps = f"IMPs to you: {round(own * rules.MOST_IMPS):+}"
        return "\n".join([*deal_lines(board, dealer), "", *side_by_side(*auctions), imps])

    @property
    def _calls(self) -> list[int]:
        return self.env.auctions["calls"][0, : self.env.auctions["length"][0]].tolist()


def deal_lines(board: Record, dealer: int) -> list[str]:
    """A board's four hands as lines of text."""
    heading = f"Dealer {SEATS[dealer]}, vulnerable: {VULNERABILITIES[board['vulnerable']]}"
    rows = ["  " + "".join(f"{name:15}" for name in ("North", "East", "South", "West"))]
    for suit in (3, 2, 1, 0):
        hands = (holding(board["owners"], seat, suit) or "-" for seat in range(4))
        rows.append(f"{SUITS[suit]} " + "".join(f"{cards:15}" for cards in hands))
    return [heading, *(row.rstrip() for row in rows)]


def auction_lines(title: str, board: Record, dealer: int, calls: list[int]) -> list[str]:
    """An auction and its result as lines of text."""
    (auction,) = np.zeros(1, rules.AUCTION)
    rules.begin(auction, dealer)
    for call in calls:
        rules.make(auction, call)
    result = "Passed out"
    if auction["bid"]:
        seat, (_, strain) = rules.declarer(auction), rules.level_and_strain(auction["bid"])
        score = rules.north_south_score(board, auction)
        result = (
            f"{rules.contract_name(auction)} by {SEATS[seat]}, "
            f"{board['tricks'][strain, seat]} tricks, NS {score:+}"
        )
    return [title, *_call_lines(dealer, calls), result]


def side_by_side(left: list[str], right: list[str]) -> list[str]:
    return [f"{a:36}{b}".rstrip() for a, b in zip_longest(left, right, fillvalue="")]


def _call_lines(dealer: int, calls: list[int]) -> list[str]:
    cells = [*SEATS, *[""] * dealer, *(CALLS[call] for call in calls)]
    return ["".join(f"{cell:6}" for cell in cells[at : at + 4]) for at in range(0, len(cells), 4)]
