"""The loop in which a player and a batch of environments take turns."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.collectors import Collector

from voltrl.collectors.runner import Player, PolicyRunner
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.utils.devices import CPU, DEVICE_KEYS, move, on_host, tensors_in

_SHOWN = ("observation", "shared", "state", "action_mask")


class DictCollector:
    """Gives what TorchRL's `Collector` would, but makes one TensorDict for the whole rollout.

    Making two at every step, and writing to them, takes longer than a small network and a fast
    simulator together.
    """

    def __init__(self, env: BatchedEnv, runner: Any, steps: int) -> None:
        self._env, self._runner, self._steps = env, runner, steps
        self._view: Tree = env.reset().to_dict()

    @torch.no_grad()
    def rollout(self) -> TensorDict:
        steps, ours = [], isinstance(self._runner, PolicyRunner)
        small = self._runner.small_mlps(self._steps) if ours else {}
        for _ in range(self._steps):
            step = self._view if small else self._runner(self._view)
            for name, actor in small.items():
                step[name]["action"] = actor(step[name])
            step["next"], self._view = self._env.step_and_restart(step)
            steps.append(step)
        whole = stacked(steps)
        for name, actor in small.items():
            whole[name] |= actor.record()
        return self._env.as_tensordict(whole, self._steps)

    def shutdown(self, close_env: bool = True) -> None:
        if close_env and not self._env.is_closed:
            self._env.close()


class DeviceCollector(DictCollector):
    """For environments or a runner that are not on the CPU.

    In its rollouts the `DEVICE_KEYS` are on a device, and all else is on the host. At the root,
    `finite` is true if a search for NaN would find none.
    """

    @torch.no_grad()
    def rollout(self) -> TensorDict:
        env, steps, views = self._env, [], []
        for _ in range(self._steps):
            views.append(arrays_of(self._view))
            steps.append(self._step())
        whole = stacked(steps)
        # Where the environments made them, so that nothing has to come back from the policy.
        made = views if env.tensor_device == CPU else arrays_of(whole)
        numbers = tensors_in([made, arrays_of(whole["next"])])
        sums = [x.sum() for x in numbers if x.is_floating_point()]
        finite = torch.stack([move(x, env.tensor_device) for x in sums] or [torch.zeros(())])
        whole["finite"] = finite.isfinite().all().expand(env.num_envs, self._steps)
        update(whole, move(without_arrays(whole), CPU))
        if getattr(self._runner, "device", None) == CPU:
            whole = on_host(whole)
        return env.as_tensordict(whole, self._steps)

    def _step(self) -> Tree:
        env, step = self._env, self._view
        if getattr(self._runner, "takes_dicts", False):
            step = self._runner(step)
        else:
            step = self._as_dicts(self._runner(env.as_tensordict(step)))
        if env.takes_dicts:
            step["next"], self._view = env.step_and_restart(step)
        else:
            step, self._view = map(
                self._as_dicts, env.step_and_maybe_reset(env.as_tensordict(step))
            )
        # The copies that the policy has seen serve the learner too.
        update(step, arrays_of(getattr(self._runner, "shown", {})))
        return step

    def _as_dicts(self, step: TensorDict) -> Tree:
        """But an action of several parts stays a TensorDict."""
        plain = step.to_dict()
        for name in self._env.env_spec.groups:
            if "action" in plain[name]:
                plain[name]["action"] = step[name, "action"]
        return plain


def arrays_of(step: Tree) -> Tree:
    """Those of what it shows that stay on a device."""
    return {
        key: part if key in DEVICE_KEYS else arrays_of(part)
        for key, part in step.items()
        if key in _SHOWN
        or (isinstance(part, dict) and key not in (*DEVICE_KEYS, "next", "metrics"))
    }


def without_arrays(step: Tree) -> Tree:
    """All that is kept on the host."""
    return {
        key: without_arrays(part) if isinstance(part, dict) and key != "metrics" else part
        for key, part in step.items()
        if key not in DEVICE_KEYS
    }


def update(step: Tree, changes: Tree) -> None:
    for key, part in changes.items():
        if isinstance(part, dict) and key not in DEVICE_KEYS:
            update(step[key], part)
        else:
            step[key] = part


def make_collector(env: BatchedEnv, player: Player, steps: int) -> Collector | DictCollector:
    """A collector whose every batch is [envs, steps]. Making it resets the environments."""
    if env.tensor_device != CPU or (isinstance(player, PolicyRunner) and player.device != CPU):
        return DeviceCollector(env, player, steps)
    if getattr(player, "takes_dicts", False) and env.takes_dicts:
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


def stacked(steps: Sequence[Any]) -> Any:
    first = steps[0]
    if isinstance(first, dict):
        return {key: stacked([step[key] for step in steps]) for key in first}
    tensors = isinstance(first, Tensor | TensorDict)
    return torch.stack(list(steps if tensors else map(torch.as_tensor, steps)), 1)
