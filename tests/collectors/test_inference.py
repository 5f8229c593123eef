"""Workers that only step, with the policy in the learner's process. Here that is on the CPU."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from harness import fit, learn, parallel, refusal, tiny
from lightning.pytorch.callbacks import LambdaCallback
from tiny_games import ChaosSettings
from tiny_users import Cue

from voltrl.collectors.workers.pool import WorkersLost
from voltrl.settings import GymSettings, PettingZooSettings, SetupError, WorkerSettings

pytestmark = pytest.mark.slow


def batched(env, updates, workers=3, limits=(), **options):
    data = {"worker": WorkerSettings(inference="learner", **dict(limits))}
    return fit(env, updates, workers=workers, data=data, **options)


def accident_after(rollouts):
    def arm(trainer, algorithm, outputs, batch, number):
        if number == rollouts:
            Path("accident").touch()

    return LambdaCallback(on_train_batch_end=arm)


def decisions(run):
    """Each agent's own, through all the rollouts, with what each led to and the shared number."""
    found = {}
    for part in (rollout.groups["agents"] for rollout in run.rollouts):
        steps, shared = part.steps, part.global_obs["shared"][part.steps["state_index"]]
        for slot, at in steps["valid"].nonzero().tolist():
            later = None if steps["terminated"][slot, at] else steps["observation"][slot, at + 1]
            row = (
                steps["observation"][slot, at],
                shared[slot, at],
                steps["reward"][slot, at],
                later,
            )
            found.setdefault(slot, []).append([x if x is None else float(x) for x in row])
    return found


def test_agents_that_wait_leave_and_are_cut_off_get_the_decisions_that_workers_would_pack():
    options = {"steps": 6, "policy": {"recurrent": "gru"}, "max_lag": 0}
    ours = batched(ChaosSettings(num_envs=5), 6, **options)
    assert decisions(ours) == decisions(fit(ChaosSettings(num_envs=5), 6, workers=3, **options))
    assert sum(map(len, decisions(ours).values())) > 100


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (tiny("Mixed"), {"policy": {"recurrent": "lstm"}}),
        (tiny("Aim", space="box64"), {}),
        (parallel("Unlike"), {"kind": "mappo"}),
        (PettingZooSettings("pettingzoo.classic.tictactoe_v3", 4, opponents=["pool"]), {}),
    ],
)
def test_the_learner_finds_the_probabilities_that_were_acted_on(env, options):
    run = batched(env, 3, max_lag=0, **options)
    # A decision whose outcome comes in the next rollout is an update old by then.
    rows = zip(run.column("lag/updates_max"), run.column("learn/behavior_ratio_error"), strict=True)
    assert max(error for lag, error in rows if not lag) < 1e-5


@pytest.mark.parametrize("max_lag", [1, 2])
def test_each_rollout_has_one_version_and_the_lag_is_exact(max_lag):
    run = batched(tiny("Aim", space="discrete"), 5, max_lag=max_lag)
    lags = [min(update, max_lag) for update in range(5)]
    assert run.column("lag/updates") == run.column("lag/updates_max") == lags
    errors = run.column("learn/behavior_ratio_error")
    assert errors[0] < 1e-6 < 1e-4 < min(errors[1:])


def test_it_learns():
    assert learn(Cue, 2048, settings={"workers": 2, "worker.inference": "learner"}).score == 4


def test_a_curriculum_reaches_the_first_rollout_that_is_requested_after_it():
    def promote(trainer, algorithm, outputs, batch, number):
        trainer.datamodule.set_attr("level", number + 1)

    env = GymSettings("tiny_users:Levels", 4)
    run = batched(env, 5, callbacks=[LambdaCallback(on_train_batch_end=promote)])
    each = (rollout.groups["agents"].steps for rollout in run.rollouts)
    paid = [steps["reward"][steps["valid"]].unique() for steps in each]
    assert torch.cat(paid).tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("how", ["raise", "SIGKILL", "SIGSTOP"])
def test_a_worker_that_fails_is_replaced_and_no_episode_is_joined_across_the_gap(how, caplog):
    options = {"limits": {"timeout": 3 if how == "SIGSTOP" else 300}, "max_lag": 0, "steps": 7}
    run = batched(tiny("Accident", how=how), 5, callbacks=[accident_after(1)], **options)
    assert caplog.text.count("It is replaced") == 1
    assert run.column("env_steps")[:5] == list(range(56, 281, 56))
    assert [int(rollout.restarted.sum()) for rollout in run.rollouts] == [8, 0, 8, 0, 0]
    for steps in (rollout.groups["agents"].steps for rollout in run.rollouts):
        ages, goes_on = steps["observation"][..., 0], steps["valid"] & ~steps["terminated"]
        assert torch.equal((ages + 1)[goes_on], ages.roll(-1, 1)[goes_on])
    assert max(run.column("learn/behavior_ratio_error")) < 1e-5
    assert multiprocessing.active_children() == []


def test_replacements_are_bounded_and_a_users_mistake_is_named():
    with pytest.raises(WorkersLost, match=r"simulator broke\nIt has used up worker.restarts=1"):
        batched(tiny("Breaks", how="raise"), 2, limits={"restarts": 1})
    Path("accident").touch()
    with pytest.raises(SetupError, match="gave NaN or infinity in its reward"):
        batched(tiny("Accident", how="void"), 2)
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("settings", [["algo=es"], ["algo=bc", "teacher=random"]])
def test_what_does_not_act_by_one_policy_is_refused(settings, capsys):
    said = refusal(capsys, "train", "env=cartpole", "worker.inference=learner", *settings)
    assert "Set worker.inference=auto" in said
