"""Vector environments of tensors, here on the CPU. `test_device.py` has them on a device."""

import numpy as np
import pytest
import torch
from harness import learn, logged, play
from tiny_tensors import Lab, Pointing

import voltrl
from voltrl.cli import main
from voltrl.envs.making import make_env
from voltrl.envs.tensor_vector import _warn_of_assumed_mode
from voltrl.settings import GymSettings, SetupError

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


def test_without_a_last_observation_the_one_before_stands_in():
    steps = play(pointing(final=False), ONES)
    assert ages(steps)[0] == [0, 1, 2, 0, 1, 2, 0]
    assert ages(steps["next"])[0] == [1, 2, 2, 1, 2, 2, 1]


def test_an_episodes_figures_are_those_of_its_last_step_and_not_of_the_next_ones_first():
    run = learn(Pointing, 256, settings={"eval.episodes": 4, "env.num_envs": 4, "workers": 0})
    assert logged(run.dir, "eval/info/age")[-1][1] == logged(run.dir, "eval/length")[-1][1] == 4.5


def test_a_mask_in_the_info_is_obeyed():
    settings = {"env.kwargs.discrete": True, "env.kwargs.masked": True, "workers": 0}
    run = learn(Pointing, settings=settings)
    seen, mask = np.array([[1, 0, 0], [-1, 0, 0]]), np.array([[0, 1, 1]] * 2)
    assert run.policy.predict(seen, action_masks=mask)[0].tolist() == [2, 1]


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


def test_evaluations_leave_one_instances_episodes_time_to_end_or_say_so(caplog):
    many = {"env.num_envs": 4096, "rollout.steps": 2, "algo.epochs": 1, "algo.minibatch_size": 8192}
    run = learn(Lab, 8 * 8192, settings=many | {"policy.hidden": []})
    assert [steps for steps, _ in logged(run.dir, "eval/score")] == [8 * 8192]
    assert "Raise eval.every_steps" not in caplog.text
    learn(Lab, 32, "often", settings={"rollout.steps": 2, "eval.every_steps": 16})
    assert "cut every training episode off within 2 steps" in caplog.text


def test_check_passes_one_instance(capsys):
    main(["check", "env=gym", "env.id=tiny_tensors:Lab"])
    assert "num_envs=1" not in capsys.readouterr().out


def test_an_autoreset_mode_that_is_only_assumed_is_pointed_out(caplog):
    _warn_of_assumed_mode.cache_clear()
    play(pointing(), ONES)
    assert not caplog.text
    play(pointing(final=False), ONES)
    assert caplog.text.count("is taken to reset within the step") == 1


def test_what_it_cannot_do_or_gives_wrongly_is_refused():
    with pytest.raises(SetupError, match="Give it a time limit of its own"):
        make_env(GymSettings("tiny_tensors:Pointing", max_episode_steps=2), range(4))
    env = pointing()
    env.simulators()[0]._shown = torch.zeros(4, 5)
    with pytest.raises(SetupError, match=r"arrays of shape \(5,\)"):
        play(env, ONES)
