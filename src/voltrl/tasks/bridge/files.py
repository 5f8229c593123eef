"""Reading deals and auctions from users' files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np

from voltrl.migrations import current_format
from voltrl.settings import SetupError
from voltrl.tasks.bridge import pbn
from voltrl.tasks.bridge.auction import first_fault
from voltrl.tasks.bridge.notation import CALLS, SEATS, Deals, Flaw, owners_of, pack, unpack
from voltrl.tasks.bridge.pickles import read_arrays
from voltrl.utils.reading import file_digest, read_text, upgraded

LARGEST_FILE_MB = 512
_CHECKED_AT_ONCE = 2**16
_CALL_OFFSET = 52
_FLAWS_NAMED = 3
_MOST_FREAKS = 0.01
_LONGEST_FOOTER = 256
UNSAID = -1

Item = TypeVar("Item")
Readings = Iterator[tuple[str, Callable[[], Item]]]
"""Each board's place in a file, and what reads it."""


class Record(NamedTuple):
    """An auction as it was bid."""

    owners: np.ndarray
    dealer: int
    vulnerable: int
    calls: np.ndarray


class Boards(NamedTuple):
    packed: np.ndarray
    """[2, boards, 4]: checked deals, packed as Pgx has them, which takes 32 bytes for each."""
    conditions: np.ndarray
    """[boards, 2]: the dealer and the vulnerability, each `UNSAID` if the file does not give it."""


def read_boards(path: Path) -> Boards:
    if path.suffix.lower() not in (".npy", ".pbn", ".pkl"):
        raise SetupError(f"{path} is not a file of deals. Name a .npy, .pbn or .pkl file.")
    with _reading(path):
        return _boards(path, file_digest(path))


def read_deals(path: Path) -> np.ndarray:
    return read_boards(path).packed


def write_deals(file: IO[bytes], packed: np.ndarray) -> None:
    """Pgx's array. The format's number follows it, where `np.load` does not look."""
    np.save(file, packed)
    file.write(json.dumps({"format": current_format("deals")}).encode())


def read_auctions(path: Path) -> list[Record]:
    """From PBN, whose boards without an auction are passed over, or from OpenSpiel's text."""
    with _reading(path):
        return _auctions(path, file_digest(path))


@lru_cache(4)
def _boards(path: Path, digest: str) -> Boards:
    """The digest keeps the cache from outliving a change to the file."""
    if path.suffix.lower() == ".pbn":
        return _pbn_boards(path)
    packed = _pgx_deals(path) if path.suffix.lower() == ".npy" else _pickled_deals(path)
    if not packed.shape[1]:
        raise Flaw("it has no deals")
    for start in range(0, packed.shape[1], _CHECKED_AT_ONCE):
        _check(unpack(packed[:, start : start + _CHECKED_AT_ONCE]), start)
    return Boards(packed, np.broadcast_to(np.int8(UNSAID), (packed.shape[1], 2)))


@lru_cache(1)
def _auctions(path: Path, digest: str) -> list[Record]:
    readings = _pbn_records if path.suffix.lower() == ".pbn" else _text_records
    return _read_all(readings(read_text(path)), "auctions")


def _read_all(readings: Readings[Item], what: str) -> list[Item]:
    """Every board, or a flaw that names the first few that cannot be used."""
    items, flaws = [], []
    for place, read in readings:
        try:
            items.append(read())
        except Flaw as flaw:
            flaws.append(f"{place}: {flaw}")
    if flaws:
        more = len(flaws) - _FLAWS_NAMED
        raise Flaw("; ".join(flaws[:_FLAWS_NAMED] + [f"{more:,} more are faulty"] * (more > 0)))
    if not items:
        raise Flaw(f"it has no {what}")
    return items


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > LARGEST_FILE_MB * 2**20:
            raise Flaw(f"it is larger than the limit of {LARGEST_FILE_MB} MB")
        if not path.is_file():
            raise Flaw("it is not a plain file")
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
    with path.open("rb") as file:
        file.seek(packed.offset + packed.nbytes)
        _check_footer(file.read(_LONGEST_FOOTER), path)
    for part, bits in zip(packed, (26, 20), strict=True):
        for board in np.flatnonzero(((part < 0) | (part >= np.int64(2**bits))).any(1))[:1]:
            raise Flaw(f"board {board + 1}: a number is outside the range of Pgx's layout")
    return np.array(packed, np.int32)


def _check_footer(footer: bytes, path: Path) -> None:
    """A file that Pgx has written has none."""
    found: object = None if footer else {}
    with suppress(ValueError):
        found = json.loads(footer)
    if not isinstance(found, dict):
        raise Flaw("it has more data after its array, as if two files had been joined")
    upgraded("deals", found, path)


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


def _pbn_boards(path: Path) -> Boards:
    """A board that was played at many tables counts once, and any of them may have its tricks."""
    written = list(pbn.boards(read_text(path)))
    headings = _read_all(((x.place, partial(_heading, x)) for x in written), "deals")
    deals: dict[bytes, list[tuple[pbn.Board, tuple[int, int]]]] = {}
    for board, (owners, conditions) in zip(written, headings, strict=True):
        deals.setdefault(owners, []).append((board, conditions))
    played = [[board for board, _ in each] for each in deals.values()]
    tables = _read_all(((x[0].place, partial(_agreed_table, x)) for x in played), "deals")
    _require_solved([each[0].place for each in played], tables)
    rows = [
        (np.frombuffer(owners, np.int8), table, conditions)
        for (owners, each), table in zip(deals.items(), tables, strict=True)
        for conditions in _distinct([conditions for _, conditions in each])
    ]
    cards, tricks, said = map(np.array, zip(*rows, strict=True))
    return Boards(pack(Deals(cards, tricks)), said)


def _heading(board: pbn.Board) -> tuple[bytes, tuple[int, int]]:
    owners = board.owners().tobytes()
    dealer, vulnerable = (UNSAID if x is None else x for x in (board.dealer(), board.vulnerable()))
    return owners, (dealer, vulnerable)


def _distinct(conditions: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Of one deal. A table that says less than another is not a board of its own."""
    vaguer = {
        x for d, v in conditions for x in {(d, UNSAID), (UNSAID, v), (UNSAID,) * 2} - {(d, v)}
    }
    return [each for each in dict.fromkeys(conditions) if each not in vaguer]


def _agreed_table(played: list[pbn.Board]) -> np.ndarray:
    found = [(table, board.line) for board in played for table in board.tables()]
    if not found:
        raise Flaw("it has no table: no whole DoubleDummyTricks or OptimumResultTable")
    found = [each for each in found if not pbn.lists_only_contracts(each[0])] or found
    for table, line in found:
        if not np.array_equal(table, found[0][0]):
            raise Flaw(f"its deal has two tables of tricks that differ, one at line {line}")
    return found[0][0]


def _require_solved(places: list[str], tables: list[np.ndarray]) -> None:
    """A table that seems to list only contracts is believed only among many that do not."""
    odd = [pair for pair in zip(places, tables, strict=True) if pbn.lists_only_contracts(pair[1])]
    for place, table in odd:
        if len(odd) > _MOST_FREAKS * len(tables) or not pbn.may_be_a_freak(table):
            raise Flaw(
                f"{place}: its table seems to have {table.min()} for whoever makes no contract, "
                "and not their tricks"
            )


def _pbn_records(text: str) -> Readings[Record]:
    for board in pbn.boards(text):
        if board.auction_words():
            yield board.place, partial(_pbn_record, board)


def _pbn_record(board: pbn.Board) -> Record:
    return _record(board.owners(), board.first_caller(), board.vulnerable() or 0, board.calls())


def _text_records(text: str) -> Readings[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if words := line.split():
            yield f"line {number}", partial(_text_record, words)


def _text_record(words: list[str]) -> Record:
    """The cards as dealt, the calls plus 52, and perhaps the cards as played."""
    if not all(word.isdecimal() and len(word) < 9 for word in words):
        raise Flaw("it is not whole numbers separated by spaces")
    numbers = [int(word) for word in words]
    calls = [each - _CALL_OFFSET for each in takewhile(_CALL_OFFSET.__le__, numbers[52:])]
    if max(numbers[52 + len(calls) :], default=0) >= _CALL_OFFSET:
        raise Flaw("a call comes after a card has been played")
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
