import gymnasium
import numpy as np
import pytest
import torch
from harness import fit, tiny
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from tiny_envs import ACTION_SPACES, BEST_ACTIONS
from tiny_games import ChaosSettings, RelaySettings

import voltrl
from voltrl.settings import GymSettings, SetupError
from voltrl.utils.schedules import schedule_factor

FAST = {"lr": 3e-3}
SMALL_CNN = {"conv": [[8, 4, 2]], "conv_features": 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "values"), [("truncated", [1, 2]), ("terminated", [0, 1]), ("both", [0, 1])]
)
@pytest.mark.parametrize(
    ("algo", "policy"),
    [
        ({}, {}),
        ({"advantage": "vtrace", "reward_scale": 0.5}, {"normalize_values": False}),
        ({"value_clip": 0.2}, {"critic": "shared"}),
    ],
)
def test_only_a_time_limit_bootstraps_and_from_the_true_last_observation(
    ending, values, algo, policy
):
    algo = {"gamma": 0.5, "lr": 1e-2, "lr_schedule": "linear", **algo}
    run = fit(tiny("Fork", ending=ending), 40, steps=8, algo=algo, policy=policy)
    assert run.policy.value([0, 1]) == pytest.approx(values, abs=0.1)


def test_the_learner_sees_clipped_rewards_and_the_reports_raw_ones():
    algo = {"gamma": 0, "reward_clip": 2, "lr": 1e-2, "lr_schedule": "linear"}
    run = fit(tiny("ShortOrLong"), 20, algo=algo)
    assert run.policy.value([1.0]) == pytest.approx(2, abs=0.05)
    assert run.score == 100 * run.column("eval/length")[-1]
    assert run.column("train/return")[-1] == pytest.approx(100 * run.column("train/length")[-1])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("env", "policy"),
    [
        (GymSettings("CartPole-v1"), {}),
        (tiny("Aim", space="box"), {"initial_std": 3}),
        (tiny("Aim", space="box"), {"initial_std": 0.05, "recurrent": "gru"}),
        (tiny("Mixed"), {"recurrent": "lstm", "normalize_pixels": True, **SMALL_CNN}),
        (tiny("Counter"), {"recurrent": "lstm"}),
    ],
)
def test_fresh_samples_have_a_probability_ratio_of_one(env, policy, precision):
    algo = {"lr": 3e-3, "epochs": 1, "minibatch_size": 1000, "chunk_length": 5}
    run = fit(env, 5, algo=algo, policy=policy, precision=precision)
    assert max(run.column("learn/behavior_ratio_error")) < 1e-4
    # With one gradient step per update, these come from the minibatch's own forward pass.
    assert max(run.column("learn/kl")) < 1e-7
    assert run.column("learn/clip_fraction") == run.column("lag/updates_max") == [0] * 5


def test_memory_follows_each_agents_own_turns():
    algo = {"lr": 0, "chunk_length": 3}
    policy = {"recurrent": "gru", "normalize_vectors": False, "layer_norm": True}
    run = fit(ChaosSettings(), 6, steps=5, algo=algo, policy=policy)
    assert max(run.column("learn/behavior_ratio_error")) < 1e-5
    assert max(run.column("learn/kl")) < 1e-8


@pytest.mark.parametrize("space", ACTION_SPACES)
def test_every_kind_of_action_stays_in_its_space(space):
    run = fit(tiny("Aim", space=space), 2, policy={"initial_std": 5})
    for deterministic in (True, False):
        actions, _ = run.policy.predict(np.zeros((50, 1)), deterministic=deterministic)
        assert all(ACTION_SPACES[space].contains(action) for action in actions)


@pytest.mark.slow
@pytest.mark.parametrize("space", BEST_ACTIONS)
def test_every_kind_of_action_is_learned(space):
    algo = {"gamma": 0, "lr": 1e-2, "epochs": 10}
    run = fit(tiny("Aim", space=space), 40, algo=algo)
    np.testing.assert_allclose(run.policy.predict([5.0])[0], BEST_ACTIONS[space], rtol=0.06)


@pytest.mark.parametrize("name", ["OneLegal", "OneLegalByMethod"])
def test_a_mask_with_one_legal_action_leaves_nothing_to_chance(name):
    run = fit(tiny(name), 3, algo={"entropy_weight": 0.1})
    assert run.score == 5
    assert run.column("learn/entropy") == run.column("learn/kl") == [0] * 3
    assert all(weight.isfinite().all() for weight in run.policy.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_memory_recalls_a_cue(recurrent):
    assert fit(tiny("Recall"), 25, algo=FAST, policy={"recurrent": recurrent}).score == 1


def test_without_memory_the_cue_is_lost():
    assert fit(tiny("Recall"), 25, algo=FAST).score < 0.75


@pytest.mark.slow
def test_masks_memory_images_and_dicts_work_together():
    algo = {"gamma": 0, "epochs": 10}
    assert fit(tiny("Mixed"), 15, algo=algo, policy={"recurrent": "gru", **SMALL_CNN}).score == 4


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 8])
def test_groups_that_take_turns_learn_from_rewards_paid_off_turn(steps):
    run = fit(RelaySettings(num_envs=32), 160 // steps, steps=steps, algo=FAST)
    assert run.score == run.column("eval/return/answerers")[-1] == 1
    assert run.policy.predict([0.0], group="caller", shared=1)[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("advantage", ["gae", "vtrace"])
def test_it_learns_from_a_workers_late_samples(advantage):
    algo = {**FAST, "advantage": advantage}
    run = fit(tiny("Recall"), 25, algo=algo, policy={"recurrent": "gru"}, workers=1)
    assert run.score == 1
    assert min(run.column("learn/behavior_ratio_error")[1:4]) > 1e-3


def test_schedules_run_in_environment_steps():
    run = fit(tiny("Counter"), 4, algo={"lr": 1e-3, "lr_schedule": "linear"})
    assert run.column("learn/lr") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    run = fit(tiny("Counter"), 4, algo={"lr": 1e-3, "lr_schedule": [[128, 1], [384, 0.5]]})
    assert run.column("learn/lr") == pytest.approx([1e-3, 1e-3, 7.5e-4, 5e-4])


def test_the_entropy_bonus_holds_a_policy_open_until_its_schedule_ends():
    algo = {"gamma": 0, "entropy_weight": 50, "entropy_schedule": [[1280, 1], [1281, 0]]}
    algo |= {**FAST, "optimizer": "adam", "lr_schedule": "constant"}
    entropy = fit(tiny("Aim", space="discrete"), 25, algo=algo).column("learn/entropy")
    assert entropy[10] == pytest.approx(np.log(3), abs=0.01)
    assert entropy[-1] < 0.5


def test_a_warm_up_only_gathers_statistics():
    policy = {"normalizer_warmup_steps": 256}
    run = fit(tiny("Aim", space="box"), 5, policy=policy)
    normalizer = run.policy.groups[0].inputs[0].normalizer
    assert len(run.column("learn/kl")) == 3
    assert normalizer.samples == 640
    assert (normalizer.mean, normalizer.variance.sqrt()) == pytest.approx((5, 3), abs=0.5)


class GradientLength(Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        self.found = torch.nn.utils.get_total_norm([w.grad for w in pl_module.parameters()])


@pytest.mark.parametrize("scaled", [False, True])
def test_gradients_are_clipped_at_their_true_size(scaled):
    plugins = (
        [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))] if scaled else []
    )
    length = GradientLength()
    run = fit(tiny("Counter"), 3, algo={"max_grad_norm": 0.01}, callbacks=[length], plugins=plugins)
    assert run.policy.compute_dtype == (torch.float16 if scaled else torch.float32)
    assert length.found == pytest.approx(0.01, rel=1e-3)
    assert 0.1 < run.column("learn/grad_norm")[-1] < 30


def test_steps_that_overflow_float16_are_counted_and_left_out_of_the_gradients_norm():
    # The scale halves at each such step, and one update has too few to bring it within range.
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**44))]
    run = fit(tiny("Counter"), 4, algo={"epochs": 16, "minibatch_size": 9999}, plugins=plugins)
    first, second, *_ = run.column("learn/skipped_steps")
    assert first == 16 and 0 < second < 16
    assert [0 < norm < 30 for norm in run.column("learn/grad_norm")] == [True] * 3


@pytest.mark.slow
def test_late_samples_with_memory_start_each_update_at_a_ratio_of_one():
    algo = {"lr": 0.01, "epochs": 1, "minibatch_size": 1000, "chunk_length": 3}
    run = fit(GymSettings("Pendulum-v1"), 4, algo=algo, policy={"recurrent": "gru"}, workers=1)
    assert min(run.column("learn/behavior_ratio_error")[1:]) > 1e-2
    assert max(run.column("learn/kl")) < 1e-9


def test_the_floor_on_the_advantages_spread_keeps_small_ones_small():
    algo = {"gamma": 0, "value_weight": 0, "entropy_weight": 0, "epochs": 1}
    lengths = [
        fit(tiny("Aim", space="discrete"), 1, algo={**algo, "min_advantage_std": floor}).column(
            "learn/grad_norm"
        )[0]
        for floor in (1e-8, 0.1, 10, 100)
    ]
    assert lengths[0] == lengths[1] > 5 * lengths[2]
    assert lengths[2] == pytest.approx(10 * lengths[3])


@pytest.mark.parametrize("where", ["observation", "reward"])
def test_a_number_that_is_not_finite_stops_the_run(where):
    with pytest.raises(SetupError, match=f"seed 0 gave NaN or infinity in its {where}"):
        fit(tiny("Breaks", how=where), 2)


def test_weights_that_blow_up_stop_the_run():
    with pytest.raises(SetupError, match=r"(loss|weights) became NaN"):
        fit(tiny("Counter"), 3, algo={"lr": 1e30})


def test_true_half_precision_is_refused():
    with pytest.raises(SetupError, match="bf16-mixed"):
        fit(tiny("Counter"), 1, precision="bf16-true")


def test_by_default_the_rate_falls_to_zero_only_if_the_run_has_an_end():
    assert fit(tiny("Counter"), 2).column("learn/lr") == pytest.approx([4e-3, 2e-3])
    assert schedule_factor("auto", 10**9, None) == 1


class Still(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -abs(float(action[0]) - 0.6), True, False, {}


class Vice(Still):
    """Pays for its first option, and forbids its last."""

    action_space = gymnasium.spaces.Discrete(4)

    def action_masks(self):
        return np.array([True, True, True, False])

    def step(self, action):
        return np.ones(1, np.float32), float(action == 0), True, False, {}


@pytest.mark.slow
def test_an_allowed_option_keeps_some_chance():
    def chances(weight):
        algo = {"lr": 0.02, "bounds_weight": weight, "entropy_weight": 0}
        network = fit(GymSettings(f"{__name__}:Vice"), 40, algo=algo).policy.networks["agents"]
        seen, mask = {"observation": torch.ones(1, 1)}, torch.tensor(Vice().action_masks())[None]
        return network.act(network.prepare(seen), mask)[0].log_probs.exp()[0, 0]

    held, free = chances(1), chances(0)
    assert held[0] > 0.95
    assert held[3] == 0
    assert free[1:3].max() < 0.003 < held[1:3].min()


def test_advantages_that_are_small_beside_the_returns_stay_small():
    algo = {"gamma": 0, "value_weight": 0, "entropy_weight": 0, "epochs": 1, "lr": 0}
    first, second = zip(
        *(
            fit(
                tiny("Aim", space="discrete"), 2, algo={**algo, "min_relative_advantage_std": share}
            ).column("learn/grad_norm")
            for share in (0, 0.5, 10, 100)
        ),
        strict=True,
    )
    assert len(set(first)) == 1
    assert second[0] == second[1] > 5 * second[2]
    assert second[2] == pytest.approx(10 * second[3])


class Greed(Still):
    """Pays more for more. The second part of its action has no bounds."""

    action_space = gymnasium.spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf]))

    def step(self, action):
        return np.ones(1, np.float32), float(action.sum()), True, False, {}


def test_a_mean_is_held_near_its_bound_only_if_it_has_one():
    def means(weight):
        run = fit(GymSettings(f"{__name__}:Greed"), 20, algo={"lr": 0.02, "bounds_weight": weight})
        network = run.policy.networks["agents"]
        return network.act(network.prepare({"observation": torch.ones(1, 1)}))[0].mode()[0]

    held, free = means(1), means(0)
    assert 0.8 < held[0] < 1.3 < 2 < free[0]
    assert held[1] > 2


@pytest.mark.exhaustive
def test_the_defaults_find_the_best_action_when_there_is_nothing_to_see():
    run = voltrl.train(Still, total_steps=100_000)
    assert run.policy.predict([1.0])[0] == pytest.approx([0.6], abs=0.02)


@pytest.mark.slow
def test_the_defaults_explore_far_enough_to_get_the_car_up_the_hill():
    assert voltrl.train("MountainCarContinuous-v0", total_steps=30_000).score > 85


@pytest.mark.parametrize(("steps", "gradient_steps"), [(64, 2), (1024, 16)])
def test_auto_minibatches_grow_with_the_rollout_from_the_default_size(steps, gradient_steps):
    algo = {"minibatch_size": "auto", "epochs": 1}
    assert fit(tiny("Blank"), 1, steps=steps, algo=algo).trainer.global_step == gradient_steps


@pytest.mark.parametrize(
    ("name", "given", "weight"),
    [("CartPole-v1", "auto", 0.005), ("Reacher-v5", "auto", 0.0025), ("Reacher-v5", 0.02, 0.02)],
)
def test_the_default_entropy_bonus_is_shared_among_an_actions_numbers(name, given, weight):
    env = voltrl.settings.GymSettings(name, 2, max_episode_steps=4)
    assert fit(env, 1, steps=4, algo={"entropy_weight": given}).model.algo.entropy_weight == weight
