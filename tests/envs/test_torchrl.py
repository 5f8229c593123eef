import pytest
import torch
from harness import play
from torchrl.envs import VmasEnv

from voltrl.envs.making import make_env
from voltrl.settings import GymSettings, TorchRLSettings


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_it_gives_the_steps_endings_and_restarts_of_the_environment_inside(name):
    arguments = {"env_name": name, "max_episode_steps": 12}
    ours = make_env(TorchRLSettings("torchrl.envs:GymEnv", kwargs=arguments), [5])
    theirs = make_env(GymSettings(name, max_episode_steps=12), [5])
    # TorchRL spends one reset on seeding.
    theirs.reset_envs(torch.tensor([True]))
    actions = theirs.full_action_spec["agents", "action"].rand([200])
    found, wanted = (play(env, actions) for env in (ours, theirs))
    assert wanted["next", "agents", "truncated"].any()
    # Gymnasium also flags a time limit that coincides with a termination, where it means nothing.
    wanted["next", "agents", "truncated"] &= ~wanted["next", "agents", "terminated"]
    torch.testing.assert_close(found.to_dict(), wanted.to_dict())


def test_transforms_apply_and_an_environment_may_keep_its_state_in_the_step():
    wrappers = [{"path": "torchrl.envs.StepCounter", "max_steps": 3}]
    env = make_env(TorchRLSettings("torchrl.envs:PendulumEnv", wrappers=wrappers), [1, 2])
    steps = play(env, torch.ones(7, 2, 1, 1))
    assert steps["next", "agents", "truncated"][0, :, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    before, after = (side["agents", "observation", "th"] for side in (steps, steps["next"]))
    assert (before[0, 1:, 0] == after[0, :-1, 0]).tolist() == [1, 1, 0, 1, 1, 0]


def navigation(num_envs):
    return VmasEnv("navigation", num_envs=num_envs, n_agents=3, max_steps=2)


def test_a_batched_environment_of_groups_keeps_its_agents_apart(monkeypatch):
    monkeypatch.setattr("torchrl.envs.navigation", navigation, raising=False)
    env = make_env(TorchRLSettings("torchrl.envs:navigation"), [1, 2])
    assert env.env_spec.groups["agents"].agents == 3
    pushes = torch.tensor([[1.0, 0], [-1, 0], [0, 0]]).expand(4, 2, 3, 2)
    steps = play(env, pushes)
    speeds = steps["next", "agents", "observation"][:, 0, :, 2]
    assert speeds.sign().tolist() == [[1, -1, 0]] * 2
    assert steps["next", "done"].tolist() == [[0, 1, 0, 1]] * 2
