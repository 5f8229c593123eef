"""Between the arrays of a single-agent library and the trees of the contract."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space

from voltrl.envs.contract import Tree
from voltrl.envs.layout import AGENTS
from voltrl.envs.spaces import to_tensors


def view(space: Space, observations: Any, num_envs: int) -> Tree:
    return {AGENTS: {"observation": to_tensors(space, observations, (num_envs, 1))}}


def outcome(reward: Any, terminated: Any, truncated: Any) -> Tree:
    terminated, truncated = (np.array(f, bool).reshape(-1, 1) for f in (terminated, truncated))
    return {
        "done": torch.from_numpy((terminated | truncated)[:, 0]),
        AGENTS: {
            "reward": torch.from_numpy(np.array(reward, np.float32).reshape(-1, 1)),
            "terminated": torch.from_numpy(terminated),
            "truncated": torch.from_numpy(truncated),
        },
    }
