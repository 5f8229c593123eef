"""Training that starts from the weights of another run."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from lightning.pytorch import Trainer

import voltrl
from voltrl.learning.fine_tuning import Pretrained
from voltrl.objectives.moments import moments_of
from voltrl.policies.normalizers import ScaleFreeNormalizer, VirtualBatchNorm
from voltrl.settings import (
    APPOSettings,
    DQNSettings,
    EvalSettings,
    PolicySettings,
    RolloutSettings,
    SetupError,
    TransitionSettings,
)

SEEN = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
NUMBER, CHOICE = Box(-1, 1, (1,)), Discrete(2)


class Aim(gymnasium.Env):
    """Each step pays `unit`, less that times the action's distance from `target`."""

    observation_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, action=NUMBER, target=0.5, unit=1.0, centre=0.0):
        self.action_space, self.target, self.unit, self.centre = action, target, unit, centre

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(self.centre, 1, 1).astype(np.float32), {}

    def step(self, action):
        return SEEN[0], self.unit * (1 - abs(np.sum(action) - self.target)), True, False, {}


def learn(env, algo, folder, steps=64, settings=(), **more):
    small = {"env.num_envs": 8, "rollout.steps": 8, "eval.episodes": 1, "workers": 0}
    small |= {"replay.warmup": 64, "replay.batch_size": 16} if algo in ("sac", "dqn") else {}
    small |= {"trainer.enable_progress_bar": False, **dict(settings)}
    return voltrl.train(env, algo, steps, 0, folder, settings=small, **more)


def fit(model, env, steps=64):
    given = {"eval": EvalSettings(episodes=1), "workers": 0, "rollout": RolloutSettings(8)}
    if isinstance(model, voltrl.DQN | voltrl.SAC):
        data = voltrl.TransitionDataModule(env, replay=TransitionSettings(warmup=64), **given)
    else:
        data = voltrl.RolloutDataModule(env, **given)
    budget = voltrl.Budget(steps)
    trainer = Trainer(callbacks=[budget], max_epochs=-1, enable_model_summary=False, **QUIET)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    return model.policy


def test_the_network_and_its_actions_are_kept_although_the_observations_have_moved():
    own = {"policy.activation": "relu", "policy.hidden": [7], "policy.observation_clip": 3.0}
    first = learn(Aim(), "ppo", "first", 128, own)
    tuned = learn(Aim(centre=50), "ppo", "tuned", 128, {"algo.lr": 0}, init_from="first")
    assert tuned.policy.settings == first.policy.settings
    assert tuned.policy.predict(SEEN)[0] == pytest.approx(first.policy.predict(SEEN)[0])
    noise = [run.policy.groups[0].action_head.log_std.item() for run in (first, tuned)]
    assert noise[0] == noise[1] != 0


def test_statistics_move_by_the_share_that_is_allowed_and_get_there_in_the_end():
    normalizer = ScaleFreeNormalizer(np.full(2, -np.inf), np.full(2, np.inf), 0.5, 1e-7)
    normalizer.update(moments_of(torch.tensor([[-2.0, 5], [2, 5]])))
    far = moments_of(torch.tensor([[100.0, 900], [300, 700]]))
    normalizer.update_gradually(far, 0.1)
    # The second number had never varied, so 0.5 stood in for its deviation.
    assert normalizer.shift.tolist() == pytest.approx([0.2, 5.05])
    assert (1 / normalizer.scale).tolist() == pytest.approx([2.2, 0.55])
    for _ in range(200):
        normalizer.update_gradually(far, 0.1)
    assert normalizer(far.mean.float()).abs().max() < 1


def test_a_batch_norm_keeps_its_outputs_when_it_is_given_other_reference_states():
    norm, rows = VirtualBatchNorm(1), torch.tensor([[1.0], [5.0]])
    norm.set_from(rows)
    norm.keeps_outputs = True
    norm.set_from(rows * 3 + 7)
    assert norm(rows).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)


@pytest.mark.parametrize("other", [Box(0, 20, (1,)), Discrete(2, start=1)])
def test_actions_that_would_mean_something_else_are_refused(other):
    policy = fit(voltrl.APPO(), Aim(NUMBER if isinstance(other, Box) else CHOICE))
    with pytest.raises(SetupError, match=r"trained on.*action"):
        learn(Aim(other), "ppo", "tuned", init_from=policy)


def test_given_settings_beat_what_the_checkpoint_has():
    first = fit(voltrl.APPO(), Aim(unit=100))
    given = {"policy.initial_std": 1.0, "policy.critic": "shared", "policy.conv_padding": False}
    tuned = learn(Aim(), "ppo", "tuned", 64, given | {"algo.lr": 0}, init_from=first).policy
    assert tuned.groups[0].action_head.log_std.item() == 0
    assert (len(tuned.groups[0].trunks), tuned.settings.conv_padding) == (1, False)
    assert tuned.predict(SEEN)[0] == pytest.approx(first.predict(SEEN)[0])
    with pytest.raises(SetupError, match=r"with policy.normalize_vectors=True\."):
        learn(Aim(), "ppo", "raw", 64, {"policy.normalize_vectors": False}, init_from=first)


def test_a_loaded_model_obeys_the_settings_that_it_is_given_and_keeps_its_values():
    first = fit(voltrl.APPO(policy=PolicySettings(hidden=[7])), Aim(CHOICE, unit=100))
    policy = PolicySettings(initial_logits=[[0, 0], [1, np.log(9).item()]], normalize_values=False)
    model = voltrl.APPO.load_from_checkpoint(
        "model.ckpt", algo=APPOSettings(lr=0, reward_scale=0.01), policy=policy
    )
    tuned = fit(model, Aim(CHOICE, unit=100))
    assert tuned.settings.hidden == [7]
    assert tuned.action_probabilities(SEEN[0]) == pytest.approx([0.1, 0.9], abs=0.01)
    assert tuned.groups[0].value_head.normalizer.scale == 1
    assert tuned.value(SEEN) == pytest.approx(first.value(SEEN), rel=1e-4)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_ppo_adapts_to_rewards_in_other_units(unit):
    fit(voltrl.APPO(), Aim(CHOICE, 0, unit), 128)
    algo = APPOSettings(optimizer="adam", lr=0.01, entropy_weight=0.02)
    tuned = fit(voltrl.APPO.load_from_checkpoint("model.ckpt", algo=algo), Aim(CHOICE, 1), 1024)
    assert tuned.action_probabilities(SEEN[2])[1] > 0.85
    assert tuned.value(SEEN[2]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("unit", "normalize", "factor"), [(2, True, 1), (1, False, 1), (1e-3, True, 1e-3)]
)
def test_dqn_keeps_its_values_unless_the_rewards_are_in_other_units(unit, normalize, factor):
    first = fit(voltrl.DQN(DQNSettings(dueling=False, epsilon_steps=1)), Aim(CHOICE))
    algo = DQNSettings(lr=0, normalize_rewards=normalize)
    model = voltrl.DQN.load_from_checkpoint("model.ckpt", algo=algo)
    tuned = fit(model, Aim(CHOICE, unit=unit))
    assert tuned.value(SEEN) == pytest.approx(factor * first.value(SEEN), rel=1e-4)
    # Every reward is half the unit.
    assert tuned.groups[0].rewards.scale == pytest.approx(0.2 / unit if normalize else 1)
    assert tuned.groups[0].epsilon == pytest.approx(0.02)


def test_sac_keeps_its_critics_and_its_temperature_unless_another_is_given():
    own = {"algo.critic_hidden": [9], "algo.initial_temperature": 0.003}
    learn(Aim(), "sac", "first", 1, own | {"replay.warmup": 999})
    for given, expected in [({}, 0.003), ({"algo.initial_temperature": 0.1}, 0.1)]:
        settings = given | {"replay.warmup": 999}
        tuned = learn(Aim(), "sac", str(expected), 1, settings, init_from="first")
        assert tuned.policy.groups[0].log_temperature.exp().item() == pytest.approx(expected)


def test_es_starts_from_the_actor_of_ppo_and_ppo_says_why_not_from_sac():
    first = fit(voltrl.APPO(policy=PolicySettings(critic="separate")), Aim())
    tuned = learn(Aim(), "es", "es", 64, {"algo.lr": 0}, init_from=first)
    assert tuned.policy.predict(SEEN)[0] == pytest.approx(first.predict(SEEN)[0])
    with pytest.raises(SetupError, match="and APPO needs those of ActorCritic"):
        learn(Aim(), "ppo", "ppo", init_from=learn(Aim(), "sac", "sac", 64))


def test_an_encoder_of_ones_own_must_be_named_unless_it_is_in_memory():
    own = {"policy.encoder": "tiny_parts.Plain"}
    first = learn(Aim(), "ppo", "first", settings=own)
    with pytest.raises(SetupError, match=r"name it as policy\.encoder"):
        learn(Aim(), "ppo", "refused", init_from="first")
    for folder, settings, source in [("a", own, "first"), ("b", {}, first.policy)]:
        tuned = learn(Aim(), "ppo", folder, settings=settings, init_from=source)
        assert tuned.policy.settings.encoder == "tiny_parts.Plain"


def test_a_source_sets_only_the_arguments_of_the_network():
    arguments = {"dueling": False, "extensions": ["stranger.Code"]}
    defaults = voltrl.DQN.fine_tuning_defaults(
        Pretrained("", {}, {"network_args": arguments}, None)
    )
    assert defaults["algo.dueling"] is False
    assert "algo.extensions" not in defaults
