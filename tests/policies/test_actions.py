"""No action is forbidden or outside its space, whatever the space is."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from harness import learn

import voltrl
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.exporting import to_onnx
from voltrl.settings import PolicySettings, SetupError

MASK, EMPTY = [0, 1, 0, 0, 1], [1, 1, 0, 0, 0]
PARTLY_FIXED = Box(np.float32([0, 3]), np.float32([4, 3]))
SPACES = {
    "partly_fixed": PARTLY_FIXED,
    "fixed": Box(2, 2, (2,)),
    "odd": Dict(
        one=Discrete(1, start=-4),
        offsets=MultiDiscrete([1, 3], start=[5, -1]),
        whole=Box(np.array([7, 0]), np.array([7, 1000]), dtype=np.int32),
        above=Box(5, np.inf, ()),
        fixed=Box(0, 0, (1,), np.float16),
    ),
}


def fresh(action, masked=False):
    spec = EnvSpec({"agents": AgentGroup(Box(0, 1, (1,)), action, masked=masked)})
    return voltrl.Policy(spec, PolicySettings())


@pytest.mark.parametrize(
    ("seen", "masks", "said"),
    [
        ([0.0], None, "Pass action_masks="),
        ([[0.0]] * 2, [MASK, EMPTY], "allows nothing"),
        ([[0.0]] * 2, np.transpose([MASK, MASK]), r"the shape \(5, 2\)"),
        ([np.nan], MASK, "is NaN"),
    ],
)
def test_what_could_give_a_forbidden_action_is_refused(seen, masks, said):
    policy = fresh(MultiDiscrete([2, 3]), masked=True)
    for method in (policy.predict, policy.action_probabilities):
        with pytest.raises(SetupError, match=said):
            method(seen, action_masks=masks)


@pytest.mark.slow
def test_an_export_fails_on_a_mask_that_allows_nothing():
    model = to_onnx(fresh(MultiDiscrete([2, 3]), masked=True), "agents")
    from onnxruntime import InferenceSession

    def act(*masks):
        given = {"observation": np.zeros((2, 1), np.float32), "action_mask": np.array(masks, bool)}
        return InferenceSession(model).run(None, given)[0].tolist()

    assert act(MASK, MASK) == [[1, 2], [1, 2]]
    with pytest.raises(Exception, match="out of data bounds"):
        act(MASK, EMPTY)


def test_a_number_that_cannot_vary_is_in_no_density():
    policy = fresh(PARTLY_FIXED)
    policy.groups[0].action_head.linear.weight.data.zero_()
    # The first number is one deviation from its middle.
    assert policy.log_prob([0.0], [4, 3]) == pytest.approx(-0.5 - np.log(2 * np.pi) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "name"),
    [
        (algo, name)
        for algo in ("ppo", "a2c", "sac", "es", "bc")
        for name in SPACES
        if (algo, name) != ("sac", "odd")
    ],
)
def test_any_legal_space_trains(algo, name):
    space = SPACES[name]

    class Strict(gymnasium.Env):
        observation_space = action_space = space

        def reset(self, seed=None, options=None):
            return space.sample(), {}

        def step(self, action):
            assert action in space
            return space.sample(), float(np.random.rand()), np.random.rand() < 0.3, False, {}

    own = {
        "sac": {"replay.warmup": 16, "algo.critic_hidden": [8]},
        "es": {"algo.batch_size": 4},
        "bc": {"teacher": "random"},
    }
    settings = {"env.num_envs": 2, "rollout.steps": 16, "eval.episodes": 2, "workers": 0}
    policy = learn(Strict, 64, algo=algo, settings=settings | own.get(algo, {})).policy
    assert all(map(torch.all, map(torch.isfinite, policy.parameters())))
    action, _ = policy.predict(seen := space.sample(), deterministic=False)
    assert action in space
    assert np.isfinite(policy.log_prob(seen, action))
