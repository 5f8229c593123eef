"""The rules of the auction and of duplicate scoring, compiled for a batch of boards.

There are four players. At the first table player p has seat p, and at the second the next seat, so
players 0 and 2 are a team that holds first the North-South cards and then the East-West ones.
"""

import numpy as np

from voltrl.tasks.bridge.notation import CALLS, DOUBLE, FIRST_BID, NO_TRUMP, PASS, REDOUBLE
from voltrl.utils.compiling import Record, compiled, inner

LONGEST_AUCTION = 319
CALL_COUNT = len(CALLS)

AUCTION = np.dtype(
    [
        *((name, "i8") for name in ("dealer", "length", "bid", "bidder", "doubled", "passes")),
        ("calls", "i1", LONGEST_AUCTION),
    ],
    align=True,
)
"""An auction in progress.

`bid` is the latest bid as a call's number, or 0 before any, and `bidder` is its seat. `doubled` is
0, `DOUBLE` or `REDOUBLE`. `passes` counts the passes since the last other call.
"""


@inner
def begin(auction: Record, dealer: int) -> None:
    auction.dealer = dealer
    auction.length = auction.bid = auction.bidder = auction.doubled = auction.passes = 0


@inner
def caller(auction: Record) -> int:
    """The seat that is to call."""
    return (auction.dealer + auction.length) % 4


@inner
def is_over(auction: Record) -> bool:
    return auction.passes == (3 if auction.bid else 4)


@inner
def is_legal(auction: Record, call: int) -> bool:
    ours = (caller(auction) - auction.bidder) % 2 == 0
    if call == DOUBLE:
        return auction.bid > 0 and not auction.doubled and not ours
    if call == REDOUBLE:
        return auction.doubled == DOUBLE and ours
    return call == PASS or auction.bid < call < CALL_COUNT


@inner
def make(auction: Record, call: int) -> None:
    """Add a legal call to the auction."""
    if call >= FIRST_BID:
        auction.bid, auction.bidder, auction.doubled = call, caller(auction), 0
    elif call != PASS:
        auction.doubled = call
    auction.passes = auction.passes + 1 if call == PASS else 0
    auction.calls[auction.length] = call
    auction.length += 1


@inner
def level_and_strain(bid: int) -> tuple[int, int]:
    return (bid - FIRST_BID) // 5 + 1, (bid - FIRST_BID) % 5


@inner
def declarer(auction: Record) -> int:
    """The seat that plays the contract: of the side that bid last, the first to name its strain."""
    for turn in range((auction.bidder - auction.dealer) % 2, auction.length, 2):
        call = auction.calls[turn]
        if call >= FIRST_BID and (call - auction.bid) % 5 == 0:
            return (auction.dealer + turn) % 4
    return -1


@compiled
def first_fault(calls: np.ndarray) -> int:
    """The index of the first illegal call; the length, if the auction is unfinished; else -1."""
    auction = np.zeros(1, AUCTION)[0]
    for turn, call in enumerate(calls):
        if is_over(auction) or not is_legal(auction, call):
            return turn
        make(auction, call)
    return -1 if is_over(auction) else len(calls)


def contract_name(auction: Record) -> str:
    return CALLS[auction["bid"]] + "X" * auction["doubled"]


# Boards in play, and their scores

WORST_SCORE, MOST_IMPS = 7600, 24

_IMP_STEPS = np.array(
    [
        *(20, 50, 90, 130, 170, 220, 270, 320, 370, 430, 500, 600),
        *(750, 900, 1100, 1300, 1500, 1750, 2000, 2250, 2500, 3000, 3500, 4000),
    ]
)
BOARD = np.dtype(
    [
        *((name, "i8") for name in ("vulnerable", "table", "first_score", "score")),
        ("owners", "i1", 52),
        ("tricks", "i1", (5, 4)),
    ],
    align=True,
)
"""A deal in play, at `table` 0 or 1.

`owners` has each card's seat, and `tricks` is [strain, declarer]. `first_score` is North-South's
score at the first table, and `score` is theirs at the latest table to finish.
"""


@inner
def contract_score(level: int, strain: int, doubled: int, vulnerable: int, tricks: int) -> int:
    """The score of declarer's side. `doubled` is 0, 1 or 2, and `vulnerable` is 0 or 1."""
    over = tricks - 6 - level
    if over < 0:
        return -_penalty(-over, doubled, vulnerable)
    per_trick = 20 if strain < 2 else 30
    points = (level * per_trick + 10 * (strain == NO_TRUMP)) << doubled
    bonus = (300, 500)[vulnerable] if points >= 100 else 50
    if level == 6:
        bonus += (500, 750)[vulnerable]
    elif level == 7:
        bonus += (1000, 1500)[vulnerable]
    per_overtrick = (100, 200)[vulnerable] * doubled if doubled else per_trick
    return points + bonus + 50 * doubled + over * per_overtrick


@inner
def _penalty(down: int, doubled: int, vulnerable: int) -> int:
    if not doubled:
        return (50, 100)[vulnerable] * down
    if vulnerable:
        return doubled * (200 + 300 * (down - 1))
    return doubled * (100 + 200 * (down - 1) + 100 * max(down - 3, 0))


@inner
def imps(difference: int) -> int:
    """A difference of scores in international match points."""
    steps = 0
    while steps < MOST_IMPS and _IMP_STEPS[steps] <= abs(difference):
        steps += 1
    return steps if difference > 0 else -steps


@compiled
def deal(
    boards: np.ndarray,
    auctions: np.ndarray,
    which: np.ndarray,
    owners: np.ndarray,
    tricks: np.ndarray,
    conditions: np.ndarray,
) -> None:
    """Begin new boards at the indices `which`, with one row of the other arrays for each.

    A row of `conditions` has the dealer, the vulnerability, the number of seats by which to rotate
    the deal, and the suit that each of the four suits is to become.
    """
    for row, index in enumerate(which):
        board, turn, suits = boards[index], conditions[row, 2], conditions[row, 3:]
        begin(auctions[index], conditions[row, 0])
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
    """Make the next call on each board, taken from `calls` [boards, players].

    Returns which boards are done, and the first team's gain: in IMPs if `duplicate`, else in
    points.
    """
    done, gain = np.zeros(len(boards), np.bool_), np.zeros(len(boards), np.float32)
    for index, board in enumerate(boards):
        auction = auctions[index]
        call = calls[index, (caller(auction) - board.table) % 4]
        if is_over(auction) or not is_legal(auction, call):
            raise ValueError("A call is illegal. Choose only among those that the mask allows.")
        make(auction, call)
        if not is_over(auction):
            continue
        board.score = north_south_score(board, auction)
        if duplicate and board.table == 0:
            board.table, board.first_score = 1, board.score
            begin(auction, auction.dealer)
        else:
            done[index] = True
            gain[index] = imps(board.first_score - board.score) if duplicate else board.score
    return done, gain


@inner
def north_south_score(board: Record, auction: Record) -> int:
    if not auction.bid:
        return 0
    (level, strain), seat = level_and_strain(auction.bid), declarer(auction)
    vulnerable, tricks = board.vulnerable >> seat % 2 & 1, board.tricks[strain, seat]
    score = contract_score(level, strain, auction.doubled, vulnerable, tricks)
    return -score if seat % 2 else score


@compiled
def turns(boards: np.ndarray, auctions: np.ndarray) -> tuple[np.ndarray, ...]:
    """The `action_mask`, `active_mask` and `reset_rnn`, each [boards, players, ...]."""
    masks = np.zeros((len(boards), 4, CALL_COUNT), np.bool_)
    acts, forgets = np.zeros((len(boards), 4), np.bool_), np.zeros((len(boards), 4), np.bool_)
    for index, auction in enumerate(auctions):
        player = (caller(auction) - boards[index].table) % 4
        acts[index, player], forgets[index] = not is_over(auction), auction.length == 0
        for call in range(FIRST_BID):
            masks[index, player, call] = is_legal(auction, call)
        masks[index, player, max(auction.bid + 1, FIRST_BID) :] = True
    return masks, acts, forgets
