from types import SimpleNamespace

import pytest
import torch
from harness import fit, logged, parallel, tiny, train
from lightning.pytorch import Callback
from tiny_games import RelaySettings

from voltrl import A2C
from voltrl.settings import A2CSettings, SetupError

SMALL = {"warmup": 16, "batch_size": 32, "capacity": 256, "ratio": 1}
BOTH = pytest.mark.parametrize("kind", ["a2c", "a2c_per"])


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize(("ending", "values"), [("truncated", [1, 2]), ("terminated", [0, 1])])
def test_only_a_time_limit_bootstraps(kind, ending, values):
    algo = {"gamma": 0.5, "lr": 2e-2, "lr_schedule": "linear"}
    run = fit(tiny("Fork", ending=ending), 100, kind=kind, steps=4, algo=algo, replay=SMALL)
    assert run.policy.value([0, 1]) == pytest.approx(values, abs=0.1)


@pytest.mark.slow
def test_a_sequence_that_ends_before_its_episode_takes_the_rest_from_the_critic():
    algo, replay = {"gamma": 0.5, "lr": 1e-2, "lr_schedule": "linear"}, {"sequence_length": 1}
    options = {"algo": algo, "replay": SMALL | replay, "policy": {"critic": "central"}}
    run = fit(parallel("Leaver"), 60, kind="a2c_per", steps=6, **options)
    assert run.policy.value([[0.0], [0.0]]) == pytest.approx([1, 2], abs=0.1)


def test_fresh_samples_make_it_the_plain_policy_gradient():
    run = fit(tiny("Counter"), 4, kind="a2c", algo={"lr": 0.01}, policy={"recurrent": "lstm"})
    assert max(run.column("learn/kl")) < 1e-9
    assert run.trainer.global_step == 4


def test_advantages_are_centred_across_environments_and_scaled_per_agent():
    # Two environments of two agents, and a last step that is padding.
    advantage = torch.tensor([[11.0, 7, 99], [100, 0, 99], [9, 5, 99], [300, -200, 99]])
    group = SimpleNamespace(
        at_decisions=lambda steps: steps[advantage != 99],
        steps={"agent": torch.tensor([0, 1, 0, 1])[:, None].expand(4, 3)},
        network=SimpleNamespace(group=SimpleNamespace(agents=2)),
    )
    algorithm = A2C(A2CSettings(center_across_envs=True, advantages_per_agent=True))
    found = algorithm.normalize_advantages(advantage, group)[:, :2]
    assert found.tolist() == [[1, 1], [-1, 1], [-1, -1], [1, -1]]
    with pytest.raises(SetupError, match=r"Raise env\.num_envs"):
        fit(tiny("Counter", 1), 1, kind="a2c", algo={"center_across_envs": True})


@pytest.mark.slow
@BOTH
def test_memory_recalls_a_cue(kind):
    options = {"algo": {"lr": 5e-3}, "policy": {"recurrent": "lstm"}, "replay": SMALL}
    assert fit(tiny("Recall"), 60, kind=kind, **options).score == 1


@pytest.mark.exhaustive
def test_replay_serves_groups_that_take_turns_from_workers():
    options = {"algo": {"lr": 5e-3}, "replay": SMALL, "workers": 1}
    assert fit(RelaySettings(num_envs=32), 40, kind="a2c_per", steps=2, **options).score == 1


def test_learning_waits_for_the_warm_up_and_then_keeps_the_ratio():
    # Each rollout brings 16 sequences, and each earns three quarters of an update.
    replay = {"warmup": 40, "batch_size": 32, "ratio": 1.5, "sync_every": 3, "capacity": 100}
    run = fit(tiny("Aim", space="box"), 10, kind="a2c_per", steps=8, replay=replay)
    assert run.column("updates") == [0, 0, 0, 1, 2, 3, 3, 4, 5, 6]
    assert run.column("replay/sequences") == [16, 32, 48, 64, 80, 96, 100, 100, 100, 100]
    made_with = [rollout.groups["agents"].steps["version"].unique() for rollout in run.rollouts]
    assert torch.cat(made_with).tolist() == [0] * 6 + [3] * 4


def test_priorities_are_mean_absolute_advantages_and_fall_as_the_critic_learns():
    class Priorities(Callback):
        def __init__(self):
            self.found = []

        def on_train_batch_end(self, trainer, pl_module, outputs, rollout, batch_idx):
            self.found.append(rollout.buffers["agents"].state_dict()["priorities"])
            if batch_idx == 0:
                # Its four steps pay 1 each, and nothing has been learned yet.
                errors = 1 - pl_module.policy.value([[0.0], [1], [2], [3]])
                assert self.found[0] == pytest.approx(abs(errors).mean())

    watch, policy = Priorities(), {"normalize_values": False, "normalize_vectors": False}
    env = tiny("Endless")
    env.max_episode_steps = 4
    options = {"algo": {"gamma": 0, "lr": 1e-2}, "replay": SMALL | {"ratio": 8}, "policy": policy}
    fit(env, 20, kind="a2c_per", steps=4, callbacks=[watch], **options)
    assert watch.found[-1][:8].max() < watch.found[0].min() / 3


def test_importance_weights_scale_each_sequences_loss():
    class TwoRewards(Callback):
        def on_train_batch_start(self, trainer, pl_module, rollout, batch_idx):
            rollout.groups["agents"].steps["reward"][:, 0] = torch.tensor([1.0, 7])
            for weight in pl_module.policy.networks["agents"].value_head.parameters():
                torch.nn.init.zeros_(weight)

        def on_before_backward(self, trainer, pl_module, loss):
            self.loss = loss.item()

    watch, env = TwoRewards(), tiny("Endless", 2)
    env.max_episode_steps = 1
    algo = {"gamma": 0, "value_weight": 1, "entropy_weight": 0, "normalize_advantages": False}
    replay = {"alpha": 1, "beta": 0.5, "min_priority": 1, "sequence_length": 1, "warmup": 2}
    replay |= {"batch_size": 4000, "ratio": 2000}
    policy = {"hidden": [], "normalize_values": False, "normalize_vectors": False}
    fit(env, 1, kind="a2c_per", steps=1, algo=algo, replay=replay, policy=policy, callbacks=[watch])
    # With values of 0, a reward r has a loss of r²/2 - r: -0.5 and 17.5. Priorities of 2 and 8
    # give odds of 0.2 and 0.8, and weights of 1 and 0.5. Without those it would be 13.9.
    assert watch.loss == pytest.approx(0.2 * 1 * -0.5 + 0.8 * 0.5 * 17.5, abs=0.2)


@pytest.mark.slow
@BOTH
def test_it_learns_cartpole(kind):
    run = train(f"algo={kind}", "env=cartpole", "workers=0")
    assert max(score for _, score in logged(run, "eval/score")) > 400
