from pathlib import Path

import pytest
import torch
from harness import evaluate, fit, logged, tiny, train
from tiny_bridge import bid, pbn, write

import voltrl
from voltrl.cli import main
from voltrl.policies.stored import policy_weights, read_checkpoint
from voltrl.settings import SetupError

pytestmark = pytest.mark.slow

NARROW = "policy.hidden=[64,64]"
SMALL = ("env=bridge", "workers=0", "env.num_envs=64", "eval.episodes=64", NARROW)


def test_a_clone_of_the_natural_bidder_is_a_start_and_a_rival(capsys):
    clone = train("algo=bc", *SMALL, "env.num_envs=512", "total_steps=150000").rename("clone")
    cloned = evaluate(capsys, clone, "--episodes", 500)
    assert cloned["imps_vs_pass"] > 2
    assert cloned["imps_vs_pass_sem"] == pytest.approx(0.2, abs=0.1)
    assert cloned["score"] == cloned["imps_vs_rival"]
    run = train("algo=a2c_per", *SMALL, "total_steps=1", "init_from=clone", "env.rival=clone")
    assert logged(run, "eval/imps_vs_rival")[0] == (0, 0)


def test_recorded_auctions_are_learned_by_heart_and_are_only_for_cloning(capsys):
    auction = "Pass 2H X XX 3C Pass Pass Pass"
    write(pbn(digits="", auction=auction, dealer="E", vulnerable="NS"), "bid.pbn")
    settings = (*SMALL, "env.auctions=bid.pbn", "total_steps=20000")
    policy = voltrl.load(train("algo=bc", *settings).rename("clone"))
    slots = bid(auction, dealer="E", vulnerable="NS", observation="compact")["agents"]
    for decision in slots[slots["active_mask"]]:
        seen, mask = decision["observation"].numpy(), decision["action_mask"].numpy()
        assert policy.predict(seen, action_masks=mask)[0] == decision["action"]
    with pytest.raises(SystemExit):
        train("algo=a2c", *settings, "workers=1")
    assert "only for behaviour cloning" in capsys.readouterr().err


def test_any_environment_can_be_cloned_from_a_checkpoint():
    algo = {"gamma": 0, "lr": 1e-2, "lr_schedule": "linear"}
    fit(tiny("Aim", space="box"), 30, algo=algo).trainer.save_checkpoint("teacher.ckpt")
    settings = (
        "algo=bc",
        "env=gym",
        "env.id=tiny_envs:Aim-v0",
        "env.kwargs.space=box",
        "workers=0",
    )
    run = train(
        *settings,
        "teacher=teacher.ckpt",
        "total_steps=16000",
        "algo.lr=0.01",
        "algo.lr_schedule=linear",
    )
    expected = voltrl.load("teacher.ckpt").predict([5.0])[0]
    assert voltrl.load(run).predict([5.0])[0] == pytest.approx(expected, rel=0.03)


def test_show_prints_hands_and_both_auctions(capsys):
    run = train("algo=a2c", *SMALL, "total_steps=1")
    capsys.readouterr()
    main(["bridge", "show", str(run), "--boards", "2", f"env.eval_deals={write(pbn())}"])
    printed = capsys.readouterr().out
    # The file has one board, which is not shown again.
    assert printed.count("S AKQJT98765432  -") == 1
    # The untrained policy passes, and the rival opens with East's hearts or North's spades.
    assert "Pass  1H    Pass  3NT               1S    Pass  3NT   Pass" in printed
    assert "6H by E, 13 tricks, NS -1010" in printed
    assert "6S by N, 13 tricks, NS +1010" in printed
    assert printed.count("IMPs to the policy: -19") == 1


@pytest.mark.exhaustive
def test_a_continued_run_with_replay_and_a_pool_equals_the_unbroken_one(capsys):
    settings = ("algo=a2c_per", *SMALL, "policy=public_lstm", "algo.lr_schedule=constant")
    settings += ("algo.entropy_schedule=constant", "env.opponents=[pool,self,rules]")
    settings += ("policy.memory_size=64",)
    settings += ("env.pool_every=1", "env.pool_size=2", "replay.warmup=50", "replay.batch_size=64")
    train(*settings, "total_steps=6144").rename("unbroken")
    train(*settings, "total_steps=4096")
    train(*settings, "total_steps=6144")
    ours, theirs = (policy_weights(read_checkpoint(Path(name))) for name in ("run", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    (side_file,) = Path("run/checkpoints").glob("replay*")
    side_file.write_bytes(b"cut short")
    with pytest.raises(SystemExit):
        train(*settings, "total_steps=7000")
    assert "Delete it" in capsys.readouterr().err


def test_a_public_branch_needs_a_public_part():
    with pytest.raises(SetupError, match="no public part"):
        fit(tiny("Counter"), 1, policy={"public_hidden": [64]})
