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
    r"|\[[ \t]*(?P<malformed>\w+).*|(?P<comment>\{[^{}]*\})"
    # A comment that was left open must not run on into the next board.
    r'|(?P<open>\{(?:(?!\[[ \t]*\w+[ \t]*")[^}])*+\}?)'
    r"|;.*|^%.*|(?P<blank>\n[ \t]*(?=\n))|(?P<word>[^\s\[{;]+)",
    re.MULTILINE,
)
_ANNOTATION = re.compile(r"=\d+=?|\$\d+|[!?*+\x1a]|^-+$")
_DEAL_TAG = re.compile(r'\[[ \t]*deal[ \t]*"', re.IGNORECASE)
_VULNERABLE = {"none": 0, "love": 0, "ns": 1, "ew": 2, "all": 3, "both": 3}
_SAME_AT_EVERY_TABLE = ("board", "dealer", "vulnerable", "deal")
_FEWEST_FOR_A_CONTRACT = 7
_TABLE_ORDER = [(strain, seat) for seat, strain in product((0, 2, 1, 3), (4, 3, 2, 1, 0))]


@dataclass
class Board:
    """Tags are in lower case. A tag's section is the words that follow it."""

    line: int
    tags: dict[str, str] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)
    may_inherit: bool = True

    @property
    def place(self) -> str:
        return f"board {self.tags.get('board', '?')[:20]} at line {self.line}"

    def auction_words(self) -> list[str]:
        """Without their annotations."""
        words = (_ANNOTATION.sub("", word) for word in self.sections.get("auction", []))
        return [word for word in words if word]

    def owners(self) -> np.ndarray:
        if "deal" not in self.tags:
            raise Flaw("it has no Deal tag")
        return notation.parse_deal(self.tags["deal"])

    def dealer(self) -> int:
        first = notation.seat_number(self.tags.get("auction") or self.tags.get("dealer", ""))
        # An auction may begin at another seat, with a hyphen for each before the dealer's.
        skipped = len([*takewhile("-".__eq__, self.sections.get("auction", []))])
        dealer, named = (first + skipped) % 4, self.tags.get("dealer", "").strip("?")
        if named and notation.seat_number(named) != dealer:
            raise Flaw(f"the dealer is {named}, but {notation.SEATS[dealer]} calls first")
        return dealer

    def vulnerable(self) -> int:
        name = self.tags.get("vulnerable", "").replace("-", "") or "none"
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
        if _lists_only_contracts(tricks):
            raise Flaw(f"its table seems to have {tricks.min()} for whoever makes no contract")
        return tricks

    def calls(self) -> list[int]:
        calls: list[int] = []
        for word in self.auction_words():
            if word == "{":
                raise Flaw("a comment in its auction opens with { and is not closed")
            if word.upper() == "AP":
                while len(calls) < 4 or any(calls[-3:]):
                    calls.append(PASS)
            else:
                calls.append(notation.call_number(word))
        return calls


def boards(text: str) -> Iterator[Board]:
    """Those with a deal or an auction. A second table may leave out what the first has given."""
    first: dict[str, str] = {}
    for board in _as_written(text):
        tags = board.tags
        if tags.get("deal") or board.sections.get("auction"):
            same = all(tags.get(tag) in (None, first.get(tag)) for tag in _SAME_AT_EVERY_TABLE)
            board.tags = (first if same and board.may_inherit else {}) | tags
            first = {tag: board.tags[tag] for tag in _SAME_AT_EVERY_TABLE if tag in board.tags}
            yield board
        else:
            first = {}


def _as_written(text: str) -> Iterator[Board]:
    """One begins where a tag comes again after a blank line or after the deal, so that neither
    extra blank lines nor missing ones matter.
    """
    board, words = Board(1), []
    before: dict[str, str] = {}
    heading = {"board", "dealer", "vulnerable"}
    line, counted, after_blank = 1, 0, False
    for token in _TOKEN.finditer(text):
        after_blank |= token["blank"] is not None
        if token["word"]:
            words.append(token["word"])
        elif token["open"] and (token["open"].endswith("}") or not words):
            # It may have swallowed calls: those up to a later comment's brace, or all of them.
            words.append("{")
        elif token["comment"] and "deal" in board.tags and _DEAL_TAG.search(token["comment"]):
            # It may be an open one that a stray brace has closed, in the midst of another board.
            yield board
            board, words = Board(line, may_inherit=False), []
        if not (tag := (token["tag"] or token["malformed"] or "").lower()):
            continue
        value = token["value"].strip() if token["tag"] else token[0]
        again = tag in board.tags and (
            after_blank or not {"deal", "auction"}.isdisjoint(board.tags)
        )
        # A second table may lack the very tag with which the next board begins.
        lacked = "auction" in board.tags and tag in heading and (after_blank or tag == "board")
        if tag != "note" and (again or lacked):
            yield board
            before, board = before | board.tags, Board(line)
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        board.line = board.line if board.tags else line
        if tag == "auction":
            heading.update(board.tags)
        board.tags[tag] = before.get(tag, "") if value == "#" else value
        board.sections[tag] = words = []
        after_blank = False
    yield board


def _lists_only_contracts(tricks: np.ndarray) -> bool:
    """Some hand records write 0 or 1 for any number of tricks that is too few for a contract.

    A true table is mistaken for one of those only if it is a freak, which costs less than the
    other mistake.
    """
    too_few = tricks[tricks < _FEWEST_FOR_A_CONTRACT]
    both_sides = tricks[:4, ::2].max(1) + tricks[:4, 1::2].max(1)
    return len(too_few) > 0 and too_few.max() <= 1 and both_sides.min() < 13
