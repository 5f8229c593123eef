"""Finding out whether an environment has goals, and how to reward a step for another goal."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from gymnasium import Space

from voltrl.envs import spaces
from voltrl.envs.env_spec import ACHIEVED, AGENTS, DESIRED, EnvSpec
from voltrl.envs.layers import layers
from voltrl.envs.making import make_env
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import own_streams
from voltrl.replay.hindsight import GoalFunction, GoalRules
from voltrl.settings import EnvSettings, SetupError, TransitionSettings
from voltrl.utils.imports import import_object

_METHODS = ("compute_reward", "compute_terminated")
_TRIAL_STEPS = 20


class NoGoals(SetupError):
    """Hindsight does not apply to this run."""


def has_goals(spec: EnvSpec) -> bool:
    if not spec.has_one_agent or AGENTS not in spec.groups:
        return False
    arrays: dict[Any, Space] = dict(spaces.leaves(spec.groups[AGENTS].observation, ACHIEVED[:1]))
    return {ACHIEVED, DESIRED} <= arrays.keys() and arrays[ACHIEVED].shape == arrays[DESIRED].shape


def observed_keys(spec: EnvSpec) -> list[str]:
    return [key for x in spec.groups.values() for key in spaces.children(x.observation) or ()]


def goal_rules(env: EnvSettings, replay: TransitionSettings, closing: ExitStack) -> GoalRules:
    """The functions of `replay` or else the environment's methods, after a trial of them.

    `closing` is to close the instance that the methods belong to.
    """
    found = {name: getattr(replay, name) for name in _METHODS}
    found = {k: import_object(x, f"replay.{k}=") if type(x) is str else x for k, x in found.items()}
    with own_streams(0):
        made = make_env(env, env_seeds(0, Purpose.PROBE, 0, 1))
        closing.callback(made.close)
        owners = layers(made.simulators()[0])
        for name in (name for name in _METHODS if found[name] is None):
            found[name] = next((getattr(x, name) for x in owners if hasattr(x, name)), None)
        if found["compute_reward"] is None:
            raise NoGoals(
                "the environment has no compute_reward. Set replay.compute_reward=MODULE:NAME"
            )
        steps = made.rollout(_TRIAL_STEPS)[0, :].cpu()
    achieved = steps["next", AGENTS, *ACHIEVED][:, 0].numpy()
    desired = steps[AGENTS, *DESIRED][:, 0].numpy()
    # Goals that are reached are tried too, since random steps seldom reach one.
    trial = (np.concatenate([achieved, achieved]), np.concatenate([desired, achieved]))
    rules = GoalRules(*(each and _tried(name, each, *trial) for name, each in found.items()))
    real, computed = steps["next", AGENTS, "reward"][:, 0].numpy(), rules.reward(achieved, desired)
    differs = ~np.isclose(real, computed, rtol=1e-3, atol=1e-5)
    # A last step may have a penalty of its own.
    if differs[:-1].sum() > len(real) / 2:
        raise NoGoals(
            f"compute_reward gives {computed[differs][0]:.4g} for a step that earned "
            f"{real[differs][0]:.4g}. Give one that agrees, as replay.compute_reward=MODULE:NAME"
        )
    return rules


def _at_once(function: Callable[..., Any]) -> GoalFunction:
    def batched(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        found = function(achieved, desired, np.full(len(achieved), {}))
        return np.broadcast_to(np.ravel(found), len(achieved))

    return batched


def _tried(name: str, function: Callable[..., Any], *trial: np.ndarray) -> GoalFunction:
    """The function on batches. One that was written for a single goal is called for each row."""

    def singly(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.ravel([function(*pair, {}) for pair in zip(achieved, desired, strict=True)])

    batched = None
    with suppress(Exception):
        batched = _at_once(function)(*trial)
    try:
        expected = singly(*trial)
    except Exception as error:  # The function is the user's, and may fail in any way.
        if batched is None:
            raise NoGoals(
                f"{name}(achieved_goal, desired_goal, info) fails with an empty info: "
                f"{error!r:.80}. Give one that takes all three, as replay.{name}=MODULE:NAME"
            ) from error
        return _at_once(function)
    agrees = (
        batched is not None and expected.shape == batched.shape and np.allclose(expected, batched)
    )
    return _at_once(function) if agrees else singly
