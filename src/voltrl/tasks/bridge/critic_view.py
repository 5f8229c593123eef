"""What a central critic is told of a board's double-dummy table, compiled.

From the cards alone it would have to learn to play them, and that from very noisy rewards.
"""

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.notation import FIRST_BID
from voltrl.tasks.bridge.table import WORST_SCORE, contract_score, imps, north_south_score
from voltrl.utils.compiling import Record, compiled, inner

# Seats and sides count from the caller. Scores are the caller's side's, in IMPs against the other
# table: against its result if it has one, and otherwise against par.
VIEW = np.dtype(
    [
        ("second_table", "f4", (1,)),
        ("if_all_pass", "f4", (1,)),
        ("if_doubled", "f4", (1,)),
        ("par_from_here", "f4", (1,)),
        ("par", "f4", (1,)),
        ("best_in_strain", "f4", (2, 5)),
        ("tricks", "f4", (2, 5)),
        ("points", "f4", 4),
        ("lengths", "f4", (4, 4)),
    ]
)
SIZE = VIEW.itemsize // 4
_BIDS = rules.CALL_COUNT - FIRST_BID
_IMPS_PER_UNIT = 6


def observe(boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    seen = np.zeros((len(boards), SIZE), np.float32)
    _write(boards, auctions, seen.view(VIEW)[:, 0])
    return seen


@compiled
def _write(boards: np.ndarray, auctions: np.ndarray, views: np.ndarray) -> None:
    scores, pars = np.empty((2, _BIDS), np.int64), np.empty((2, _BIDS + 1), np.int64)
    for index, board in enumerate(boards):
        auction, view = auctions[index], views[index]
        seat = rules.caller(auction)
        own, sign = seat % 2, 1 - 2 * (seat % 2)
        _solve(board, scores, pars)
        par = sign * (pars[0, 0] if pars[0, 0] > 0 else min(-pars[1, 0], 0))
        other = sign * board.first_score if board.table else par
        standing = sign * north_south_score(board, auction)
        doubled, auction.doubled = auction.doubled, 1
        view.if_doubled[0] = _scaled(sign * north_south_score(board, auction) - other)
        auction.doubled = doubled
        first = max(auction.bid + 1 - FIRST_BID, 0)
        view.second_table[0], view.par[0] = board.table, _scaled(par - other)
        view.if_all_pass[0] = _scaled(standing - other)
        view.par_from_here[0] = _scaled(pars[own, first] - other)
        for side in range(2):
            for strain in range(5):
                best = -WORST_SCORE
                for bid in range(first + (strain - first) % 5, _BIDS, 5):
                    best = max(best, scores[own ^ side, bid])
                view.best_in_strain[side, strain] = _scaled((1 - 2 * side) * best - other)
                view.tricks[side, strain] = (_tricks(board, own ^ side, strain) - 6.5) / 3
        view.points[:], view.lengths[:] = -10 / 4, -3.25 / 1.5
        for card in range(52):
            who = (board.owners[card] - seat) % 4
            view.points[who] += max(card // 4 - 8, 0) / 4
            view.lengths[who, card % 4] += 1 / 1.5


@inner
def _scaled(points: int) -> float:
    return imps(points) / _IMPS_PER_UNIT


@inner
def _tricks(board: Record, side: int, strain: int) -> int:
    return max(board.tricks[strain, side], board.tricks[strain, side + 2])


@inner
def _solve(board: Record, scores: np.ndarray, pars: np.ndarray) -> None:
    """Each side's score in each contract, and the best it can force by that bid or a higher one."""
    pars[0, _BIDS] = pars[1, _BIDS] = -WORST_SCORE
    for bid in range(_BIDS - 1, -1, -1):
        level, strain = rules.level_and_strain(FIRST_BID + bid)
        for side in range(2):
            tricks = _tricks(board, side, strain)
            fails, vulnerable = int(tricks < 6 + level), board.vulnerable >> side & 1
            scores[side, bid] = contract_score(level, strain, fails, vulnerable, tricks)
            forced = min(scores[side, bid], -pars[1 - side, bid + 1])
            pars[side, bid] = max(forced, pars[side, bid + 1])
