from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from harness import evaluate, refusal, shared_file, train
from tiny_bridge import pbn, write

from voltrl.settings import BridgeSettings
from voltrl.tasks.bridge.bidders import ben_inputs
from voltrl.tasks.bridge.env import BridgeEnv
from voltrl.tasks.bridge.notation import CALLS, call_number

pytestmark = pytest.mark.slow

DEAL = "N:K4.Q5.9853.QJ842 QT9.KT9842.A6.97 AJ32.J.QJT72.T63 8765.A763.K4.AK5"


def after(auction):
    settings = BridgeSettings(deals=str(write(pbn(DEAL))), symmetries=False, vulnerable="NS")
    env = BridgeEnv(settings, [0])
    for name in auction.split():
        env.step_envs({"agents": torch.full((1, 4), call_number(name))})
    return env


def linear_bidder(preferences, name="bidder.onnx"):
    """It has BEN's shapes, and likes these calls best, in this order."""
    weights = np.zeros((193, len(CALLS) + 2), np.float32)
    for place, call in enumerate(preferences):
        weights[0, call_number(call) + 2] = len(preferences) - place
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        "bidder (float[N, T, 193] x) => (float[N, T, 40] y) { y = MatMul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return write(model.SerializeToString(), name)


def test_what_east_knows_at_each_of_two_turns():
    env = after("Pass 1H X XX 2C")
    first, second = ben_inputs(env.boards, env.auctions, np.array([0]), 2)[0]
    lengths = [(length - 3.25) / 1.75 for length in (3, 6, 2, 2)]
    holdings = [0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1, 4, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 2]
    for turn in (first, second):
        np.testing.assert_allclose(turn[:33], [1, 1, 0, 1, -0.25, *lengths, *holdings], atol=1e-6)
    assert first[33:].reshape(4, 40).nonzero()[1].tolist() == [0, 0, 0, 2]
    assert second[33:].reshape(4, 40).nonzero()[1].tolist() == [7, 3, 4, 10]


@pytest.mark.parametrize(("auction", "call"), [("", "1H"), ("1S", "X"), ("1S Pass", "Pass")])
def test_it_takes_its_likeliest_legal_call(auction, call):
    script = f"ben:{linear_bidder(['XX', '1H', 'X', 'Pass'])}"
    assert CALLS[after(auction).scripted_actions(script)["agents"][0, 0]] == call


def test_a_new_environment_reads_a_replaced_file():
    for call in ("1H", "2S"):
        script = f"ben:{linear_bidder([call])}"
        assert CALLS[after("").scripted_actions(script)["agents"][0, 0]] == call


def test_it_teaches_and_is_a_rival_from_any_folder(capsys, monkeypatch):
    linear_bidder(["Pass"], "Bidder.ONNX")
    small = ("env=bridge", "workers=0", "env.num_envs=64", "eval.episodes=64", "total_steps=2048")
    small += ("tuned=none", "policy.hidden=[8]", "algo.lr=0.01")
    run = train("algo=bc", *small, "teacher=ben:Bidder.ONNX", "env.rival=ben:Bidder.ONNX")
    run = run.absolute()
    monkeypatch.chdir(run)
    found = evaluate(capsys, run)
    assert (found["imps_vs_rival"], found["length"]) == (0, 8)


@pytest.mark.parametrize(("content", "cause"), [(None, "Cannot read"), ("hello", "not an ONNX")])
def test_a_file_that_is_no_bidder_is_refused(content, cause, capsys):
    if content:
        Path("a.onnx").write_text(content)
    assert cause in refusal(capsys, "train", "algo=a2c", "env=bridge", "env.rival=ben:a.onnx")


@pytest.mark.parametrize("key", ["env.rival", "teacher"])
def test_a_bidder_named_without_its_prefix_is_told_so(capsys, key):
    linear_bidder(["Pass"], "Bidder.ONNX")
    assert "as ben:FILE.onnx" in refusal(
        capsys, "train", "algo=bc", "env=bridge", f"{key}=Bidder.ONNX"
    )


def test_the_published_bidder_beats_the_rules_by_as_much_as_an_independent_encoding_did():
    script = f"ben:{shared_file('bridge/ben/bidder.onnx')}"
    settings = BridgeSettings(dealer="random", vulnerable="random", evaluating=True)
    env, imps = BridgeEnv(settings, range(1000)), torch.full((1000,), torch.nan)
    while imps.isnan().any():
        ours, theirs = (env.scripted_actions(name)["agents"] for name in (script, "rules"))
        outcome = env.step_envs({"agents": ours.where(torch.arange(4) % 2 == 0, theirs)})
        imps = outcome["metrics"]["imps"].where(outcome["done"] & imps.isnan(), imps)
        env.reset_envs(outcome["done"])
    assert float(imps.mean()) == pytest.approx(2.17, abs=0.5)
