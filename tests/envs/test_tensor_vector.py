"""Vector environments of tensors, here on the CPU. `test_device.py` has them on a device."""

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from harness import fit, learn, logged, play
from tiny_tensors import Lab, Pointing

import voltrl
from voltrl.cli import main
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.making import make_env
from voltrl.settings import GymSettings, SetupError, TransitionSettings

ONES = torch.ones(7, 4, 1, 1)


def pointing(name="Pointing", **kwargs):
    return make_env(GymSettings(f"tiny_tensors:{name}", 4, kwargs=kwargs), range(4))


def ages(steps):
    return steps["agents", "observation"][:, :, 0, 1].long().tolist()


class OneByOne(Pointing):
    """As Gymnasium's own give the last observations: None for an episode that goes on."""

    def step(self, action):
        *step, info = super().step(action)
        final = np.full(self.num_envs, None)
        for index in (step[2] | step[3]).nonzero()[:, 0].tolist():
            final[index] = info["final_observation"][index]
        return *step, {"final_obs": final}


@pytest.mark.parametrize("kind", [Pointing, OneByOne])
def test_an_ending_shows_the_last_observation_and_the_next_step_the_first(kind):
    steps = play(make_env(voltrl.RolloutDataModule(kind).env, range(4)), ONES)
    assert ages(steps)[:2] == [[0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 0, 1, 2]]
    assert ages(steps["next"])[:2] == [[1, 2, 3, 1, 2, 3, 1], [1, 2, 3, 4, 1, 2, 3]]
    after = steps["next", "agents"]
    assert after["truncated"].nonzero()[:, :2].tolist() == [[0, 2], [0, 5], [1, 3], [3, 5]]
    assert after["terminated"].nonzero()[:, :2].tolist() == [[2, 4]]


class Blind(Pointing):
    def __init__(self, num_envs=4):
        super().__init__(num_envs, final=False)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, action):
        ages = self._ages.float()
        seen, _, *rest = super().step(action)
        return seen, ages + 1, *rest


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_without_a_last_observation_the_step_to_a_time_limit_is_dropped(steps):
    run = fit(as_env_settings(Blind, {"num_envs": 4}), 14 // steps, steps=steps)
    buffer = voltrl.TransitionBuffer(
        TransitionSettings(64 * 4, 1), run.policy.env_spec.groups["agents"], 0
    )
    learned = [[] for _ in range(4)]
    for rollout in run.rollouts:
        buffer.add(rollout.groups["agents"], rollout.restarted)
        rows = rollout.groups["agents"].steps
        age = rows["observation"][..., 1]
        for env, at in rows["valid"].nonzero().tolist():
            learned[env].append(age[env, at].item())
            assert rows["reward"][env, at] == age[env, at] + 1
            assert rows["terminated"][env, at] or age[env, at + 1] == age[env, at] + 1
    # The first is cut off after three steps, and the third terminates after five.
    assert (learned[0][:8], learned[2][:10]) == ([0, 1] * 4, [0, 1, 2, 3, 4] * 2)
    drawn = buffer.sample(1)
    now, later = drawn.steps["observation"][:, 1].chunk(2)
    assert (drawn.terminated | (later == now + 1)).all()


def test_an_episodes_figures_are_those_of_its_last_step_and_not_of_the_next_ones_first():
    run = learn(Pointing, 256, settings={"eval.episodes": 4, "env.num_envs": 4, "workers": 0})
    assert logged(run.dir, "eval/info/age")[-1][1] == logged(run.dir, "eval/length")[-1][1] == 4.5


def test_a_mask_in_the_info_is_obeyed():
    settings = {"env.kwargs.discrete": True, "env.kwargs.masked": True, "workers": 0}
    run = learn(Pointing, settings=settings)
    seen, mask = np.array([[1, 0, 0], [-1, 0, 0]]), np.array([[0, 1, 1]] * 2)
    assert run.policy.predict(seen, action_masks=mask)[0].tolist() == [2, 1]


@pytest.mark.slow
def test_one_instance_with_a_group_for_the_critic_is_learned_without_any_setting():
    run = learn(Lab, 6144)
    spec = run.policy.env_spec
    assert ([*spec.groups["agents"].observation], [*spec.state]) == (["policy"], ["critic"])
    # The best is 4.5, and pointing at random gets 0.
    assert run.score > 3.5
    assert voltrl.evaluate(run, episodes=8)["return_mean"] > 3.5
    assert not Lab.open
    with pytest.raises(SetupError, match=r"Pass a dict with \['policy'\]"):
        run.policy.predict(torch.zeros(3))
    with pytest.raises(SetupError, match=r"or \['critic'\] in the observation"):
        run.policy.value({"policy": np.zeros(3)})


@pytest.mark.slow
def test_evaluations_leave_one_instances_episodes_time_to_end_or_are_refused():
    many = {"env.num_envs": 4096, "rollout.steps": 2, "algo.epochs": 1, "algo.minibatch_size": 8192}
    run = learn(Lab, 8 * 8192, settings=many | {"policy.hidden": []})
    assert [steps for steps, _ in logged(run.dir, "eval/score")] == [8 * 8192]
    with pytest.raises(SetupError, match="cut every training episode off within 2 steps"):
        learn(Lab, 32, "often", settings={"rollout.steps": 2, "eval.every_steps": 16})


@pytest.mark.slow
def test_check_passes_one_instance(capsys):
    main(["check", "env=gym", "env.id=tiny_tensors:Lab"])
    assert "num_envs=1" not in capsys.readouterr().out


def test_an_autoreset_mode_that_is_neither_declared_nor_evident_is_refused():
    assert play(pointing(), ONES)["next", "done"].any()
    with pytest.raises(SetupError, match=r"Set its metadata\['autoreset_mode'\]"):
        play(pointing(final=False), ONES)


def test_what_it_cannot_do_or_gives_wrongly_is_refused():
    with pytest.raises(SetupError, match="Give it a time limit of its own"):
        make_env(GymSettings("tiny_tensors:Pointing", max_episode_steps=2), range(4))
    env = pointing()
    env.simulators()[0]._shown = torch.zeros(4, 5)
    with pytest.raises(SetupError, match=r"arrays of shape \(5,\)"):
        play(env, ONES)
