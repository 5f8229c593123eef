"""The auction and the hand as a player would sum them up, compiled.

Everything here follows from the canonical observation. There, though, 1S and 2S are unrelated bits,
and so are two spades in the hand, so a network must learn what they share from very noisy rewards.
"""

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.notation import DOUBLE, FIRST_BID, NO_TRUMP, PASS
from voltrl.utils.compiling import Record, compiled, inner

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
VIEW = np.dtype([(name, "f4", size) for name, size in (_PUBLIC | _PRIVATE).items()])
SIZE = VIEW.itemsize // 4
PUBLIC = sum(VIEW[name].itemsize for name in _PUBLIC) // 4


def observe(boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    """[boards, players, SIZE]. Those who wait are shown nothing."""
    seen = np.zeros((len(boards), 4, SIZE), np.float32)
    _write(boards, auctions, seen.view(VIEW)[..., 0])
    return seen


@compiled
def _write(boards: np.ndarray, auctions: np.ndarray, views: np.ndarray) -> None:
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
