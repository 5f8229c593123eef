"""Reading deals and auctions from users' files: Pgx's arrays, pickles, PBN and OpenSpiel's text.

- An .npy file is Pgx's int32 array [2, deals, 4]. Its first part has a number for each suit, from
  spades down, whose base-4 digits are the owners of A, 2, ..., K. Its second has one for each
  declarer, from North, whose base-16 digits are the tricks in C, D, H, S and NT. `voltrl bridge
  deal` writes {"format": 1} after the array, where `numpy.load` does not look.
- A .pkl file is a dict of two integer arrays. In `cards` [deals, 52], the card at index i goes to
  seat i mod 4. `ddts` [deals, 20] has the tricks at index 4 * strain + seat. Nothing that the
  pickle names is imported or run.
- A line of OpenSpiel's text has the 52 cards as they were dealt, then the calls with 52 added to
  each, and then any cards that were played. North deals, and nobody is vulnerable.

A card is 4 * rank + suit, with the two as rank 0 and the suits in the order C, D, H, S.
"""

import json
import operator
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from voltrl.migrations import current_format
from voltrl.settings import SetupError
from voltrl.tasks.bridge import pbn
from voltrl.tasks.bridge.notation import CALLS, SEATS, Deals, Flaw, owners_of, pack, unpack
from voltrl.tasks.bridge.rules import first_fault
from voltrl.utils.reading import file_digest, read_text, upgraded

LARGEST_FILE_MB = 512
_CHECKED_AT_ONCE = 2**16
_CALL_OFFSET = 52
_FLAWS_NAMED = 3
_MOST_FREAKS = 0.01
_LONGEST_FOOTER = 256
UNSAID = -1
"""Stands for a dealer or a vulnerability that the file does not give."""

Item = TypeVar("Item")
Readings = Iterator[tuple[str, Callable[[], Item]]]
"""For each board of a file: where it is, and a function that reads it."""


class Record(NamedTuple):
    """An auction as it was bid."""

    owners: np.ndarray
    dealer: int
    vulnerable: int
    calls: np.ndarray


class Boards(NamedTuple):
    """Solved deals, with the conditions under which they are bid."""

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
    """A file's deals, packed as Pgx has them."""
    return read_boards(path).packed


def write_deals(file: IO[bytes], packed: np.ndarray) -> None:
    """Write Pgx's array, followed by the format's number where `np.load` does not look."""
    np.save(file, packed)
    file.write(json.dumps({"format": current_format("deals")}).encode())


def read_auctions(path: Path) -> list[Record]:
    """The auctions in OpenSpiel's text, or in PBN, whose boards without one are skipped."""
    with _reading(path):
        return _auctions(path, file_digest(path))


@lru_cache(4)
def _boards(path: Path, digest: str) -> Boards:
    """A file's boards. The digest is an argument so that the cache notices a changed file."""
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
    """Read every board, or raise a `Flaw` that names the first few faulty ones."""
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
    """Check a file's size, and turn the errors in reading it into a `SetupError` that names it."""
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
    """Check the format's number after the array. A file that Pgx has written has none."""
    found: object = None if footer else {}
    with suppress(ValueError):
        found = json.loads(footer)
    if not isinstance(found, dict):
        raise Flaw("it has more data after its array, as if two files had been joined")
    upgraded("deals", found, path)


def _pickled_deals(path: Path) -> np.ndarray:
    cards, tricks = _read_arrays(path, {"cards": 52, "ddts": 20})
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
    """A PBN file's boards. One that was played at many tables counts once."""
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
    """A board's deal as bytes, and its dealer and vulnerability."""
    owners = board.owners().tobytes()
    dealer, vulnerable = (UNSAID if x is None else x for x in (board.dealer(), board.vulnerable()))
    return owners, (dealer, vulnerable)


def _distinct(conditions: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """One deal's different conditions, without any that only say less than another."""
    vaguer = {
        x for d, v in conditions for x in {(d, UNSAID), (UNSAID, v), (UNSAID,) * 2} - {(d, v)}
    }
    return [each for each in dict.fromkeys(conditions) if each not in vaguer]


def _agreed_table(played: list[pbn.Board]) -> np.ndarray:
    """The table of tricks of one deal, on which all the boards that give one must agree."""
    found = [(table, board.line) for board in played for table in board.tables()]
    if not found:
        raise Flaw("it has no table: no whole DoubleDummyTricks or OptimumResultTable")
    found = [each for each in found if not pbn.lists_only_contracts(each[0])] or found
    for table, line in found:
        if not np.array_equal(table, found[0][0]):
            raise Flaw(f"its deal has two tables of tricks that differ, one at line {line}")
    return found[0][0]


def _require_solved(places: list[str], tables: list[np.ndarray]) -> None:
    """Refuse tables that seem to list only contracts, unless they are rare and could be true."""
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
    """Read OpenSpiel's line: the cards dealt, the calls plus 52, and any cards played."""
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


# Integer arrays from a pickled dict, without running anything that the file names


class _Stub:
    """Stands in for every class and function that a pickle names, and keeps what it is given."""

    arguments: tuple = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # A new class each time, since a pickle may also set attributes on it.
        return type("Stub", (_Stub,), {})


def _read_arrays(path: Path, widths: dict[str, int]) -> list[np.ndarray]:
    """The arrays under these keys of a pickled dict, each as [rows, its width]."""
    try:
        with path.open("rb") as file:
            tree = _InertUnpickler(file, encoding="latin1").load()
            more = file.read(1)
    except OSError:
        raise
    except Exception as error:  # The unpickler raises a dozen kinds on bytes that are not its own.
        raise Flaw(f"it is cut short or is not a pickle ({type(error).__name__})") from error
    if more:
        raise Flaw("it has more data after its dict, as if two files had been joined")
    arrays = []
    for key, width in widths.items():
        try:
            entry = tree[key]
            array = _stacked(entry, width) if type(entry) is list else _rebuilt(entry)
            fits = array.dtype.kind in "iu" and array.shape[1:] == (width,)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            fits = False
        if not fits:
            raise Flaw(f"it is not a dict with `{key}` as integers of shape (deals, {width})")
        arrays.append(array)
    return arrays


def _stacked(rows: list[Any], width: int) -> np.ndarray:
    """Stack a list of rows. Each is checked first, since a small pickle can repeat a huge one."""
    return np.array([_rebuilt(row).reshape(width) for row in rows])


def _rebuilt(entry: Any) -> np.ndarray:
    """An array from a flat list, or from the stubs of either way in which NumPy pickles one."""
    if type(entry) is list:
        return np.fromiter(map(operator.index, entry), np.int64)
    if entry.state is None:
        content, kind, shape, order = entry.arguments[:4]
    else:
        _, shape, kind, fortran, content = entry.state
        order = "F" if fortran else "C"
    # The oldest protocols spell bytes as text.
    content = content.arguments[0] if isinstance(content, _Stub) else content
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, kind.state[1] + kind.arguments[0]).reshape(shape, order=order)
