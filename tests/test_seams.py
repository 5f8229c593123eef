"""A network and a replay buffer of the user's own. test_plugin.py has the other seams."""

import math
from collections.abc import Callable

import pytest
import torch
from harness import QUICK, evaluate, fit, learn, logged, refusal, summary, tiny, train

import voltrl
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import SetupError

pytestmark = pytest.mark.slow

RECALL = ("env=gym", "env.id=tiny_envs:Recall-v0", "policy=gru", "algo.lr=0.01", "rollout.steps=12")


class Squashed(voltrl.APPO):
    def __init__(self, algo=None, policy=None, squash: Callable = math.tanh, dtype=torch.float32):
        super().__init__(algo, policy)
        assert (squash, dtype) == (math.tanh, torch.float32)


def test_a_default_that_is_an_object_is_recorded_by_name_and_left_to_the_class():
    settings = {"module": Squashed, "algo.lr_schedule": "constant"}
    run = learn("CartPole-v1", 256, settings=settings)
    assert "squash: math.tanh" in (run.dir / "config.yaml").read_text()
    assert summary(learn("CartPole-v1", 512, settings=settings).dir)["env_steps"] == 512


def test_a_network_acts_in_workers_and_is_loaded_only_with_trust(capsys):
    run = train(
        *RECALL, "algo=appo", "module=tiny_seams.ScaledPPO", "workers=1", "total_steps=3000"
    )
    assert "eval run --trust" in capsys.readouterr().out
    assert summary(run)["eval_score"] == 1
    # The workers' probabilities are the learner's.
    assert logged(run, "learn/behavior_ratio_error")[0][1] < 1e-5
    assert read_checkpoint(run)["voltrl"]["format"] == 3
    with pytest.raises(SetupError, match=r"needs tiny_seams\.Scaled.*trust"):
        voltrl.load(run)
    assert "--trust" in refusal(capsys, "eval", run)
    assert voltrl.load(run, trust=True).networks["agents"].factor == 2
    assert evaluate(capsys, run, "--trust")["return_mean"] == 1


@pytest.mark.parametrize("network", ["voltrl.__main__.main", "voltrl.cli.main", "os.system"])
def test_a_checkpoint_cannot_name_just_anything_as_its_network(network):
    checkpoint = read_checkpoint(train(*QUICK, "total_steps=1"))
    assert "network" not in checkpoint["voltrl"]["policy"]
    checkpoint["voltrl"]["policy"]["network"] = network
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(SetupError, match=r"--trust|is not a subclass"):
        voltrl.load("other.ckpt")


def test_a_buffer_is_learned_from_and_saved():
    settings = (*RECALL, "algo=a2c_per", "workers=0", "replay.buffer=tiny_seams.Latest")
    settings += ("replay.warmup=8", "replay.capacity=100", "eval.every_steps=960")
    for budget in (960, 1920):
        run = train(*settings, f"total_steps={budget}")
    assert summary(run)["eval_score"] == 1
    assert {weight for _, weight in logged(run, "learn/replay_weight")} == {1}
    # A rollout adds 32, so the first after the break found the buffer full.
    assert dict(logged(run, "replay/sequences"))[960 + 96] == 100


def test_what_is_no_buffer_is_refused(capsys):
    said = refusal(capsys, "train", "algo=a2c_per", "env=cartpole", "replay.buffer=builtins.list")
    assert "is not a subclass of" in said


@pytest.mark.parametrize(("kind", "said"), [("appo", "has no critic"), ("es", "action head")])
def test_a_network_that_lacks_what_an_algorithm_needs_is_refused(kind, said, monkeypatch):
    class Bare(voltrl.Network):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.trunk = self.make_trunk()

        def act(self, inputs, mask=None, *memory):
            raise AssertionError("It is refused before it acts.")

    monkeypatch.setattr(getattr(voltrl, kind.upper()), "network_class", Bare)
    with pytest.raises(SetupError, match=said):
        fit(tiny("Recall"), 1, kind=kind)
