"""Portable Bridge Notation, as far as deals, tables and auctions go."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product, takewhile

import numpy as np

from voltrl.tasks.bridge import notation
from voltrl.tasks.bridge.notation import PASS, Flaw

# Tags and comments are found in one pass, since each may hold the other's marks.
_TOKEN = re.compile(
    r'\[[ \t]*(?P<tag>\w+)[ \t]*"(?P<value>(?:[^"\\\n]|\\.)*)"[ \t]*\]'
    r"|\{[^}]*\}?|;.*|^%.*|(?P<blank>\n[ \t]*(?=\n))|(?P<word>[^\s\[{;]+)",
    re.MULTILINE,
)
_ANNOTATION = re.compile(r"=\d+=|\$\d+|[!?*+]|^-$")
_VULNERABLE = {"none": 0, "love": 0, "-": 0, "ns": 1, "ew": 2, "all": 3, "both": 3}
_TABLE_ORDER = [(strain, seat) for seat, strain in product((0, 2, 1, 3), (4, 3, 2, 1, 0))]


@dataclass
class Board:
    """Tags are in lower case. A tag's section is the words that follow it."""

    line: int
    tags: dict[str, str] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return f"board {self.tags.get('board', '?')[:20]} at line {self.line}"

    def owners(self) -> np.ndarray:
        return notation.parse_deal(self.tags.get("deal", ""))

    def dealer(self) -> int:
        first = notation.seat_number(self.tags.get("auction") or self.tags.get("dealer", ""))
        # An auction may begin at another seat, with a hyphen for each before the dealer's.
        skipped = len([*takewhile("-".__eq__, self.sections.get("auction", []))])
        dealer, named = (first + skipped) % 4, self.tags.get("dealer", "").strip("?")
        if named and notation.seat_number(named) != dealer:
            raise Flaw(f"the dealer is {named}, but {notation.SEATS[dealer]} calls first")
        return dealer

    def vulnerable(self) -> int:
        name = self.tags.get("vulnerable") or "none"
        if name.lower() not in _VULNERABLE:
            raise Flaw(f"{name[:20]!r} is not a vulnerability")
        return _VULNERABLE[name.lower()]

    def tricks(self) -> np.ndarray:
        tricks, digits = np.full((5, 4), -1), self.tags.get("doubledummytricks", "").lower()
        if re.fullmatch("[0-9a-d]{20}", digits):
            for cell, digit in zip(_TABLE_ORDER, digits, strict=True):
                tricks[cell] = int(digit, 16)
        else:
            rows = " ".join(self.sections.get("optimumresulttable", [])).upper()
            for seat, strain, taken in re.findall(r"\b([NESW]) (NT?|[CDHS]) (\d\d?)\b", rows):
                tricks["CDHSN".index(strain[0]), notation.seat_number(seat)] = int(taken)
        if tricks.min() < 0 or not 0 < tricks.max() <= 13:
            raise Flaw("it has no table: no whole DoubleDummyTricks or OptimumResultTable")
        return tricks

    def calls(self) -> list[int]:
        calls: list[int] = []
        words = (_ANNOTATION.sub("", word) for word in self.sections.get("auction", []))
        for word in filter(None, words):
            if word.upper() == "AP":
                calls.append(PASS)
                while len(calls) < 4 or any(calls[-3:]):
                    calls.append(PASS)
            else:
                calls.append(notation.call_number(word))
        return calls


def boards(text: str) -> Iterator[Board]:
    """Those with a deal or an auction.

    One begins where a tag comes again after a blank line or after the deal, so that neither extra
    blank lines nor missing ones matter.
    """
    board, words = Board(1), []
    before: dict[str, str] = {}
    line, counted, after_blank = 1, 0, False
    for token in _TOKEN.finditer(text):
        after_blank |= token["blank"] is not None
        if token["word"]:
            words.append(token["word"])
        if not token["tag"]:
            continue
        tag, value = token["tag"].lower(), token["value"].strip()
        if tag in board.tags and tag != "note" and (after_blank or "deal" in board.tags):
            yield from _if_any(board)
            before, board = before | board.tags, Board(line)
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        board.line = board.line if board.tags else line
        board.tags[tag] = before.get(tag, "") if value == "#" else value
        board.sections[tag] = words = []
        after_blank = False
    yield from _if_any(board)


def _if_any(board: Board) -> Iterator[Board]:
    if board.tags.get("deal") or board.sections.get("auction"):
        yield board
