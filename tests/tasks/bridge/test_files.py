import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from harness import shared_file
from hypothesis import given, strategies as st
from tiny_bridge import DEAL, DIGITS, TRICKS, pbn, write

from voltrl.cli import main
from voltrl.settings import SetupError
from voltrl.tasks.bridge import files
from voltrl.tasks.bridge.env import SHIPPED
from voltrl.tasks.bridge.files import UNSAID, read_auctions, read_boards, read_deals
from voltrl.tasks.bridge.notation import CALLS, Deals, format_deal, pack, parse_deal, unpack
from voltrl.tasks.bridge.pbn import lists_only_contracts

# Position i goes to seat i mod 4, and North has the spades.
CARDS = np.array([[4 * rank + 3 - seat for rank in range(13) for seat in range(4)]])
TABLE = np.reshape(TRICKS, (1, 20))


def assert_is_the_deal(path):
    owners, tricks = unpack(read_deals(path))
    assert ([*map(format_deal, owners)], tricks.tolist()) == ([DEAL], [TRICKS])


def named(record):
    return " ".join(CALLS[call] for call in record.calls)


def test_pgxs_layout_by_its_documented_row():
    packed = [[[39187930, 17413072, 36052611, 14888929]], [[703082, 205426, 703338, 205426]]]
    owners, tricks = unpack(np.array(packed, np.int32))
    assert format_deal(owners[0]) == (
        "N:.KQ832.QJ62.AQ64 J985432.AJ5.74.K AKQ.64.AT953.J73 T76.T97.K8.T9852"
    )
    assert tricks[0, :, 0].tolist() == [10, 11, 10, 6, 10]


@given(st.integers(0, 2**32))
def test_a_deal_survives_every_notation(seed):
    random = np.random.default_rng(seed)
    deals = Deals(random.permutation(52)[None] % 4, random.integers(14, size=(1, 5, 4)))
    assert all(map(np.array_equal, unpack(pack(deals)), deals))
    assert np.array_equal(parse_deal(format_deal(deals.owners[0])), deals.owners[0])


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "stored", [np.array, np.ndarray.tolist, list, lambda array: array.astype(">i2")]
)
def test_pickles_of_every_protocol(protocol, stored):
    tree = {"cards": stored(CARDS), "ddts": stored(TABLE), "other": Path()}
    assert_is_the_deal(write(pickle.dumps(tree, protocol), "deals.pkl"))


def test_a_pickle_runs_nothing():
    class Touch:
        def __reduce__(self):
            return open, ("touched", "w")

    assert_is_the_deal(write(pickle.dumps({"cards": CARDS, "ddts": TABLE, "x": Touch()}), "a.pkl"))
    with pytest.raises(SetupError, match="`cards` as integers"):
        read_deals(write(pickle.dumps({"cards": Touch(), "ddts": TABLE}), "b.pkl"))
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    "text",
    [
        pbn().replace("\n", "\r\n").encode("utf-8-sig"),
        pbn().lower(),
        pbn().replace("\n", "\r"),
        pbn().replace("\n", "\n\n"),
        '% PBN 2.1\n{a\n\n[Deal "no"]}\n[West "Jörg; {x"]\n' + pbn(),
        pbn().strip() + "\n" + pbn(deal="#", digits="#"),
        pbn("E:-.AKQJ1098765432.-.- ..AKQJT98765432. ...AKQJT98765432 AKQJT98765432..."),
        pbn(DEAL.replace(" .AKQJT98765432.. ", " - ")),
        pbn(digits="").strip()
        + '\n[OptimumResultTable "Declarer;Denomination\\2R;EpisodeResult\\2R"]\n'
        + "".join(
            f"{seat} {strain:>2}\t{TRICKS[row][column]}\n"
            for row, strain in enumerate(["C", "D", "H", "S", "NT"])
            for column, seat in enumerate("NESW")
        ),
    ],
    ids=range(9),
)
def test_pbn_as_people_save_it(text):
    assert_is_the_deal(write(text, "Deals.PBN"))


def test_auctions_in_pbn():
    text = (
        pbn(auction="1N =1= x!\t{why} XX $2\nPASS 2c AP", dealer="S", vulnerable="Both")
        + pbn(board=2)
        + pbn(digits="", auction="AP", vulnerable="-")
    )
    first, second = read_auctions(write(text))
    assert (first.dealer, first.vulnerable) == (2, 3)
    assert named(first) == "1NT X XX Pass 2C Pass Pass Pass"
    assert (named(second), second.vulnerable) == ("Pass Pass Pass Pass", 0)


def test_all_pass_may_follow_the_last_pass():
    (record,) = read_auctions(write(pbn(auction="1H Pass Pass Pass AP")))
    assert named(record) == "1H Pass Pass Pass"


def test_hyphens_stand_for_the_seats_before_the_dealer():
    text = pbn(auction="- 1H AP").replace('Auction "N"', 'Auction "W"')
    (record,) = read_auctions(write(text))
    assert (record.dealer, named(record)) == (0, "1H Pass Pass Pass")
    with pytest.raises(SetupError, match="the dealer is N, but W calls first"):
        read_auctions(write(text.replace("- 1H", "1H"), "other.pbn"))


def test_auctions_in_openspiels_text():
    lines = [[*CARDS[0], 55, 52, 52, 52, *CARDS[0]], [], [*CARDS[0], 52, 52, 52, 52]]
    text = "\r\n".join(" ".join(map(str, line)) for line in lines).encode("utf-8-sig")
    records = read_auctions(write(text, "train.txt"))
    assert [*map(named, records)] == ["1C Pass Pass Pass", "Pass Pass Pass Pass"]
    assert format_deal(records[0].owners) == DEAL


def test_a_real_tournaments_file():
    path = shared_file("bridge/online_qualifier_2021.pbn")
    assert (read_deals(path).shape[1], len(read_auctions(path))) == (10, 279)


OTHER = "N:K4.Q5.9853.QJ842 QT9.KT9842.A6.97 AJ32.J.QJT72.T63 8765.A763.K4.AK5"


@pytest.mark.parametrize("bad", [{"digits": "", "auction": "1H 1C AP"}, {"deal": "N:AK"}])
def test_one_bad_board_among_good_ones_is_refused_with_its_line(bad):
    flawed = {"deal": OTHER, "auction": "1H AP", "board": 2} | bad
    path = write(pbn(auction="1S=1 AP") + pbn(**flawed))
    for read in (read_deals, read_auctions):
        with pytest.raises(SetupError, match=r"deals\.pbn: board 2 at line 9"):
            read(path)


def test_the_first_few_bad_boards_are_named_and_the_rest_counted():
    with pytest.raises(SetupError, match=r"line 1: .*line 8: .*line 15: .*; 2 more are faulty"):
        read_deals(write(pbn("N:AK") * 5))


@pytest.mark.parametrize("calls", [[52], [52, 52, 52, 52, 3, 55]])
def test_a_bad_line_of_openspiels_text_is_named(calls):
    good, bad = (" ".join(map(str, [*CARDS[0], *each])) for each in ([52] * 4, calls))
    with pytest.raises(SetupError, match=r"train\.txt: line 2"):
        read_auctions(write(f"{good}\n{bad}\n{good}", "train.txt"))


def conditions(text):
    return read_boards(write(text)).conditions.tolist()


def test_a_board_keeps_its_dealer_and_vulnerability_and_counts_once():
    bare = f'[Board "9"]\n[Deal "{DEAL}"]\n\n'
    text = pbn(dealer="E", vulnerable="All") * 2 + bare + pbn(dealer="S")
    assert conditions(text + pbn(OTHER, dealer="?", vulnerable="")) == [
        [1, 3],
        [2, 0],
        [UNSAID] * 2,
    ]


def test_a_value_with_two_hashes_lasts_for_the_boards_that_lack_its_tag():
    later = pbn(OTHER, board=2, dealer="W").replace('[Vulnerable "None"]\n', "")
    assert conditions(pbn(dealer="##E", vulnerable="##EW") + later) == [[1, 2], [3, 2]]


def test_a_tag_that_only_the_next_board_has_is_not_given_to_this_one():
    first = f'[Deal "{DEAL}"]\n[DoubleDummyTricks "{DIGITS}"]\n\n'
    assert conditions(first + pbn(OTHER, vulnerable="NS")) == [[UNSAID] * 2, [0, 1]]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (pbn() + "{ open\n" + pbn(OTHER) + "stray }\n", "{ at line 8 to the } at line 16 hides"),
        ('{ open\n[Vulnerable "All"]\n}' + pbn(), "hides a Vulnerable tag"),
        (pbn() + pbn(OTHER, board=2).replace("[Deal ", "[Dael "), "line 8: it has no Deal tag"),
        (pbn() + pbn(digits="76" * 10), "two tables of tricks that differ, one at line 8"),
        (pbn(vulnerable="Nobody"), "'Nobody' is not a vulnerability"),
    ],
    ids=range(5),
)
def test_nothing_that_a_board_says_is_lost(text, complaint):
    with pytest.raises(SetupError, match=complaint):
        read_deals(write(text))


def test_a_rewritten_file_is_read_again_whatever_its_size_and_time():
    path = write(pbn(auction="1S AP"))
    before, read = path.stat(), (read_deals(path), read_auctions(path))
    write(pbn(OTHER, auction="1H AP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.array_equal(read_deals(path), read[0])
    assert named(read_auctions(path)[0]).startswith("1H")


@pytest.mark.parametrize("mark", "01")
def test_a_table_that_only_marks_who_makes_no_contract_is_not_taken_for_tricks(mark):
    digits = "1117811178a9a11a9a11".replace("1", mark)
    with pytest.raises(SetupError, match=f"have {mark} for whoever makes no contract"):
        read_deals(write(pbn(OTHER, digits)))


def test_a_true_freak_is_kept_among_many_solved_tables():
    owners = unpack(read_deals(SHIPPED / "train.npy")[:, :100]).owners
    solved = "".join(pbn(format_deal(each), "76" * 10) for each in owners)
    assert read_deals(write(solved + pbn(OTHER, "11111" * 2 + "ccbbc" * 2))).shape[1] == 101
    with pytest.raises(SetupError, match="line 701: its table seems"):
        read_deals(write(solved + pbn(OTHER, "11111" * 2 + "77177" * 2)))


def test_such_tables_are_told_from_solved_ones():
    tables = unpack(read_deals(SHIPPED / "train.npy")).tricks
    assert np.mean([*map(lists_only_contracts, tables)]) < 0.002
    marked = np.where(tables < 7, 1, tables)
    missed = [not lists_only_contracts(table) for table in marked]
    assert np.abs(marked - tables)[missed, :4].max(initial=0) <= 2


@pytest.mark.parametrize("second", ["", '[Board "1"]\n', '[Room "Closed"]\n', f'[Deal "{DEAL}"]\n'])
@pytest.mark.parametrize("line_end", ["\n", "\n\n"])
def test_a_second_table_takes_what_it_leaves_out_from_the_first(second, line_end):
    text = pbn(auction="1S AP", dealer="W", vulnerable="EW") + f'{second}[Auction "W"]\n2S AP\n\n'
    path = write((text + pbn(OTHER, auction="3S AP", board=2, dealer="E")).replace("\n", line_end))
    found = [(format_deal(r.owners), *r[1:3], named(r)[:2]) for r in read_auctions(path)]
    assert found == [(DEAL, 3, 2, "1S"), (DEAL, 3, 2, "2S"), (OTHER, 1, 0, "3S")]
    assert read_deals(path).shape[1] == 2


def test_another_board_does_not_take_the_cards_of_the_one_before():
    with pytest.raises(SetupError, match="board 2 at line 9: it has no Deal tag"):
        read_auctions(write(pbn(auction="1S AP") + '[Board "2"]\n[Auction "N"]\n2S AP\n'))


@pytest.mark.parametrize("later", ["{closed}\n", ""])
def test_an_open_comment_ends_at_the_next_tag(later):
    first = pbn(auction="1S AP").replace("[Auction", "{ a spade ]\n[Auction")
    second = pbn(OTHER, auction="1H AP", board=2).replace("[Auction", f"{later}[Auction")
    found = [(format_deal(r.owners), named(r)[:2]) for r in read_auctions(write(first + second))]
    assert found == [(DEAL, "1S"), (OTHER, "1H")]


@pytest.mark.parametrize(
    "second",
    [
        '[Deal "N:K4.Q5.9853.QJ842\nQT9.KT9842.A6.97"]\n[Auction "N"]\n1H AP',
        '[Dealer "E"]\n[Auction "E"]\n1H AP',
        f'{{ open\n[Deal "{OTHER}"]\n( closed }}\n[Auction "N"]\n1H AP',
    ],
)
def test_an_auction_is_never_given_the_cards_of_another_board(second):
    with pytest.raises(SetupError, match="at line 9"):
        read_auctions(write(pbn(auction="1S AP") + second))


def test_a_board_may_begin_with_a_tag_that_the_one_before_lacks():
    text = f'[Deal "{DEAL}"]\n[Auction "N"]\n1S Dbl AP\n[Note "1:a "quote""]\n\n'
    text += f'[Vulnerable "N-S"]\n[Deal "{OTHER}"]\n[Auction "N"]\nAP\n-----\n\x1a'
    found = [(record.vulnerable, len(record.calls)) for record in read_auctions(write(text))]
    assert found == [(0, 5), (1, 4)]


def test_an_open_comment_does_not_swallow_calls():
    with pytest.raises(SetupError, match="is not closed"):
        read_auctions(write(pbn(auction="1S {five Pass 2S {three} AP")))


def test_an_auction_that_an_open_comment_swallows_whole_is_refused():
    last = pbn(OTHER, auction="1H AP { the end", board=2)
    assert [*map(named, read_auctions(write(last)))] == ["1H Pass Pass Pass"]
    with pytest.raises(SetupError, match=r"board 1 at line 1: .*is not closed\. Mend"):
        read_auctions(write(pbn(auction="{ a spade 1S AP") + last))


@pytest.mark.parametrize("encoding", ["utf-16", "latin1"])
@pytest.mark.parametrize(
    ("read", "name"), [(read_deals, "a.pbn"), (read_auctions, "a.pbn"), (read_auctions, "a.txt")]
)
def test_a_file_that_is_not_utf8_is_told_so(encoding, read, name):
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        read(write(('[West "Jörg"]\n' + pbn(auction="1S AP")).encode(encoding), name))


def npy(array):
    np.save("made.npy", array, allow_pickle=True)
    return Path("made.npy").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        (
            "a.pbn",
            lambda: "\n" * 7 + pbn(DEAL.replace("... .A", "... A."), board=7),
            "board 7 at line 8: the SA is dealt twice",
        ),
        ("a.pbn", lambda: pbn(DEAL.replace("2...", "...")), "board 1 .*N has 12 cards"),
        ("a.pbn", lambda: pbn(DEAL.replace("2...", "x...")), "'X' is not a rank"),
        ("a.pbn", lambda: pbn(digits=""), "board 1 .*no table"),
        ("a.pbn", lambda: "hello", "no deals"),
        ("a.npy", lambda: npy(np.zeros((2, 1, 4), int)), "board 1: N has 52 cards"),
        (
            "a.npy",
            lambda: npy(read_deals(SHIPPED / "eval.npy") * [[[1]], [[0]]]),
            "board 1: .*no table",
        ),
        ("a.npy", lambda: npy(np.zeros((2, 99, 4), int))[:200], "cut short"),
        ("a.npy", lambda: npy(np.array([Path()])), "not an array of numbers"),
        ("a.npy", lambda: npy(np.zeros((3, 4))), "not integers"),
        (
            "a.pkl",
            lambda: pickle.dumps({"cards": CARDS * 0, "ddts": TABLE}),
            "board 1: the C2 is dealt twice",
        ),
        ("a.pkl", lambda: pickle.dumps({"cards": CARDS, "ddts": TABLE + 9}), "board 1: .*no table"),
        ("a.pkl", lambda: pickle.dumps({"cards": CARDS}), "`ddts`"),
        ("a.pkl", lambda: "hello", "not a pickle"),
        ("a.npy", lambda: (SHIPPED / "eval.npy").read_bytes() * 2, "more data after"),
        ("a.npy", lambda: npy(read_deals(SHIPPED / "eval.npy") + np.int64(2**32)), "the range"),
        ("a.npy", lambda: (SHIPPED / "eval.npy").read_bytes() + b'{"format": 2}', "has format 2"),
        ("a.pkl", lambda: pickle.dumps({"cards": CARDS, "ddts": TABLE}) * 2, "more data after"),
        ("a.pkl", lambda: pickle.dumps({"cards": [[0] * 10**5] * 10**5}), "`cards`"),
        ("a.csv", lambda: "", "not a file of deals"),
    ],
    ids=range(20),
)
def test_a_bad_deal_is_named_with_its_file_and_board(name, content, complaint):
    with pytest.raises(SetupError, match=f"{name}.*{complaint}"):
        read_deals(write(content(), name))


@pytest.mark.parametrize(
    ("auction", "complaint"),
    [
        ("1S 1H AP", "call 2 of the auction, 1H, is illegal"),
        ("1S Pass X AP", "call 3 of the auction, X, is illegal"),
        ("1S AP 2S", "call 5 of the auction, 2S, is illegal"),
        ("1S Pass", "stops before its end"),
        ("8S AP", "'8S' is not a call"),
    ],
)
def test_a_bad_auction_is_named_with_its_file_and_board(auction, complaint):
    with pytest.raises(SetupError, match=f"deals.pbn: board 4 at line 1: .*{complaint}"):
        read_auctions(write(pbn(auction=auction, board=4)))


def test_a_file_past_the_limit_is_refused_unread():
    with Path("big.pbn").open("wb") as file:
        file.truncate(files.LARGEST_FILE_MB * 2**20 + 1)
    with pytest.raises(SetupError, match="larger than the limit"):
        read_deals(Path("big.pbn"))


@pytest.mark.slow
def test_dealing_can_be_continued_and_made_the_deals_that_ship():
    for count in ("1", "3"):
        main(["bridge", "deal", "new.npy", "--count", count, "--seed", "1"])
    train, for_eval = (read_deals(SHIPPED / name) for name in ("train.npy", "eval.npy"))
    assert (train.shape[1], for_eval.shape[1]) == (5000, 2000)
    assert np.array_equal(np.load("new.npy"), train[:, :3])
    assert Path("new.npy").read_bytes().endswith(b'{"format": 1}')
    assert not {*map(tuple, train[0])} & {*map(tuple, for_eval[0])}
