"""What a bridge player sees, as bits or as a summary, and what a central critic sees besides."""

import numpy as np

from voltrl.tasks.bridge import rules
from voltrl.tasks.bridge.notation import DOUBLE, FIRST_BID, NO_TRUMP, PASS
from voltrl.tasks.bridge.rules import WORST_SCORE, contract_score, imps, north_south_score
from voltrl.utils.compiling import Record, compiled, inner

# A bit for each call and each card

PUBLIC_BITS = {"canonical": 8 + 35 * 12, "detailed": 8 + 35 * 24}
"""For each kind of observation, how many bits come before the player's own 52 cards."""


@compiled
def observe_bits(boards: np.ndarray, auctions: np.ndarray, public: int) -> np.ndarray:
    """The observations [boards, players, public + 52]. Only the caller's is filled in."""
    seen = np.zeros((len(boards), 4, public + 52), np.uint8)
    for index, board in enumerate(boards):
        seat = rules.caller(auctions[index])
        _write_bits(board, auctions[index], seat, seen[index, (seat - board.table) % 4], public)
    return seen


@inner
def _write_bits(board: Record, auction: Record, seat: int, out: np.ndarray, public: int) -> None:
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
def observe_hands(boards: np.ndarray, auctions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A critic's state under `env.state=hands`, as two arrays.

    The first has the three other hands, from the caller's left. The second says whether this is the
    second table, and what the caller's team scored at the first.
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


# A player's summary of the auction and the hand. It follows from the bits, but there 1S and 2S are
# unrelated, as are two spades in a hand, which a network is slow to learn from noisy rewards.
# Seats count from the caller. A `steps` array has a 1 for each threshold that is reached.
_PUBLIC = {
    "vulnerable": 2,
    "bids_in_strain": (4, 5),
    "latest_strain": (4, 5),
    "latest_level_steps": (4, 6),
    "first_level": 4,
    "passed_first": 4,
    "has_doubled": 4,
    "just_passed": 4,
    "just_doubled": 4,
    "contract_strain": 5,
    "contract_level_steps": 6,
    "contract_bidder": 4,
    "contract_doubled": 2,
}
_PRIVATE = {
    "top_honours": (4, 3),
    "length": 4,
    "length_steps": (4, 6),
    "is_longest": 4,
    "suit_points": 4,
    "points": (1,),
    "points_steps": 5,
    "length_in_latest_strain": 4,
    "length_in_contract": (1,),
}
COMPACT_VIEW = np.dtype([(name, "f4", size) for name, size in (_PUBLIC | _PRIVATE).items()])
COMPACT_SIZE = COMPACT_VIEW.itemsize // 4
COMPACT_PUBLIC = sum(COMPACT_VIEW[name].itemsize for name in _PUBLIC) // 4


def observe_compact(boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    """The observations [boards, players, COMPACT_SIZE]. Only the caller's is filled in."""
    seen = np.zeros((len(boards), 4, COMPACT_SIZE), np.float32)
    _write_compact(boards, auctions, seen.view(COMPACT_VIEW)[..., 0])
    return seen


@compiled
def _write_compact(boards: np.ndarray, auctions: np.ndarray, views: np.ndarray) -> None:
    for index, board in enumerate(boards):
        seat = rules.caller(auctions[index])
        view = views[index, (seat - board.table) % 4]
        for side in range(2):
            view.vulnerable[side] = board.vulnerable >> (seat + side) % 2 & 1
        _write_auction(auctions[index], seat, view)
        _write_hand(board, seat, view)


@inner
def _write_auction(auction: Record, seat: int, view: Record) -> None:
    for turn in range(auction.length):
        call, who = auction.calls[turn], (auction.dealer + turn - seat) % 4
        view.just_passed[who], view.just_doubled[who] = call == PASS, call == DOUBLE
        if call >= FIRST_BID:
            level, strain = rules.level_and_strain(call)
            view.bids_in_strain[who, strain] += 1
            view.latest_level_steps[who, :level] = 1
            view.latest_strain[who, :] = 0
            view.latest_strain[who, strain] = 1
            view.first_level[who] = view.first_level[who] or level / 2
        elif call != PASS:
            view.has_doubled[who] = 1
        elif not view.first_level[who]:
            view.passed_first[who] = 1
    if auction.bid:
        level, strain = rules.level_and_strain(auction.bid)
        view.contract_strain[strain] = view.contract_bidder[(auction.bidder - seat) % 4] = 1
        view.contract_level_steps[:level] = 1
        view.contract_doubled[: auction.doubled] = 1


@inner
def _write_hand(board: Record, seat: int, view: Record) -> None:
    points = longest = 0
    for suit in range(NO_TRUMP):
        length = in_suit = 0
        for rank in range(13):
            if board.owners[4 * rank + suit] == seat:
                length, in_suit = length + 1, in_suit + max(rank - 8, 0)
                if rank >= 10:
                    view.top_honours[suit, rank - 10] = 1
        # Each amount is centred on its average, and divided by about its deviation.
        view.length[suit], view.suit_points[suit] = (length - 3.25) / 1.4, (in_suit - 2.5) / 2.5
        view.length_steps[suit, : max(length - 1, 0)] = 1
        view.length_in_contract[0] += view.contract_strain[suit] * view.length[suit]
        for who in range(4):
            view.length_in_latest_strain[who] += view.latest_strain[who, suit] * view.length[suit]
        points += in_suit
        longest = suit if view.length[suit] > view.length[longest] else longest
    for suit in range(NO_TRUMP):
        view.is_longest[suit] = view.length[suit] == view.length[longest]
    view.points[0] = (points - 10) / 3
    view.points_steps[: max(points // 3 - 1, 0)] = 1


# The double-dummy results, for a central critic. From the cards alone it would have to learn card
# play, from noisy rewards.
# Seats and sides count from the caller. Scores are the caller's side's, in IMPs against the other
# table: against its result if it has one, and otherwise against par.
TRICKS_VIEW = np.dtype(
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
TRICKS_SIZE = TRICKS_VIEW.itemsize // 4
_BIDS = rules.CALL_COUNT - FIRST_BID
_IMPS_PER_UNIT = 6


def observe_tricks(boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    """A critic's state [boards, TRICKS_SIZE] under `env.state=tricks`."""
    seen = np.zeros((len(boards), TRICKS_SIZE), np.float32)
    _write_tricks(boards, auctions, seen.view(TRICKS_VIEW)[:, 0])
    return seen


@compiled
def _write_tricks(boards: np.ndarray, auctions: np.ndarray, views: np.ndarray) -> None:
    scores, pars = np.empty((2, _BIDS), np.int64), np.empty((2, _BIDS + 1), np.int64)
    for index, board in enumerate(boards):
        auction, view = auctions[index], views[index]
        seat = rules.caller(auction)
        own, sign = seat % 2, 1 - 2 * (seat % 2)
        _score_contracts(board, scores, pars)
        par = sign * (pars[0, 0] if pars[0, 0] > 0 else min(-pars[1, 0], 0))
        other = sign * board.first_score if board.table else par
        standing = sign * north_south_score(board, auction)
        doubled, auction.doubled = auction.doubled, 1
        view.if_doubled[0] = _scaled_imps(sign * north_south_score(board, auction) - other)
        auction.doubled = doubled
        first = max(auction.bid + 1 - FIRST_BID, 0)
        view.second_table[0], view.par[0] = board.table, _scaled_imps(par - other)
        view.if_all_pass[0] = _scaled_imps(standing - other)
        view.par_from_here[0] = _scaled_imps(pars[own, first] - other)
        for side in range(2):
            for strain in range(5):
                best = -WORST_SCORE
                for bid in range(first + (strain - first) % 5, _BIDS, 5):
                    best = max(best, scores[own ^ side, bid])
                view.best_in_strain[side, strain] = _scaled_imps((1 - 2 * side) * best - other)
                view.tricks[side, strain] = (_side_tricks(board, own ^ side, strain) - 6.5) / 3
        view.points[:], view.lengths[:] = -10 / 4, -3.25 / 1.5
        for card in range(52):
            who = (board.owners[card] - seat) % 4
            view.points[who] += max(card // 4 - 8, 0) / 4
            view.lengths[who, card % 4] += 1 / 1.5


@inner
def _scaled_imps(points: int) -> float:
    return imps(points) / _IMPS_PER_UNIT


@inner
def _side_tricks(board: Record, side: int, strain: int) -> int:
    """The tricks that a side takes in a strain, with its better declarer."""
    return max(board.tricks[strain, side], board.tricks[strain, side + 2])


@inner
def _score_contracts(board: Record, scores: np.ndarray, pars: np.ndarray) -> None:
    """Fill in each side's score in each contract, and the best it can force from each bid on.

    A contract that fails is taken to be doubled.
    """
    pars[0, _BIDS] = pars[1, _BIDS] = -WORST_SCORE
    for bid in range(_BIDS - 1, -1, -1):
        level, strain = rules.level_and_strain(FIRST_BID + bid)
        for side in range(2):
            tricks = _side_tricks(board, side, strain)
            fails, vulnerable = int(tricks < 6 + level), board.vulnerable >> side & 1
            scores[side, bid] = contract_score(level, strain, fails, vulnerable, tricks)
            forced = min(scores[side, bid], -pars[1 - side, bid + 1])
            pars[side, bid] = max(forced, pars[side, bid + 1])
