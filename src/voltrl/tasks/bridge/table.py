"""A batch of boards in play, compiled.

There are four players. At the first table player p has seat p, and at the second the next seat, so
players 0 and 2 are a team that holds first the North-South cards and then the East-West ones.
"""

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.notation import FIRST_BID, NO_TRUMP, PASS
from voltrl.tasks.bridge.scoring import contract_score, imps
from voltrl.tasks.compiling import Record, compiled, inner

BOARD = np.dtype(
    [
        *((name, "i8") for name in ("vulnerable", "table", "first_score", "score")),
        ("owners", "i1", 52),
        ("tricks", "i1", (5, 4)),
    ],
    align=True,
)
"""`first_score` and `score` are North-South's, at the first table and at the latest to finish."""

PUBLIC = {"canonical": 8 + 35 * 12, "detailed": 8 + 35 * 24}
"""The bits of each observation that come before the player's own 52 cards."""


@compiled
def deal(
    boards: np.ndarray,
    auctions: np.ndarray,
    which: np.ndarray,
    owners: np.ndarray,
    tricks: np.ndarray,
    conditions: np.ndarray,
) -> None:
    """Begin these boards. A row of `conditions` is the dealer, the vulnerability, how many seats to
    turn the deal by, and which suit each suit is to become.
    """
    for row, index in enumerate(which):
        board, turn, suits = boards[index], conditions[row, 2], conditions[row, 3:]
        rules.begin(auctions[index], conditions[row, 0])
        board.vulnerable, board.table, board.first_score, board.score = conditions[row, 1], 0, 0, 0
        for card in range(52):
            board.owners[card - card % 4 + suits[card % 4]] = (owners[row, card] + turn) % 4
        for strain in range(5):
            becomes = strain if strain == NO_TRUMP else suits[strain]
            for seat in range(4):
                board.tricks[becomes, (seat + turn) % 4] = tricks[row, strain, seat]


@compiled
def step(
    boards: np.ndarray, auctions: np.ndarray, calls: np.ndarray, duplicate: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Make each caller's call, of [boards, players]. Gives who is done, and the first team's gain.

    That is in IMPs under `duplicate`, and otherwise in points.
    """
    done, gain = np.zeros(len(boards), np.bool_), np.zeros(len(boards), np.float32)
    for index, board in enumerate(boards):
        auction = auctions[index]
        call = calls[index, (rules.caller(auction) - board.table) % 4]
        if rules.is_over(auction) or not rules.is_legal(auction, call):
            raise ValueError("A call is illegal. Choose only among those that the mask allows.")
        rules.make(auction, call)
        if not rules.is_over(auction):
            continue
        board.score = north_south_score(board, auction)
        if duplicate and board.table == 0:
            board.table, board.first_score = 1, board.score
            rules.begin(auction, auction.dealer)
        else:
            done[index] = True
            gain[index] = imps(board.first_score - board.score) if duplicate else board.score
    return done, gain


@inner
def north_south_score(board: Record, auction: Record) -> int:
    if not auction.bid:
        return 0
    (level, strain), seat = rules.level_and_strain(auction.bid), rules.declarer(auction)
    vulnerable, tricks = board.vulnerable >> seat % 2 & 1, board.tricks[strain, seat]
    score = contract_score(level, strain, auction.doubled, vulnerable, tricks)
    return -score if seat % 2 else score


@compiled
def observe(boards: np.ndarray, auctions: np.ndarray, public: int) -> tuple[np.ndarray, ...]:
    """Observations, masks, who acts and who forgets, each [boards, players, ...].

    Those who wait are shown nothing.
    """
    seen = np.zeros((len(boards), 4, public + 52), np.uint8)
    masks = np.zeros((len(boards), 4, rules.CALL_COUNT), np.bool_)
    acts, forgets = np.zeros((len(boards), 4), np.bool_), np.zeros((len(boards), 4), np.bool_)
    for index, board in enumerate(boards):
        auction = auctions[index]
        seat = rules.caller(auction)
        player = (seat - board.table) % 4
        acts[index, player], forgets[index] = not rules.is_over(auction), auction.length == 0
        _write(board, auction, seat, seen[index, player], public)
        for call in range(FIRST_BID):
            masks[index, player, call] = rules.is_legal(auction, call)
        masks[index, player, max(auction.bid + 1, FIRST_BID) :] = True
    return seen, masks, acts, forgets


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
