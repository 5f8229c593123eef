"""Single states, picked from the steps of a rollout."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.acting.actor import make_collector
from voltrl.acting.rivals import random_actor
from voltrl.envs.contract import make_env
from voltrl.settings import EnvSettings

_STEPS_PER_STATE = 4


def deciding(steps: TensorDict, group: str, among: Tensor) -> Tensor:
    """[envs, steps, agents]: who decided, at those of the steps that `among` flags."""
    among = among.to(steps["done"].device)[..., None].expand(steps[group].shape)
    return among & steps.get((group, "acts"), True)


def pick_states(
    steps: TensorDict, group: str, among: Tensor, count: int, random: np.random.Generator
) -> TensorDict:
    """[at most count], on the CPU: all that an actor was shown at some of a group's decisions."""
    places = deciding(steps, group, among).nonzero()
    env, step, agent = places[random.permutation(len(places))[:count]].T
    states = steps[group].select("observation", "action_mask", strict=False)[env, step, agent]
    return states.update(steps.select("shared", strict=False)[env, step]).cpu()


def states_of_random_play(
    settings: EnvSettings, seeds: Sequence[int], count: int
) -> dict[str, TensorDict]:
    """Up to that many for each group."""
    env = make_env(settings, seeds)
    env.serve_critic(central=False)
    length = math.ceil(_STEPS_PER_STATE * count / len(seeds))
    collector = make_collector(env, random_actor(env, seeds[0]), length)
    steps, random = collector.rollout(), np.random.default_rng(seeds[0])
    collector.shutdown()
    everywhere = torch.ones(steps.shape, dtype=torch.bool)
    return {name: pick_states(steps, name, everywhere, count, random) for name in env.layout.groups}
