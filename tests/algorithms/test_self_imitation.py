from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Discrete
from harness import QUICK, fit, parallel, tiny, train
from tiny_envs import Tiny

from voltrl.policies.stored import policy_weights, read_checkpoint
from voltrl.settings import GymSettings, SetupError

# Nothing is learned, so every value stays at 0.
FROZEN = {"lr": 0, "gamma": 0.5, "sil_weight": 1}
RAW_VALUES = {"normalize_values": False}


class Countdown(Tiny):
    """Shows the steps taken, and pays at the sixth."""

    def __init__(self, pay=32, terminates=True):
        self.pay, self.terminates = pay, terminates

    def play(self, action):
        over = self.t == 6
        return self.pay * over, over and self.terminates, over and not self.terminates


class Lock(Tiny):
    """Pays for five right choices of two in a row."""

    observation_space = Discrete(6)

    def play(self, action):
        right = action == self.t % 2
        return float(right and self.t == 5), not right or self.t == 5, False

    def observe(self):
        return self.t


def kept(run, group="agents"):
    ring = run.model.sil[group].ring
    return ring.get(torch.arange(len(ring)))


def countdown(**kwargs):
    return GymSettings("Countdown-v0", 1, kwargs=kwargs)


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("steps", [3, 5, 6, 7])
def test_returns_reach_across_rollouts_and_not_across_episodes(steps, terminates):
    rows = kept(
        fit(countdown(terminates=terminates), 7, steps=steps, algo=FROZEN, policy=RAW_VALUES)
    )
    assert len(rows) == 6 * steps
    assert rows["return"].tolist() == pytest.approx((2 ** rows["observation"][:, 0]).tolist())


def test_what_turned_out_no_better_than_expected_is_not_kept():
    run = fit(countdown(pay=-1), 4, steps=6, algo=FROZEN, policy=RAW_VALUES)
    assert not len(kept(run))
    assert not run.column("learn/sil_loss")


def test_the_loss_is_the_advantage_times_minus_the_log_probability():
    run = fit(countdown(pay=3), 3, steps=6, algo=FROZEN | {"gamma": 1}, policy=RAW_VALUES)
    assert run.column("learn/sil_loss")[-1] == pytest.approx(3 * 0.693, rel=0.01)


def test_a_least_return_takes_the_place_of_the_value():
    run = fit(countdown(), 2, steps=6, algo=FROZEN | {"sil_min_return": 5}, policy=RAW_VALUES)
    assert kept(run)["return"].tolist() == [8, 16, 32]


def test_a_full_buffer_keeps_the_latest():
    run = fit(countdown(), 3, steps=6, algo=FROZEN | {"sil_capacity": 4}, policy=RAW_VALUES)
    assert sorted(kept(run)["return"].tolist()) == [4, 8, 16, 32]


@pytest.mark.slow
def test_it_alone_can_teach_a_policy():
    # The huge floor leaves nothing of PPO's own advantages.
    algo = {"lr": 0.02, "min_advantage_std": 1e9, "entropy_weight": 0}
    runs = (fit(GymSettings("Lock-v0"), 30, algo=algo | {"sil_weight": w}) for w in (0, 1))
    without, with_it = (run.column("train/return")[-1] for run in runs)
    assert without < 0.1 < 0.8 < with_it


def test_a_central_critic_is_shown_the_state_of_each_decision():
    run = fit(parallel("Secret"), 4, kind="mappo", algo=FROZEN, policy=RAW_VALUES)
    (group,) = run.model.sil
    rows = kept(run, group)
    assert len(rows) > 100
    assert rows["state"].gather(1, 1 - rows["agent"][:, None]).eq(1).all()


@pytest.mark.parametrize("name", ["OneLegal", "Mixed"])
def test_masks_and_observations_of_several_parts_are_replayed(name):
    losses = fit(tiny(name), 4, algo={"sil_weight": 1}).column("learn/sil_loss")
    assert losses
    assert max(losses) < 10


@pytest.mark.slow
def test_a_continued_run_equals_the_unbroken_one():
    settings = (*QUICK, "algo.sil_weight=1", "algo.sil_capacity=300", "algo.lr_schedule=constant")
    train(*settings, "total_steps=2048").rename("unbroken")
    train(*settings, "total_steps=1024")
    train(*settings, "total_steps=2048")
    ours, theirs = (policy_weights(read_checkpoint(Path(name))) for name in ("run", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_memory_is_refused():
    with pytest.raises(SetupError, match=r"sil_weight=0"):
        fit(countdown(), 1, algo=FROZEN, policy={"recurrent": "gru"})


@pytest.mark.parametrize("name", ["sil_capacity", "sil_batch_size"])
def test_a_size_that_cannot_fit_is_refused(name):
    with pytest.raises(SetupError, match=f"algo.{name}=1,000,000,000,000"):
        fit(countdown(), 1, algo=FROZEN | {name: 10**12})
