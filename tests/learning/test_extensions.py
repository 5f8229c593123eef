from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import QUICK, TESTS, fit, parallel, tiny, train
from tiny_games import RelaySettings
from tiny_seams import Bonus, PredictAction, Prefer

import voltrl
from voltrl.learning.fading import Fading
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import GymSettings, SetupError

REPLAY = {"warmup": 8, "batch_size": 8, "sequence_length": 4}
KINDS = ["appo", "mappo", "a2c", "a2c_per"]


def lake(size):
    """Only the far corner pays, and an episode has 100 steps."""
    rows = ["S" + "F" * (size - 1), *["F" * size] * (size - 2), "F" * (size - 1) + "G"]
    return GymSettings("FrozenLake-v1", 16, kwargs={"desc": rows, "is_slippery": False})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rnd_visits_more_of_a_lake_than_plain_ppo():
    def cells(*extensions):
        run = fit(lake(30), 15, steps=128, algo={"extensions": list(extensions)})
        seen = (rollout.groups["agents"].steps["observation"].flatten() for rollout in run.rollouts)
        return len(torch.cat(list(seen)).unique())

    assert cells("voltrl.RND") > 1.3 * cells()


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_an_extension_with_a_rate_of_its_own_learns_alike_at_any_rate_of_the_policy(optimizer):
    def predictor(policy_lr, own_lr):
        rnd = voltrl.RND(lr=own_lr)
        fit(lake(5), 1, algo={"extensions": [rnd], "lr": policy_lr, "optimizer": optimizer})
        return rnd.errors["agents"].head.bias.detach()

    torch.testing.assert_close(predictor(1e-4, 1e-3), predictor(1e-2, 1e-3))
    assert not predictor(1e-4, 1e-3).allclose(predictor(1e-4, 2e-3), atol=1e-5)


def test_a_bonus_is_halved_by_so_many_rewards_that_beat_the_first_batchs_best():
    fading, valid = Fading(3), torch.tensor([[True, True, True, False]])
    factors = []
    for rewards in ([-2.0, -1, -1, 9], [-1.0, -1, -1, 9], [0.0, 5, -0.5, 9], [1.0, 1, 1, 9]):
        fading.update(SimpleNamespace(steps={"reward": torch.tensor([rewards])}, valid=valid))
        factors.append(float(fading(1)))
    assert factors == pytest.approx([1, 1, 1 / 2, 1 / 3])


def test_rnd_is_under_sixty_lines():
    source = (TESTS.parent / "src/voltrl/extensions/rnd.py").read_text()
    assert len(source.splitlines()) < 60


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("env", [tiny("Mixed"), RelaySettings()], ids=["images", "groups"])
def test_rnd_learns_beside_a_second_extension(kind, env):
    rnd = {"path": "voltrl.RND", "lr": 3e-3}
    algo = {"extensions": [rnd, "tiny_seams.PredictAction"], "lr": 3e-3}
    run = fit(env, 8, kind=kind, algo=algo, replay=REPLAY, policy={"recurrent": "gru"})
    assert run.column("learn/rnd_loss")[-1] < run.column("learn/rnd_loss")[0]
    # Not against the first update, whose replay may hold only some of the groups.
    assert run.column("learn/predictaction_loss")[-1] < max(
        run.column("learn/predictaction_loss")[:2]
    )
    # Each of the relay's agents decides once, so no decision leads to another observation.
    assert any(run.column("learn/rnd_reward")) != isinstance(env, RelaySettings)


def test_rnd_pays_more_for_what_is_new_and_leaves_its_target_alone():
    rnd = voltrl.RND(weight=1, lr=3e-3)
    run = fit(lake(20), 3, algo={"extensions": [rnd], "lr": 3e-3, "epochs": 20})
    (batch,) = run.model.make_batches(run.rollouts[-1].groups)
    familiar = rnd.reward("agents", batch)
    run.rollouts[-1].groups["agents"].steps["observation"][0, 5] = 398
    (batch,) = run.model.make_batches(run.rollouts[-1].groups)
    # It is the decision that led there that is paid.
    assert divmod(int((rnd.reward("agents", batch) - familiar).argmax()), 17) == (0, 4)
    assert all(weight.grad is None for weight in rnd.errors["agents"].target.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_bonuses_add_up_after_the_clip_and_stay_out_of_the_return(kind):
    algo = {"gamma": 0.5, "reward_clip": 0.5, "reward_scale": 3, "lr": 0.01, "value_clip": None}
    algo = {key: x for key, x in algo.items() if key != "value_clip" or kind == "mappo"}
    env = GymSettings("tiny_envs:Endless-v0", 8, max_episode_steps=4)
    extensions = [Bonus(1.0), {"path": "tiny_seams.Bonus", "amount": 2.0}]
    run = fit(env, 100, kind=kind, algo=algo | {"extensions": extensions}, replay=REPLAY)
    # Each step pays 0.5 + 1 + 2, for ever.
    assert run.policy.value([0.0]) == pytest.approx(7, rel=0.05)
    assert run.column("train/return")[-1] == run.score == 4
    assert (run.column("learn/bonus_reward")[-1], run.column("learn/bonus2_reward")[-1]) == (1, 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("action", [0, 1])
@pytest.mark.slow
def test_a_loss_moves_the_policy(kind, action):
    algo = {"extensions": [Prefer(action)], "lr": 0.01}
    run = fit(tiny("Stayer"), 12, kind=kind, algo=algo, replay=REPLAY)
    assert run.policy.predict([0.0])[0] == action


def test_an_extension_has_a_clip_of_its_own():
    class Loud(PredictAction):
        def loss(self, group, batch, indices, output):
            return 1e6 * super().loss(
                group, batch, indices, output._replace(features=output.features.detach())
            )

    plain, loud = (fit(tiny("Recall"), 2, algo={"extensions": each}) for each in ([], [Loud()]))
    torch.testing.assert_close(plain.policy.state_dict(), loud.policy.state_dict())


def test_a_loss_of_the_wrong_shape_is_refused():
    with pytest.raises(SetupError, match=r"Averaged.loss gave shape \[\]. Give .* shape \[\d+\]"):
        fit(parallel("Swap"), 1, algo={"extensions": ["tiny_seams.Averaged"]})


@pytest.mark.slow
def test_an_algorithm_that_has_no_use_for_a_reward_refuses_it(capsys):
    cloning = ("algo=bc", "env=cartpole", "teacher=random", "workers=0", "total_steps=1")
    with pytest.raises(SystemExit):
        train(*cloning, "algo.extensions=[voltrl.RND]")
    assert "BC does not use the reward of RND." in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_with_extensions_continues_exactly_and_loads_without_them():
    settings = (
        *QUICK,
        "algo.lr_schedule=constant",
        "algo.extensions=[voltrl.RND,tiny_seams.PredictAction]",
    )
    for budget in (512, 1024):
        train(*settings, f"total_steps={budget}")
    train(*settings, "total_steps=1024", "run_dir=unbroken")
    continued, unbroken = (read_checkpoint(run)["state_dict"] for run in ("run", "unbroken"))
    assert "extensions.1.heads.agents.weight" in continued
    torch.testing.assert_close(continued, unbroken, rtol=0, atol=0)
    assert voltrl.load(Path("run")).predict([0.0] * 4)[0] in (0, 1)


def test_an_optimiser_that_leaves_out_an_extension_is_refused(monkeypatch):
    def policy_alone(model):
        return torch.optim.Adam(model.policy.parameters())

    monkeypatch.setattr(voltrl.APPO, "configure_optimizers", policy_alone)
    with pytest.raises(SetupError, match="lacks an extension's weights"):
        fit(tiny("Recall"), 1, algo={"extensions": ["voltrl.RND"]})


def test_what_is_no_extension_is_not_called():
    with pytest.raises(SetupError, match="is not a subclass of"):
        fit(tiny("Recall"), 1, algo={"extensions": [{"path": "os.mkdir", "path2": "made"}]})
