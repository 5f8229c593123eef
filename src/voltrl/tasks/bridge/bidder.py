"""A small natural bidder, compiled. It sees only its own cards and the auction.

Every bid is meant: it promises some cards in its suit, and that the partnership has the points for
its level. A player adds its own hand to partner's promises, and bids what the total is worth.
"""

import numpy as np

from voltrl.tasks.bridge import auction as rules
from voltrl.tasks.bridge.notation import DOUBLE, FIRST_BID, NO_TRUMP, PASS
from voltrl.utils.compiling import Record, compiled, inner

# The points that a partnership needs, by level.
_FOR_A_SUIT = (0, 18, 20, 23, 25, 29, 32, 36)
_FOR_NO_TRUMP = (0, 18, 23, 25, 28, 31, 33, 37)
# The points that a player needs for its side's first bid, by level.
_TO_ENTER_IN_A_SUIT = (0, 11, 12, 15, 18, 40, 40, 40)
_TO_ENTER_IN_NO_TRUMP = (0, 15, 20, 25, 40, 40, 40, 40)
_POINTS = 4
"""A hand, or what has been promised of one, is its four suits' lengths and then its points."""


@compiled
def natural_calls(boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    calls = np.zeros(len(boards), np.int64)
    for index, auction in enumerate(auctions):
        seat, hand, honours = rules.caller(auction), np.zeros(5, np.int64), 0
        for card in range(52):
            if boards[index].owners[card] == seat:
                hand[card % 4] += 1
                honours += max(card // 4 - 8, 0)
        hand[_POINTS] = honours + max(hand[:4].max() - 4, 0)
        promised = _promises(auction)
        calls[index] = _choose(auction, hand, honours, promised[seat], promised[(seat + 2) % 4])
    return calls


@compiled
def _promises(auction: Record) -> np.ndarray:
    promised = np.zeros((4, 5), np.int64)
    for turn in range(auction.length):
        if auction.calls[turn] < FIRST_BID:
            continue
        level, strain = rules.level_and_strain(auction.calls[turn])
        seat = (auction.dealer + turn) % 4
        own, partner = promised[seat], promised[(seat + 2) % 4]
        if not partner[_POINTS]:
            points = (_TO_ENTER_IN_NO_TRUMP if strain == NO_TRUMP else _TO_ENTER_IN_A_SUIT)[level]
        else:
            points = _needed(level, strain) - partner[_POINTS]
        own[_POINTS] = max(own[_POINTS], points, 1)
        if strain == NO_TRUMP:
            own[:4] = np.maximum(own[:4], 2)
        elif partner[strain] >= 4:
            own[strain] = max(own[strain], 8 - partner[strain])
        else:
            own[strain] = max(own[strain] + 1, 4 if level == 1 and partner[_POINTS] else 5)
    return promised


@compiled
def _choose(
    auction: Record, hand: np.ndarray, honours: int, own: np.ndarray, partner: np.ndarray
) -> int:
    level, strain = rules.level_and_strain(auction.bid)
    if rules.is_legal(auction, DOUBLE):
        # A trick for every three points, and for each trump past three, to beat it by two.
        trumps = 0 if strain == NO_TRUMP else max(hand[strain] - 3, 0)
        if (honours + partner[_POINTS]) // 3 + trumps >= 9 - level and level >= 3:
            return DOUBLE
    if partner[_POINTS]:
        return _carry_on(auction, hand, own, partner)
    return PASS if own[_POINTS] else _enter(auction, hand, honours)


@compiled
def _enter(auction: Record, hand: np.ndarray, honours: int) -> int:
    suit = 3 - hand[3::-1].argmax()
    if hand[:4].min() >= 2 and hand[suit] <= (4 if suit >= 2 else 5):
        for level in (3, 2, 1):
            if honours >= _TO_ENTER_IN_NO_TRUMP[level] and _bid(level, NO_TRUMP) > auction.bid:
                return _bid(level, NO_TRUMP)
    level = _cheapest(auction, suit)
    long_enough = hand[suit] >= 5 or not auction.bid
    if level <= 7 and long_enough and hand[_POINTS] >= _TO_ENTER_IN_A_SUIT[level]:
        return _bid(level, suit)
    return PASS


@compiled
def _carry_on(auction: Record, hand: np.ndarray, own: np.ndarray, partner: np.ndarray) -> int:
    total, together = hand[_POINTS] + partner[_POINTS], hand[:4] + partner[:4]
    ours = (rules.caller(auction) - auction.bidder) % 2 == 0
    fit = 3 - (together + 2 * (together >= 8) * np.array([0, 0, 1, 1]))[::-1].argmax()
    has_fit = together[fit] >= 8
    # Past a game, only a slam is worth the risk.
    in_game = ours and auction.bid >= _bid(3, NO_TRUMP)
    if total >= 33:
        return _if_legal(auction, _bid(6, fit if has_fit else NO_TRUMP))
    if in_game:
        return PASS
    if total >= 25:
        return _if_legal(auction, _bid(4, fit) if has_fit and fit >= 2 else _bid(3, NO_TRUMP))
    if has_fit:
        level = _cheapest(auction, fit)
        # Against opponents, a side may bid for as many tricks as it has trumps.
        competes = not ours and level <= together[fit] - 6
        settled = ours and rules.level_and_strain(auction.bid)[1] == fit and own[fit] > 2
        if level <= 3 and total >= _needed(3, fit) and fit >= 2:
            return _bid(3, fit)
        if competes or (level <= 2 and total >= _needed(level, fit) and not settled):
            return _bid(level, fit)
        return PASS
    suit = 3 - (hand[:4] * (hand[:4] > np.maximum(own[:4], 3)))[::-1].argmax()
    level = _cheapest(auction, suit)
    shows_more = hand[suit] > own[suit] and hand[suit] >= (4 if level == 1 else 5)
    if shows_more and level <= 2 and total >= _needed(level, suit):
        return _bid(level, suit)
    for level in (2, 1):
        if total >= _needed(level, NO_TRUMP):
            return _if_legal(auction, _bid(level, NO_TRUMP))
    return PASS


@inner
def _needed(level: int, strain: int) -> int:
    return (_FOR_NO_TRUMP if strain == NO_TRUMP else _FOR_A_SUIT)[level]


@inner
def _bid(level: int, strain: int) -> int:
    return FIRST_BID + 5 * (level - 1) + strain


@inner
def _cheapest(auction: Record, strain: int) -> int:
    return (auction.bid - FIRST_BID - strain) // 5 + 2 if auction.bid else 1


@inner
def _if_legal(auction: Record, bid: int) -> int:
    return bid if bid > auction.bid else PASS
