"""A batch of boards in play, and their duplicate scores, compiled.

There are four players. At the first table player p has seat p, and at the second the next seat, so
players 0 and 2 are a team that holds first the North-South cards and then the East-West ones.
"""

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.notation import FIRST_BID, NO_TRUMP
from voltrl.utils.compiling import Record, compiled, inner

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
"""`first_score` and `score` are North-South's, at the first table and at the latest to finish."""


@inner
def contract_score(level: int, strain: int, doubled: int, vulnerable: int, tricks: int) -> int:
    """For declarer's side. `doubled` is 0, 1 or 2, and `vulnerable` is 0 or 1."""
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
def turns(boards: np.ndarray, auctions: np.ndarray) -> tuple[np.ndarray, ...]:
    """The legal calls, who acts and who forgets, each [boards, players, ...]."""
    masks = np.zeros((len(boards), 4, rules.CALL_COUNT), np.bool_)
    acts, forgets = np.zeros((len(boards), 4), np.bool_), np.zeros((len(boards), 4), np.bool_)
    for index, auction in enumerate(auctions):
        player = (rules.caller(auction) - boards[index].table) % 4
        acts[index, player], forgets[index] = not rules.is_over(auction), auction.length == 0
        for call in range(FIRST_BID):
            masks[index, player, call] = rules.is_legal(auction, call)
        masks[index, player, max(auction.bid + 1, FIRST_BID) :] = True
    return masks, acts, forgets
