import numpy as np
import pytest
import torch
from harness import fit, fresh_policy, tiny
from tensordict import TensorDict

from voltrl.evaluation.episodes import Evaluator
from voltrl.evaluation.metrics import summarize
from voltrl.settings import EvalSettings


def test_short_episodes_are_not_favoured():
    env = tiny("ShortOrLong")
    episodes = Evaluator(env, range(300), EvalSettings()).play(fresh_policy(env), 400)
    assert len(episodes) == 400
    # The standard error is 45. The first 400 episodes to end would average about 600.
    assert episodes["return"].mean() == pytest.approx(1000, abs=135)


def test_memory_clears_between_evaluation_episodes():
    env = tiny("Blank")
    policy = fresh_policy(env, recurrent="lstm")
    state, actions = None, []
    for _ in range(4):
        action, state = policy.predict([1.0], state)
        actions.append(action.item())
    assert abs(actions[3] - actions[0]) > 1e-5
    returns = Evaluator(env, [0, 1], EvalSettings()).play(policy, 7)["return"]
    np.testing.assert_allclose(returns, sum(actions[:3]), rtol=1e-4)


def test_evaluating_changes_neither_the_normalisers_nor_the_random_stream():
    env = tiny("Aim", space="box")
    policy = fit(env, 2).policy
    before = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    stream = torch.get_rng_state()
    Evaluator(env, range(4), EvalSettings(deterministic=False)).play(policy.train(), 8)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    assert policy.groups[0].inputs[0].normalizer.samples == 2 * 8 * 16
    assert torch.equal(torch.get_rng_state(), stream)


def test_an_endless_episode_is_cut_and_counted():
    env = tiny("Endless")
    evaluator = Evaluator(env, [0], EvalSettings(max_episode_steps=25))
    for _ in range(2):
        figures = summarize(evaluator.play(fresh_policy(env), 2), "return")
        assert (figures["return"], figures["cut_short"]) == (25, 1)


def test_a_figure_with_weights_is_averaged_by_them():
    episodes = {"return": [0.0, 0.0], "goals": [1.0, 0.0], "goals/weight": [1.0, 3.0]}
    figures = summarize(TensorDict(episodes, [2]), "goals")
    assert figures == {"return": 0, "return_sem": 0, "goals": 0.25, "score": 0.25}


def test_the_summary_has_the_standard_error_and_the_tasks_own_score():
    episodes = TensorDict({"return": [1.0, 3.0], "goals": [0.0, 1.0]}, [2])
    expected = {"return": 2, "return_sem": 1, "goals": 0.5, "score": 0.5}
    assert summarize(episodes, "goals") == pytest.approx(expected)
