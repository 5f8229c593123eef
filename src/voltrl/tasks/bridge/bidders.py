"""The scripted bridge players: a small natural bidder, and BEN's neural network."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.tasks.bridge import rules
from voltrl.tasks.bridge.notation import DOUBLE, FIRST_BID, NO_TRUMP, PASS
from voltrl.tasks.bridge.rules import turns
from voltrl.utils.compiling import Record, compiled, inner
from voltrl.utils.errors import SetupError, missing_extra

# The points that a partnership needs, by level.
_FOR_A_SUIT = (0, 18, 20, 23, 25, 29, 32, 36)
_FOR_NO_TRUMP = (0, 18, 23, 25, 28, 31, 33, 37)
# The points that a player needs for its side's first bid, by level.
_TO_ENTER_IN_A_SUIT = (0, 11, 12, 15, 18, 40, 40, 40)
_TO_ENTER_IN_NO_TRUMP = (0, 15, 20, 25, 40, 40, 40, 40)
_POINTS = 4
"""The index of the points in a hand or a promise, whose first four numbers are suit lengths."""


@compiled
def natural_calls(boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    """The natural bidder's call on each board. It sees only its own cards and the auction.

    Every bid promises some cards in its suit, and that the partnership has the points for its
    level. A player adds its own hand to its partner's promises, and bids what the total is worth.
    """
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
    """The suit lengths and points [seats, 5] that each player's bids have promised so far."""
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
    """The call for a hand, given what its holder and the partner have promised."""
    level, strain = rules.level_and_strain(auction.bid)
    if rules.is_legal(auction, DOUBLE):
        # Double if the contract should go two down, counting a trick for every three points and for
        # each trump past three.
        trumps = 0 if strain == NO_TRUMP else max(hand[strain] - 3, 0)
        if (honours + partner[_POINTS]) // 3 + trumps >= 9 - level and level >= 3:
            return DOUBLE
    if partner[_POINTS]:
        return _carry_on(auction, hand, own, partner)
    return PASS if own[_POINTS] else _enter(auction, hand, honours)


@compiled
def _enter(auction: Record, hand: np.ndarray, honours: int) -> int:
    """The call of a player whose side has not bid yet."""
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
    """The call of a player whose partner has bid."""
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
    """The points that a partnership needs for a contract."""
    return (_FOR_NO_TRUMP if strain == NO_TRUMP else _FOR_A_SUIT)[level]


@inner
def _bid(level: int, strain: int) -> int:
    return FIRST_BID + 5 * (level - 1) + strain


@inner
def _cheapest(auction: Record, strain: int) -> int:
    """The lowest level at which a strain can still be bid."""
    return (auction.bid - FIRST_BID - strain) // 5 + 2 if auction.bid else 1


@inner
def _if_legal(auction: Record, bid: int) -> int:
    return bid if bid > auction.bid else PASS


# The bidding network of BEN (github.com/lorserker/ben), from a file that the user has fetched

LARGEST_FILE_MB = 256
# BEN's first two calls stand for the times before and after the auction.
_BEN_FIRST_CALL = 2
_BEN_CALLS = _BEN_FIRST_CALL + rules.CALL_COUNT
# Where each part of the network's input begins.
_VULNERABLE, _BEN_POINTS, _LENGTHS, _HOLDINGS, _HISTORY = 2, 4, 5, 9, 33
_BEN_INPUTS = _HISTORY + 4 * _BEN_CALLS


def ben_calls(network: Any, boards: np.ndarray, auctions: np.ndarray) -> np.ndarray:
    """The legal call that BEN's network finds likeliest on each board."""
    earlier_turns = auctions["length"] // 4
    chances = np.empty((len(boards), rules.CALL_COUNT), np.float32)
    # Auctions of one length run together, since padding all to the longest would multiply the work.
    for count in np.unique(earlier_turns):
        rows = np.flatnonzero(earlier_turns == count)
        inputs = {network.get_inputs()[0].name: ben_inputs(boards, auctions, rows, count + 1)}
        chances[rows] = network.run(None, inputs)[0][:, -1, _BEN_FIRST_CALL:]
    legal = turns(boards, auctions)[0].any(1)
    return np.where(legal, chances, -np.inf).argmax(1)


@compiled
def ben_inputs(
    boards: np.ndarray, auctions: np.ndarray, rows: np.ndarray, count: int
) -> np.ndarray:
    """BEN's inputs [rows, count, inputs]: what the caller knew at each turn, up to this one."""
    inputs = np.zeros((len(rows), count, _BEN_INPUTS), np.float32)
    for place, row in enumerate(rows):
        board, auction, own = boards[row], auctions[row], inputs[place]
        seat = rules.caller(auction)
        # The network is told that both sides play BEN's own system.
        own[:, :_VULNERABLE] = 1
        for side in range(2):
            own[:, _VULNERABLE + side] = board.vulnerable >> (seat + side) % 2 & 1
        own[:, _BEN_POINTS], own[:, _LENGTHS:_HOLDINGS] = -10 / 4, -3.25 / 1.75
        for card in np.flatnonzero(board.owners == seat):
            suit, below_ace = 3 - card % 4, 12 - int(card) // 4
            own[:, _BEN_POINTS] += max(4 - below_ace, 0) / 4
            own[:, _LENGTHS + suit] += 1 / 1.75
            own[:, _HOLDINGS + 6 * suit + min(below_ace, 5)] += 1
        for turn in range(count):
            for who in range(4):
                at = auction.length - 4 * (count - turn) + who
                call = auction.calls[at] + _BEN_FIRST_CALL if at >= 0 else 0
                own[turn, _HISTORY + _BEN_CALLS * who + call] = 1
    return inputs


def read_ben_network(file: str) -> Any:
    """Open BEN's bidder as an ONNX Runtime session, and check its inputs and outputs."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise missing_extra("BEN's bidder", "onnx") from error
    fix = "Name BEN's models/onnx/bidder.onnx."
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        if Path(file).stat().st_size > LARGEST_FILE_MB * 2**20:
            raise SetupError(f"{file} is larger than the limit of {LARGEST_FILE_MB} MB. {fix}")
        # The model is passed as bytes, so that it cannot name other files to be read.
        content = Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}. {fix}") from error
    try:
        network = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        (given,) = network.get_inputs()
        shape = network.run(None, {given.name: np.zeros((2, 3, _BEN_INPUTS), np.float32)})[0].shape
    # ONNX Runtime's errors have no common class.
    except Exception as error:
        raise SetupError(f"{file} is not an ONNX network of {_BEN_INPUTS} inputs. {fix}") from error
    if shape != (2, 3, _BEN_CALLS):
        raise SetupError(f"{file} does not give {_BEN_CALLS} numbers for each turn. {fix}")
    return network
