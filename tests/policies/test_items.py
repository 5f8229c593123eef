"""An action that picks one item of a Sequence."""

import numpy as np
import pytest
import torch
from benchmarks.puzzles import ShortestJob
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from harness import fresh_policy, learn, logged, replaying
from hypothesis import given, strategies as st
from onnxruntime import InferenceSession

import voltrl
from voltrl.cli import main
from voltrl.policies.items import ItemHead
from voltrl.settings import GymSettings, SetupError


class Depot(ShortestJob):
    """The jobs lie beside other entries, and the first is always forbidden."""

    def __init__(self):
        super().__init__(3, 4, 5)
        other = Sequence(Box(0, 1, (1,)), stack=True)
        self.observation_space = Dict(jobs=self.observation_space, trucks=other, day=Discrete(2))

    def reset(self, **arguments):
        jobs, _ = super().reset(**arguments)
        return {"jobs": jobs, "trucks": jobs[:1, :1], "day": 0}, {"action_mask": np.arange(5) > 0}


def jobs(max_items=6, **kwargs):
    kwargs = {"most": 4, "options": 6} | kwargs
    return GymSettings("benchmarks.puzzles:ShortestJob", max_items=max_items, kwargs=kwargs)


@pytest.fixture(scope="module")
def chooser():
    policy = fresh_policy(jobs())
    torch.nn.init.normal_(policy.networks["agents"].action_head.linear.weight)
    return policy


@given(st.integers(1, 6), st.integers(0, 99))
def test_chances_follow_their_items_in_any_order_and_absent_ones_have_none(chooser, count, seed):
    random = np.random.default_rng(seed)
    items, order = random.random((count, 3), np.float32), random.permutation(count)
    chances, shuffled = (chooser.action_probabilities(x) for x in (items, items[order]))
    np.testing.assert_allclose(shuffled[:count], chances[order], atol=1e-5)
    assert chances[:count].sum() == pytest.approx(1) and len(set(chances[:count])) == count
    assert not chances[count:].any()


def test_a_mask_applies_as_well_and_alone_if_it_leaves_no_item():
    policy = fresh_policy(GymSettings(f"{__name__}:Depot"), choose_from="jobs")
    seen, info = Depot().reset(seed=0)
    for count, wanted in [(3, [0, 1, 1, 0, 0]), (1, [0, 1, 1, 1, 1])]:
        shown = seen | {"jobs": seen["jobs"][:count]}
        chances = policy.action_probabilities(shown, action_masks=info["action_mask"])
        assert (chances > 0).tolist() == wanted


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", pytest.param("dqn", marks=pytest.mark.exhaustive)])
def test_it_learns_to_pick_the_shortest_also_among_more_and_is_exported(algo):
    if algo == "ppo":
        run = learn(jobs(), 4096)
    else:
        run = replaying(jobs(), "dqn", 300, {"algo.lr": 0.003})
    assert voltrl.evaluate(run, jobs(fewest=5, most=6), episodes=200)["return_mean"] > 0.75
    main(["export", "run", "--trust"])
    items = np.random.default_rng(0).random((20, 6, 4), np.float32)
    items[:, :, 0], items[:, 4:] = 1, 0
    (actions,) = InferenceSession("run/policy.onnx").run(None, {"observation": items})
    assert actions.tolist() == [run.policy.predict(each[:4, 1:])[0] for each in items]


def test_cloning_leaves_out_a_teachers_absent_items():
    run = learn(jobs(), 256, algo="bc", settings={"teacher": "random"})
    assert 0 < logged(run.dir, "learn/cross_entropy")[-1][1] < np.log(4)


def test_spaces_that_leave_it_open_get_the_setting_named(caplog):
    run = learn(jobs(max_items=9), 1)
    assert "set policy.choose_from=observation" in caplog.text
    assert not isinstance(run.policy.networks["agents"].action_head, ItemHead)


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (jobs(), "job", "Name one of: observation"),
        (jobs(max_items=5), "observation", "Set env.max_items=6"),
        (GymSettings("CartPole-v1"), "observation", "Set policy.choose_from=none"),
    ],
)
def test_a_sequence_that_cannot_be_chosen_from_is_refused(env, name, message):
    with pytest.raises(SetupError, match=message):
        fresh_policy(env, choose_from=name)
