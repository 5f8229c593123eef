"""The observations that are a bit per call and card, and what only a critic sees, compiled."""

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.notation import FIRST_BID, PASS
from voltrl.utils.compiling import Record, compiled, inner

PUBLIC = {"canonical": 8 + 35 * 12, "detailed": 8 + 35 * 24}
"""The bits of each observation that come before the player's own 52 cards."""


@compiled
def observe(boards: np.ndarray, auctions: np.ndarray, public: int) -> np.ndarray:
    """[boards, players, public + 52]. Those who wait are shown nothing."""
    seen = np.zeros((len(boards), 4, public + 52), np.uint8)
    for index, board in enumerate(boards):
        seat = rules.caller(auctions[index])
        _write(board, auctions[index], seat, seen[index, (seat - board.table) % 4], public)
    return seen


@inner
def _write(board: Record, auction: Record, seat: int, out: np.ndarray, public: int) -> None:
    out[board.vulnerable >> seat % 2 & 1] = 1
    out[2 + (board.vulnerable >> (1 - seat % 2) & 1)] = 1
    per_bid, row, doubled = (public - 8) // 35, 0, 0
    for turn in range(auction.length):
        call, who = auction.calls[turn], (auction.dealer + turn - seat) % 4
        if call >= FIRST_BID:
            row, doubled = 8 + per_bid * (call - FIRST_BID), 0
        elif call != PASS:
            doubled = call
        if not row:
            out[4 + who] = 1
        elif per_bid == 24:
            out[row + 8 * doubled + 4 * (call == PASS) + who] = 1
        elif call != PASS:
            out[row + 4 * doubled + who] = 1
    for card in range(52):
        out[public + card] = board.owners[card] == seat


@compiled
def hidden(boards: np.ndarray, auctions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What the caller may not know: the three other hands, from the left; and whether this is the
    second table, with its team's score at the first.
    """
    hands = np.zeros((len(boards), 3 * 52), np.uint8)
    before = np.zeros((len(boards), 2), np.float32)
    for index, board in enumerate(boards):
        seat = rules.caller(auctions[index])
        for card in range(52):
            other = (board.owners[card] - seat) % 4
            if other > 0:
                hands[index, 52 * (other - 1) + card] = 1
        before[index, 0] = board.table
        before[index, 1] = board.first_score if seat % 2 else -board.first_score
    return hands, before
