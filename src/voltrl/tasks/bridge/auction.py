"""The rules of the auction, compiled."""

import numpy as np

from voltrl.tasks.bridge.notation import CALLS, DOUBLE, FIRST_BID, PASS, REDOUBLE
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
"""`bid` is the last one's call, or 0 before any, and `bidder` its seat. `doubled` is 0, `DOUBLE` or
`REDOUBLE`. `passes` counts those since the last other call."""


@inner
def begin(auction: Record, dealer: int) -> None:
    auction.dealer = dealer
    auction.length = auction.bid = auction.bidder = auction.doubled = auction.passes = 0


@inner
def caller(auction: Record) -> int:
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
    """Whoever of the side that bid last first named that strain."""
    for turn in range((auction.bidder - auction.dealer) % 2, auction.length, 2):
        call = auction.calls[turn]
        if call >= FIRST_BID and (call - auction.bid) % 5 == 0:
            return (auction.dealer + turn) % 4
    return -1


@compiled
def first_fault(calls: np.ndarray) -> int:
    """The place of an illegal call; the length, if the auction is unfinished; otherwise -1."""
    auction = np.zeros(1, AUCTION)[0]
    for turn, call in enumerate(calls):
        if is_over(auction) or not is_legal(auction, call):
            return turn
        make(auction, call)
    return -1 if is_over(auction) else len(calls)
