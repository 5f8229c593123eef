import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from harness import fit, fresh_policy, python, tiny
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tiny_envs import Mixed

import voltrl
from voltrl.settings import GymSettings, SetupError

READ_IN_A_NEW_PROCESS = """
import json, sys, voltrl
policy = voltrl.load("alone.ckpt")
actions, state = policy.predict([[1.0], [9.0]])
print(json.dumps([actions.tolist(), state.tolist(), policy.value([[1.0], [9.0]]).tolist()]))
assert not {"lightning", "tiny_envs"} & set(sys.modules)
"""


@pytest.mark.slow
def test_a_checkpoint_alone_gives_the_same_policy_in_a_new_process():
    run = fit(tiny("Aim", space="box"), 3, algo={"reward_scale": 3}, policy={"recurrent": "gru"})
    run.trainer.save_checkpoint("alone.ckpt")
    found = json.loads(python("-c", READ_IN_A_NEW_PROCESS, fresh=True).stdout)
    expected = [*run.policy.predict([[1.0], [9.0]]), run.policy.value([[1.0], [9.0]])]
    assert found == [array.tolist() for array in expected]


@pytest.mark.slow
def test_stable_baselines_can_evaluate_a_recurrent_policy():
    policy = fit(tiny("Recall"), 25, algo={"lr": 3e-3}, policy={"recurrent": "gru"}).policy
    assert evaluate_policy(policy, make_vec_env("Recall-v0", 3, seed=0), 12) == (1, 0)


def test_episode_start_clears_only_its_own_memory():
    policy = fresh_policy(tiny("Blank"), recurrent="lstm")
    first, state = policy.predict(np.ones((2, 1)))
    second, _ = policy.predict(np.ones((2, 1)), state, episode_start=np.array([True, False]))
    assert second[0] == first[0] != second[1]


def test_one_nested_observation_or_a_batch_of_them():
    policy = fresh_policy(tiny("Mixed"), conv=[[4, 4, 2]])
    one, _ = Mixed().reset(seed=0)
    batch = {"picture": [one["picture"]] * 3, "bits": [one["bits"]] * 3}
    batch["rest"] = tuple([part] * 3 for part in one["rest"])
    assert policy.value(batch) == pytest.approx([policy.value(one)] * 3, abs=1e-5)
    assert policy.predict(one, action_masks=[0, 0, 1])[0] == 2
    actions, _ = policy.predict(batch, deterministic=False, action_masks=np.eye(3, dtype=bool))
    assert actions.tolist() == [0, 1, 2]


def test_a_single_action_suits_an_environment_that_looks_it_up():
    env = gymnasium.make("Taxi-v4")
    observation, info = env.reset(seed=0)
    policy = fresh_policy(GymSettings("Taxi-v4"))
    action, _ = policy.predict(observation, action_masks=info["action_mask"])
    assert info["action_mask"][action]
    assert env.step(action)[1] == -1


def test_an_observation_of_the_wrong_shape_is_explained():
    with pytest.raises(SetupError, match=r"shape \(3,\).*shape \(2,\)"):
        fresh_policy(tiny("Counter")).predict(np.zeros(3))


class Trap:
    def __reduce__(self):
        return (Path.touch, (Path("sprung"),))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"voltrl": Trap()}, "would run code"),
        ({"state_dict": {}}, "not written by voltrl"),
        ({"voltrl": {"format": 99}}, "Upgrade voltrl"),
    ],
)
def test_a_foreign_file_is_refused_and_runs_nothing(content, cause):
    torch.save(content, "file.ckpt")
    with pytest.raises(SetupError, match=cause):
        voltrl.load("file.ckpt")
    assert not Path("sprung").exists()


def test_an_argument_that_is_an_object_does_not_spoil_the_checkpoint():
    run = fit(tiny("SeedLog", folder=Path.cwd()), 1)
    run.trainer.save_checkpoint("run.ckpt")
    assert voltrl.load("run.ckpt").value([0.5]) == run.policy.value([0.5])
