"""Which boards training and evaluation get."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny_bridge import DEAL, pbn, write

from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.settings import BridgeSettings, SetupError
from voltrl.tasks.bridge.env import SHIPPED, BoardSupply, BridgeEnv
from voltrl.tasks.bridge.files import read_deals
from voltrl.tasks.bridge.notation import Deals, format_deal, pack, unpack

OWNERS, TRICKS = unpack(read_deals(SHIPPED / "train.npy")[:, :10])
TEXTS = [*map(format_deal, OWNERS)]


def saved(name, numbers, turn=0, suits=(0, 1, 2, 3)):
    owners = (OWNERS[numbers].reshape(-1, 13, 4)[..., suits] + turn) % 4
    np.save(name, pack(Deals(owners, TRICKS[numbers])))
    return name


def played(settings, purpose=Purpose.TRAINING):
    """The numbers of the deals that 200 environments begin with."""
    deals, _ = BoardSupply(settings, env_seeds(0, purpose, 0, 200)).draw(np.arange(200))
    return {TEXTS.index(format_deal(each)) for each in deals.owners}


@pytest.mark.parametrize(
    ("turn", "suits"), [(0, (0, 1, 2, 3)), (1, (0, 1, 2, 3)), (2, (3, 0, 2, 1)), (3, (1, 0, 3, 2))]
)
def test_training_and_cloning_leave_out_evaluations_deals_in_any_form(turn, suits):
    for_eval = saved("eval.npy", [2, 3, 7], turn, suits)
    settings = BridgeSettings(deals=saved("train.npy", [0, 1, 2, 3]), eval_deals=for_eval)
    assert played(settings) == {0, 1}
    assert played(replace(settings, hold_out=False)) == {0, 1, 2, 3}
    auctions = write("".join(pbn(text, auction="AP") for text in TEXTS[:3]))
    assert played(BridgeSettings(auctions=str(auctions), eval_deals=for_eval)) == {0, 1}


def test_a_file_that_evaluation_has_whole_is_refused_for_training():
    with pytest.raises(SetupError, match="leaves none to train on"):
        played(BridgeSettings(deals=saved("a.npy", [0, 1]), eval_deals="a.npy"))


def test_a_runs_own_file_is_halved_without_its_repeats_and_a_named_one_is_whole():
    files = {"deals": saved("train.npy", [8, 9]), "eval_deals": saved("a.npy", [0, 1, 0, 2, 3, 1])}
    stored = BridgeSettings(**files).for_eval()
    assert (played(stored, Purpose.VALIDATION), played(stored, Purpose.TEST)) == ({0, 1}, {2, 3})
    for key in files:
        named = replace(stored, **{key: "a.npy"}).for_eval()
        assert played(named, Purpose.TEST) == {0, 1, 2, 3}
        assert BridgeEnv(named, [0]).distinct_episodes == 4
    assert played(replace(stored, deals="train.npy"), Purpose.TEST) == {2, 3}
    assert BridgeEnv(stored, [0]).distinct_episodes == 2
    assert BridgeEnv(BridgeSettings(**files), [0]).distinct_episodes is None


def test_a_match_is_played_under_its_own_tags_and_else_under_the_settings():
    boards = pbn(DEAL, dealer="W", vulnerable="Both") + pbn(TEXTS[0], dealer="", vulnerable="-")
    stored = BridgeSettings(dealer="S", vulnerable="NS").for_eval()
    env = BridgeEnv(replace(stored, eval_deals=str(write(boards))), [0, 1])
    assert env.auctions["dealer"].tolist() == [3, 2]
    assert env.boards["vulnerable"].tolist() == [3, 0]


@pytest.mark.parametrize("key", ["deals", "eval_deals", "auctions", "rival"])
def test_a_fingerprint_follows_the_content_and_not_the_place(key):
    def fingerprints(file):
        return BridgeSettings(**{key: "ben:" * (key == "rival") + file}).fingerprints()

    Path("a.onnx").write_text("one")
    before = fingerprints("a.onnx")
    assert list(before) == [f"env.{key}"]
    assert fingerprints(shutil.copy("a.onnx", "b.onnx")) == before
    Path("a.onnx").write_text("two")
    assert fingerprints("a.onnx") != before
