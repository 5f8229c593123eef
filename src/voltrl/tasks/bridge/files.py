"""Reading deals and auctions from users' files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from voltrl.settings import SetupError
from voltrl.settings.checks import not_utf8, warn_about_input
from voltrl.tasks.bridge import pbn
from voltrl.tasks.bridge.auction import first_fault
from voltrl.tasks.bridge.notation import CALLS, SEATS, Deals, Flaw, owners_of, pack, unpack
from voltrl.tasks.bridge.pickles import read_arrays

LARGEST_FILE_MB = 512
_CHECKED_AT_ONCE = 2**16
_CALL_OFFSET = 52

Item = TypeVar("Item")
Readings = Iterator[tuple[str, Callable[[], Item]]]
"""Each board's place in a file, and what reads it."""


class Record(NamedTuple):
    """An auction as it was bid."""

    owners: np.ndarray
    dealer: int
    vulnerable: int
    calls: np.ndarray


@lru_cache(4)
def read_deals(path: Path) -> np.ndarray:
    """Checked deals, packed as Pgx has them, which takes 32 bytes for each."""
    readers = {".npy": _pgx_deals, ".pbn": _pbn_deals, ".pkl": _pickled_deals}
    if path.suffix.lower() not in readers:
        raise SetupError(f"{path} is not a file of deals. Name a .npy, .pbn or .pkl file.")
    with _reading(path):
        packed = readers[path.suffix.lower()](path)
        if not packed.shape[1]:
            raise Flaw("it has no deals")
        for start in range(0, packed.shape[1], _CHECKED_AT_ONCE):
            _check(unpack(packed[:, start : start + _CHECKED_AT_ONCE]), start)
    return packed


@lru_cache(1)
def read_auctions(path: Path) -> list[Record]:
    """From PBN, whose boards without an auction are passed over, or from OpenSpiel's text."""
    with _reading(path):
        readings = _pbn_records if path.suffix.lower() == ".pbn" else _text_records
        return _usable(path, readings, "auctions")


def _usable(path: Path, readings: Callable[[str], Readings[Item]], what: str) -> list[Item]:
    """Those of a text file's boards that can be read. The others are counted in one warning."""
    # Players' names are often in Latin-1, and nothing that is needed has such letters.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    items, skipped, first = [], 0, ""
    for place, read in readings(text):
        try:
            items.append(read())
        except Flaw as flaw:
            skipped, first = skipped + 1, first or f"{place}: {flaw}"
    if not items:
        if "\0" in text or ("\ufffd" in text and not first):
            raise not_utf8(path)
        raise Flaw(first or f"it has no {what}")
    if skipped:
        counts = f"{skipped:,} of its {skipped + len(items):,} {what}"
        warn_about_input(f"{path}: {counts} cannot be used, and are skipped. The first is {first}.")
    return items


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > LARGEST_FILE_MB * 2**20:
            raise Flaw(f"it is larger than the limit of {LARGEST_FILE_MB} MB")
        yield
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check the name.") from error
    except Flaw as flaw:
        raise SetupError(f"{path}: {flaw}. Mend the file, or name another.") from flaw


def _check(deals: Deals, start: int) -> None:
    counts = np.stack([(deals.owners == seat).sum(1) for seat in range(4)], 1)
    for board, seat in np.argwhere(counts != 13)[:1]:
        raise Flaw(f"board {start + board + 1}: {SEATS[seat]} has {counts[board, seat]} cards")
    _check_tables(deals.tricks.reshape(-1, 20), start)


def _check_tables(tricks: np.ndarray, start: int = 0) -> None:
    # Someone can always take a trick in some strain.
    for board in np.flatnonzero(((tricks < 0) | (tricks > 13)).any(1) | ~tricks.any(1))[:1]:
        raise Flaw(f"board {start + board + 1}: it has no table of 0 to 13 tricks")


def _pgx_deals(path: Path) -> np.ndarray:
    try:
        packed = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise Flaw(f"it is cut short or is not an array of numbers ({error})") from error
    if packed.dtype.kind not in "iu" or packed.ndim != 3 or packed.shape[::2] != (2, 4):
        raise Flaw(f"it holds {packed.dtype} {packed.shape}, and not integers (2, deals, 4)")
    return np.array(packed, np.int32)


def _pickled_deals(path: Path) -> np.ndarray:
    cards, tricks = read_arrays(path, {"cards": 52, "ddts": 20})
    if len(cards) != len(tricks):
        raise Flaw(f"it has {len(cards)} deals and {len(tricks)} tables")
    for board in np.flatnonzero((np.sort(cards) != np.arange(52)).any(1))[:1]:
        try:
            owners_of([cards[board, seat::4].tolist() for seat in range(4)])
        except Flaw as flaw:
            raise Flaw(f"board {board + 1}: {flaw}") from flaw
    _check_tables(tricks)
    return pack(Deals(cards.argsort() % 4, tricks.reshape(-1, 5, 4)))


def _pbn_deals(path: Path) -> np.ndarray:
    owners, tricks = zip(*dict(_usable(path, _pbn_tables, "deals")).items(), strict=True)
    return pack(Deals(np.frombuffer(b"".join(owners), np.int8), np.array(tricks)))


def _pbn_tables(text: str) -> Readings[tuple[bytes, np.ndarray]]:
    """A deal that was played at many tables counts once, if any of them has its tricks."""
    deals: dict[str, list[pbn.Board]] = {}
    for board in pbn.boards(text):
        deals.setdefault(board.tags.get("deal", board.place), []).append(board)
    for played in deals.values():
        yield played[0].place, partial(_any_table, played)


def _any_table(played: list[pbn.Board]) -> tuple[bytes, np.ndarray]:
    owners = played[0].owners().tobytes()
    for board in played[1:]:
        with suppress(Flaw):
            return owners, board.tricks()
    return owners, played[0].tricks()


def _pbn_records(text: str) -> Readings[Record]:
    for board in pbn.boards(text):
        if board.auction_words():
            yield board.place, partial(_pbn_record, board)


def _pbn_record(board: pbn.Board) -> Record:
    return _record(board.owners(), board.dealer(), board.vulnerable(), board.calls())


def _text_records(text: str) -> Readings[Record]:
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.split():
            yield f"line {number}", partial(_text_record, words)


def _text_record(words: list[str]) -> Record:
    """The cards as dealt, the calls plus 52, and perhaps the cards as played."""
    if not all(word.isdecimal() and len(word) < 9 for word in words):
        raise Flaw("it is not whole numbers separated by spaces")
    numbers = [int(word) for word in words]
    calls = [each - _CALL_OFFSET for each in numbers[52:] if each >= _CALL_OFFSET]
    return _record(owners_of([numbers[seat:52:4] for seat in range(4)]), 0, 0, calls)


def _record(owners: np.ndarray, dealer: int, vulnerable: int, calls: list[int]) -> Record:
    if max(calls, default=0) >= len(CALLS):
        raise Flaw(f"{max(calls) + _CALL_OFFSET} is not a call")
    fault = first_fault(np.array(calls, np.int8))
    if fault == len(calls):
        raise Flaw("the auction stops before its end")
    if fault >= 0:
        raise Flaw(f"call {fault + 1} of the auction, {CALLS[calls[fault]]}, is illegal")
    return Record(owners, dealer, vulnerable, np.array(calls, np.int8))
