"""One step of acting with fixed shapes and no branching on data, as a GPU and a compiler need."""

import math
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Generator, Tensor

from voltrl.envs import spaces
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import GLOBAL_KEYS
from voltrl.policies.heads import Categoricals, Gaussians, Mixed
from voltrl.policies.network import Distribution, Network


class Noise(NamedTuple):
    """The random numbers of one step, which a compiled function cannot draw from a generator."""

    uniform: Tensor
    """[rows, choices, 1], in [0, 1)."""
    normal: Tensor
    """[rows, numbers]."""
    generator: Generator
    """For a distribution that samples in a way of its own."""


def noise_sizes(action: Space) -> tuple[int, int]:
    """How many choices an action has, and how many other numbers."""
    numbers = (array.shape for _, array in spaces.leaves(action) if not spaces.choice_counts(array))
    return len(spaces.choice_counts(action)), sum(map(math.prod, numbers))


def discrete_paths(observation: Space) -> dict[spaces.Path, Any]:
    """The lowest value of each array that is to be one-hot."""
    arrays = spaces.leaves(observation, ("observation",))
    return {p: spaces.lowest(x) for p, x in arrays if isinstance(x, Discrete | MultiDiscrete)}


def decide_for_all(
    network: Network, shown: Tree, memory: tuple[Tensor, ...], noise: Noise | None
) -> tuple[dict[str, Tensor], tuple[Tensor, ...]]:
    """Every agent goes through the network, and what those that wait would do is then dropped.

    Args:
        shown: what one group is shown, as flat rows; and `shared` and `state`, for each world.
        memory: each row's `rnn_state`, and whether that is blank; or nothing.
        noise: without it, actions are greedy.

    Returns:
        The record that `PolicyRunner` describes, but for the `action`; and the next `memory`.
    """
    clear, active, agents = shown["reset_rnn"], shown.get("active_mask"), network.group.agents
    if any(key in shown for key in GLOBAL_KEYS):
        numbers = torch.arange(len(clear), device=clear.device)
        shown = shown | {"state_index": numbers // agents, "agent": numbers % agents}
    inputs, mask, record = network.prepare(shown), shown.get("action_mask"), {}
    if memory:
        before = record["rnn_state"] = memory[0].masked_fill(clear[:, None], 0)
        starts = record["episode_start"] = memory[1] | clear
        distribution, after = network.act(inputs, mask, before, [starts])
        assert after is not None
        if active is None:
            memory = after, torch.zeros_like(starts)
        else:
            memory = after.where(active[:, None], before), starts & ~active
    else:
        distribution, _ = network.act(inputs, mask)
    raw = distribution.mode() if noise is None else _sample(distribution, noise)
    log_prob = distribution.log_prob(raw)
    if active is not None:
        raw, log_prob = raw.where(active[:, None], 0), log_prob.where(active, 0)
    return record | {"raw_action": raw, "log_prob": log_prob}, memory


def _sample(distribution: Distribution, noise: Noise) -> Tensor:
    """What `distribution.sample` gives if it draws these numbers."""
    own: Any = distribution
    sample = type(own).sample
    if sample is Mixed.sample:
        parts = _sample(own.choices, noise).float(), _sample(own.numbers, noise)
        return torch.cat(parts, 1)
    if sample is Categoricals.sample and own.log_probs.shape[:2] == noise.uniform.shape[:2]:
        return own.from_noise(noise.uniform)
    if sample is Gaussians.sample and own.mean.shape == noise.normal.shape:
        return own.from_noise(noise.normal)
    return distribution.sample(noise.generator)
