"""A parser of Portable Bridge Notation (PBN), for its deals, double-dummy tables and auctions.

A board needs a `Deal`, and to be played also `DoubleDummyTricks` or `OptimumResultTable`. A
repeated board counts once. Evaluation obeys its `Dealer` and `Vulnerable`, and training does not.

- A second table may leave out those three tags of the board just before it.
- A value of `#` repeats the tag's last one. After `##`, boards that lack the tag repeat it too.
- One hand may be written as `-`, and then has the remaining cards.
- A comment without its closing brace ends at the next tag. One that hides a board's tags or auction
  is refused, since a stray brace may have closed it. To leave a board out, begin its lines with
  `;`.
- Some records write 0 or 1 for every declarer who makes no contract, which does not say how far it
  goes down. Such a file is refused. About one true table in 6,000 looks the same, and is accepted
  if at most 1% of the file's tables do.
"""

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
_NEEDED_TAG = re.compile(
    r'\[[ \t]*(deal(?=[ \t]*"[ \t]*(?:[NESW]:|#))|dealer|vulnerable|auction|doubledummytricks'
    r'|optimumresulttable)[ \t]*"',
    re.IGNORECASE,
)
_TABLE_TAGS = {"doubledummytricks", "optimumresulttable"}
_VULNERABLE = {"none": 0, "love": 0, "ns": 1, "ew": 2, "all": 3, "both": 3}
_SAME_AT_EVERY_TABLE = ("board", "dealer", "vulnerable", "deal")
_FEWEST_FOR_A_CONTRACT = 7
# The lowest `_least_of_both_sides` of a true table that looks as if it listed only contracts.
_FEWEST_IN_A_FREAK = 9
_TABLE_ORDER = [(strain, seat) for seat, strain in product((0, 2, 1, 3), (4, 3, 2, 1, 0))]


@dataclass
class Board:
    """One board of a file. Tags are in lower case, and a tag's section is the words after it."""

    line: int
    tags: dict[str, str] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return f"board {self.tags.get('board', '?')[:20]} at line {self.line}"

    @property
    def has_table(self) -> bool:
        return any(self.tags.get(tag) for tag in _TABLE_TAGS)

    def auction_words(self) -> list[str]:
        """The words of the auction, without their annotations."""
        words = (_ANNOTATION.sub("", word) for word in self.sections.get("auction", []))
        return [word for word in words if word]

    def owners(self) -> np.ndarray:
        if "deal" not in self.tags:
            raise Flaw("it has no Deal tag")
        return notation.parse_deal(self.tags["deal"])

    def dealer(self) -> int | None:
        """The dealer's seat, or None if the board does not say."""
        named = self.tags.get("dealer", "").strip("?")
        return notation.seat_number(named) if named else None

    def first_caller(self) -> int:
        first = notation.seat_number(self.tags.get("auction") or self.tags.get("dealer", ""))
        # An auction may begin at another seat, with a hyphen for each before the dealer's.
        skipped = len([*takewhile("-".__eq__, self.sections.get("auction", []))])
        caller = (first + skipped) % 4
        if self.dealer() not in (None, caller):
            raise Flaw(
                f"the dealer is {self.tags['dealer']}, but {notation.SEATS[caller]} calls first"
            )
        return caller

    def vulnerable(self) -> int | None:
        """The vulnerability's index, or None if the board does not say."""
        if not (written := self.tags.get("vulnerable", "").strip("?")):
            return None
        if (name := written.lower().replace("-", "") or "none") not in _VULNERABLE:
            raise Flaw(f"{written[:20]!r} is not a vulnerability")
        return _VULNERABLE[name]

    def tables(self) -> list[np.ndarray]:
        """The complete tables of tricks [5, 4], of the two tags that may hold one."""
        short, long = np.full((2, 5, 4), -1)
        if re.fullmatch("[0-9a-d]{20}", digits := self.tags.get("doubledummytricks", "").lower()):
            for cell, digit in zip(_TABLE_ORDER, digits, strict=True):
                short[cell] = int(digit, 16)
        rows = " ".join(self.sections.get("optimumresulttable", [])).upper()
        for seat, strain, taken in re.findall(r"\b([NESW]) (NT?|[CDHS]) (\d\d?)\b", rows):
            long["CDHSN".index(strain[0]), notation.seat_number(seat)] = int(taken)
        return [table for table in (short, long) if table.min() >= 0 and 0 < table.max() <= 13]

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
    """The boards that have a deal, a table or an auction, with inherited tags filled in.

    A second table may leave out what the first has given, and any board a tag that had `##`.
    """
    first: dict[str, str] = {}
    lasting: dict[str, str] = {}
    for board in _as_written(text):
        for tag, value in board.tags.items():
            if value.startswith("##") or tag in lasting:
                lasting[tag] = board.tags[tag] = value.removeprefix("##").strip()
        tags = board.tags
        if tags.get("deal") or board.has_table or board.sections.get("auction"):
            same = all(tags.get(tag) in (None, first.get(tag)) for tag in _SAME_AT_EVERY_TABLE)
            board.tags = lasting | (first if same else {}) | tags
            first = {tag: board.tags[tag] for tag in _SAME_AT_EVERY_TABLE if tag in board.tags}
            yield board
        else:
            first = {}


def _as_written(text: str) -> Iterator[Board]:
    """Split a file into boards, each with only its own tags.

    A board begins where a tag comes again after a blank line or after the deal, so neither extra
    blank lines nor missing ones matter.
    """
    board, words = Board(1), []
    before: dict[str, str] = {}
    heading = {"board", "dealer", "vulnerable"}
    line, counted, after_blank = 1, 0, False
    double_spaced = not re.search(r"\][ \t]*\n?[ \t]*\[", text)
    for token in _TOKEN.finditer(text):
        line, counted = line + text.count("\n", counted, token.start()), token.start()
        after_blank |= token["blank"] is not None
        if token["word"]:
            words.append(token["word"])
        elif token["open"] and (token["open"].endswith("}") or not words):
            # The open comment may have swallowed calls: those up to a later brace, or all of them.
            words.append("{")
        elif token["comment"] and (hidden := _NEEDED_TAG.search(token["comment"])):
            # This may be a comment that was left open, and that a stray brace has closed.
            raise Flaw(
                f"the comment from the {{ at line {line} to the }} at line "
                f"{line + token[0].count(chr(10))} hides a {hidden[1]} tag"
            )
        if not (tag := (token["tag"] or token["malformed"] or "").lower()):
            continue
        value = token["value"].strip() if token["tag"] else token[0]
        again = tag in board.tags and (
            after_blank or not {"deal", "auction"}.isdisjoint(board.tags)
        )
        # A board may lack the very tag with which the next one begins.
        if "auction" in board.tags:
            lacked = tag in heading and (after_blank or tag == "board")
        else:
            whole = "deal" in board.tags and board.has_table
            lacked = tag in heading and after_blank and whole and not double_spaced
        if tag != "note" and (again or lacked):
            yield board
            before, board = before | board.tags, Board(line)
        board.line = board.line if board.tags else line
        if tag == "auction":
            heading.update(board.tags)
        board.tags[tag] = before.get(tag, "") if value in ("#", "##") else value
        board.sections[tag] = words = []
        after_blank = False
    yield board


def lists_only_contracts(tricks: np.ndarray) -> bool:
    """Whether a table seems to have 0 or 1 wherever the tricks are too few for a contract.

    Some hand records are written so. About one true table in 6,000 looks the same.
    """
    too_few = tricks[tricks < _FEWEST_FOR_A_CONTRACT]
    return len(too_few) > 0 and too_few.max() <= 1 and _least_of_both_sides(tricks) < 13


def may_be_a_freak(tricks: np.ndarray) -> bool:
    """Whether a table that seems to list only contracts could be a true one."""
    return _least_of_both_sides(tricks) >= _FEWEST_IN_A_FREAK


def _least_of_both_sides(tricks: np.ndarray) -> int:
    """The lowest sum, over the four suits, of the tricks that the two sides take as declarer."""
    return int((tricks[:4, ::2].max(1) + tricks[:4, 1::2].max(1)).min())
