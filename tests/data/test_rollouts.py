import multiprocessing
import time

import pytest
import torch
from harness import fit, fresh_policy, tiny
from lightning.pytorch import Callback
from tiny_games import RelaySettings

from voltrl import RolloutDataModule
from voltrl.learning.batch import TrainBatch
from voltrl.policies.policy import has_bfloat16
from voltrl.settings import SetupError


class SlowLearner(Callback):
    """Keeps every version of the weights, and gives the workers time to run ahead."""

    def __init__(self):
        self.versions = []

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.versions.append({k: v.clone() for k, v in pl_module.policy.state_dict().items()})
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "max_lag"), [(1, 0), (2, 2)])
def test_workers_use_whole_published_versions_and_never_lag_past_the_limit(workers, max_lag):
    env, learner = tiny("Counter", num_envs=5), SlowLearner()
    run = fit(env, 6, algo={"lr": 0.01}, workers=workers, max_lag=max_lag, callbacks=[learner])
    assert run.column("lag/updates_max") == [min(update, max_lag) for update in range(6)]
    assert min(run.column("lag/seconds")) > 0.05
    assert run.column("env_steps")[-1] == 6 * 5 * 16
    policy = fresh_policy(env)
    for rollout in run.rollouts:
        group = rollout.groups["agents"]
        valid = group.steps["valid"]
        (version,) = group.steps["version"][valid].unique()
        policy.load_state_dict(learner.versions[version])
        log_prob = (
            TrainBatch("agents", group, policy.networks["agents"], 1).evaluate_actions(64).log_prob
        )
        torch.testing.assert_close(log_prob[valid], group.steps["log_prob"][valid])
    assert multiprocessing.active_children() == []


@pytest.mark.skipif(not has_bfloat16("cpu"), reason="workers would act in float32")
def test_a_worker_and_the_learner_agree_in_bf16():
    policy = {"conv": [[8, 4, 2]], "layer_norm": True}
    run = fit(
        tiny("Mixed"),
        4,
        algo={"lr": 0.01},
        policy=policy,
        workers=1,
        max_lag=0,
        precision="bf16-mixed",
    )
    assert max(run.column("learn/behavior_ratio_error")) < 1e-4


@pytest.mark.slow
def test_workers_carry_groups_turns_and_shared_observations():
    assert fit(RelaySettings(num_envs=32), 25, steps=8, algo={"lr": 3e-3}, workers=2).score == 1


def test_workers_evaluate_the_latest_weights_on_as_many_episodes_as_were_asked_for():
    class Watch(Callback):
        def on_validation_batch_start(self, trainer, pl_module, batch, *_):
            self.returns = batch["return"]

    watch = Watch()
    run = fit(tiny("Blank", 7), 2, algo={"lr": 0.01}, workers=2, callbacks=[watch])
    # Each of its three steps pays the action.
    paid = 3 * run.policy.predict([1.0])[0].item()
    assert watch.returns.tolist() == pytest.approx([paid] * 40, rel=1e-4)


def test_without_workers_a_seed_gives_the_same_weights():
    first, second = (fit(tiny("Counter"), 3).policy.state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_an_environment_that_saves_its_state_goes_on_exactly():
    class SaveMidway(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            if pl_module.progress.updates == 2:
                trainer.save_checkpoint("midway.ckpt")

    settings = {"steps": 4, "policy": {"recurrent": "gru"}}
    unbroken = fit(RelaySettings(), 5, callbacks=[SaveMidway()], **settings)
    resumed = fit(RelaySettings(), 5, resume="midway.ckpt", **settings)
    assert len(resumed.rollouts) == 3
    assert resumed.column("train/return") == unbroken.column("train/return")[-3:]
    torch.testing.assert_close(
        resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0
    )


def test_more_workers_than_environments_are_refused():
    with pytest.raises(SetupError, match="between 0 and 8"):
        RolloutDataModule(tiny("Counter"), workers=9)
