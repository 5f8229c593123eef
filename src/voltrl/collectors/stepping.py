"""The loop in which a player and a batch of environments take turns."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.collectors import Collector

from voltrl.collectors.runner import Player, PolicyRunner
from voltrl.envs.contract import BatchedEnv, Tree


class DictCollector:
    """Gives what TorchRL's `Collector` would, but makes one TensorDict for the whole rollout.

    Making two at every step, and writing to them, takes longer than a small network and a fast
    simulator together.
    """

    def __init__(self, env: BatchedEnv, runner: PolicyRunner, steps: int) -> None:
        self._env, self._runner, self._steps = env, runner, steps
        self._view: Tree = env.reset().to_dict()

    @torch.no_grad()
    def rollout(self) -> TensorDict:
        steps, small = [], self._runner.small_mlps(self._steps)
        for _ in range(self._steps):
            step = self._view if small else self._runner(self._view)
            for name, actor in small.items():
                step[name]["action"] = actor(step[name])
            step["next"], self._view = self._env.step_and_restart(step)
            steps.append(step)
        whole = _stacked(steps)
        for name, actor in small.items():
            whole[name] |= actor.record()
        return self._env.as_tensordict(whole, self._steps)

    def shutdown(self, close_env: bool = True) -> None:
        if close_env and not self._env.is_closed:
            self._env.close()


def make_collector(env: BatchedEnv, player: Player, steps: int) -> Collector | DictCollector:
    """A collector whose every batch is [envs, steps]. Making it resets the environments."""
    if isinstance(player, PolicyRunner) and player.teacher is None and env.takes_dicts:
        return DictCollector(env, player, steps)
    return Collector(
        env,
        player,
        frames_per_batch=env.num_envs * steps,
        trust_policy=True,
        auto_register_policy_transforms=False,
        # Each of these three spares a copy of the batch or some work at every step.
        track_traj_ids=False,
        use_buffers=False,
        return_same_td=True,
    )


def _stacked(steps: Sequence[Any]) -> Any:
    first = steps[0]
    if isinstance(first, dict):
        return {key: _stacked([step[key] for step in steps]) for key in first}
    tensors = isinstance(first, Tensor | TensorDict)
    return torch.stack(list(steps if tensors else map(torch.as_tensor, steps)), 1)
