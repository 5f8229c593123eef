from itertools import product

import numpy as np
import pytest
import torch
from harness import fit, parallel, tiny
from lightning.pytorch import Callback
from tiny_games import ChaosSettings, RelaySettings

import voltrl
from voltrl.settings import SetupError

SETTLING = {"gamma": 0.5, "lr": 1e-2, "lr_schedule": "linear"}
BITS = list(product([0, 1], repeat=2))


def mappo(env, updates, **options):
    return fit(env, updates, kind="mappo", **options)


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["none", "gru"])
@pytest.mark.parametrize("steps", [2, 9])
def test_one_who_leaves_early_and_one_who_is_paid_later_each_get_their_own_value(recurrent, steps):
    policy = {"recurrent": recurrent}
    run = mappo(parallel("Leaver"), 50, steps=steps, algo=SETTLING, policy=policy)
    # 1 now, and 8 after two more steps at a discount of a half.
    assert run.policy.value([[0.0], [0.0]]) == pytest.approx([1, 2], abs=0.1)
    assert run.score == (1 + 8) / 2
    # The nonsense that the leaver shows afterwards has reached neither actor nor critic.
    assert max(stage.normalizer.mean.max() for stage in run.policy.groups[0].inputs[:2]) < 2
    decisions = sum(rollout.groups["agents"].steps["valid"].sum() for rollout in run.rollouts[:3])
    assert decisions == 8 * steps * (1 + 3)


@pytest.mark.slow
def test_only_a_central_critic_knows_what_the_other_agent_sees():
    central, local = (
        mappo(parallel("Swap"), 30, algo=SETTLING, policy={"critic": critic}).policy
        for critic in ("auto", "separate")
    )
    for a, b in BITS:
        assert central.value([[a], [b]]) == pytest.approx([b, a], abs=0.05)
        assert local.value([[a], [b]]) == pytest.approx([0.5, 0.5], abs=0.1)
    with pytest.raises(SetupError, match="all 2 agents' observations"):
        central.value([0.0])


@pytest.mark.slow
def test_a_central_critic_reads_the_state_and_the_actor_needs_none():
    mappo(parallel("Secret"), 30, algo=SETTLING).trainer.save_checkpoint("run.ckpt")
    policy = voltrl.load("run.ckpt")
    for a, b in BITS:
        assert policy.value([[0], [0]], world=[a, b]) == pytest.approx([b, a], abs=0.05)
    assert policy.predict([0.0])[0] in (0, 1)
    with pytest.raises(SetupError, match="state as world="):
        policy.value([[0], [0]])


@pytest.mark.slow
def test_groups_with_unlike_spaces_each_learn_their_own_part():
    policy = mappo(parallel("Unlike"), 30, algo=SETTLING).policy
    assert {name: group.agents for name, group in policy.env_spec.groups.items()} == {
        "speaker": 1,
        "mover": 2,
        "chooser": 1,
    }
    for bit in (0, 1):
        assert policy.predict([bit], group="mover")[0] == pytest.approx([bit], abs=0.2)
        seen = {"observation": bit, "action_mask": [1, 1, 0]}
        assert policy.predict(seen, group="speaker")[0] == bit
        assert policy.predict({**seen, "action_mask": [0, 0, 1]}, group="speaker")[0] == 2


@pytest.mark.slow
def test_it_learns_a_game_of_turns_from_a_workers_samples():
    options = {"algo": {"lr": 3e-3}, "policy": {"recurrent": "gru"}, "workers": 1}
    assert mappo(RelaySettings(num_envs=32), 25, steps=8, **options).score == 1


@pytest.mark.slow
def test_it_learns_with_a_single_agent():
    assert mappo(tiny("Recall"), 25, algo={"lr": 3e-3}, policy={"recurrent": "gru"}).score == 1


def test_a_central_critics_memory_is_the_same_in_acting_and_in_learning():
    algo = {"lr": 0, "chunk_length": 3}
    policy = {"recurrent": "gru", "normalize_vectors": False, "layer_norm": True}
    run = mappo(ChaosSettings(), 3, steps=12, algo=algo, policy=policy)
    sequences, network = run.rollouts[0].groups["agents"], run.policy.groups[0]
    rows, inputs = sequences.steps, network.prepare(sequences.observations())
    first_rows = [part.unflatten(0, rows.shape)[:, 0] for part in inputs]
    _, memory, _, _ = network(
        first_rows, None, rows["rnn_state"][:, 0], [rows["episode_start"][:, 0]]
    )
    carried = rows["valid"][:, :2].all(1) & ~rows["episode_start"][:, 1]
    assert carried.sum() > 3
    torch.testing.assert_close(memory[carried], rows["rnn_state"][carried, 1])
    assert max(run.column("learn/behavior_ratio_error")) < 1e-5


class GradientLengths(Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        self.found = [
            float(torch.nn.utils.get_total_norm([weight.grad for weight in part]))
            for part in pl_module.policy.groups[0].parameter_groups()
        ]


def test_actor_and_critic_are_clipped_apart():
    lengths = GradientLengths()
    mappo(parallel("Swap"), 1, algo={"max_grad_norm": 1e-3, "epochs": 1}, callbacks=[lengths])
    np.testing.assert_allclose(lengths.found, [1e-3, 1e-3], rtol=1e-3)
