"""Any TorchRL environment."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict
from torch import Tensor
from torchrl import data as specs
from torchrl.envs import EnvBase, SerialEnv, Transform, TransformedEnv, step_mdp

from voltrl.envs.adapting import checking_kwargs, refuse_running_statistics
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.envs.spaces import to_tensors
from voltrl.settings import SetupError, TorchRLSettings
from voltrl.settings.importing import factories, import_object

_NOT_SEEN = ("action_mask", "info", "step_count", "is_init", "episode_reward")


class TorchRLEnv(BatchedEnv):
    """Each action key's parent is a group. An action at the root belongs to a single agent."""

    def __init__(self, settings: TorchRLSettings, seeds: Sequence[int]) -> None:
        env = _make(settings, len(seeds))
        env.set_seed(seeds[0])
        keys = [(key,) if isinstance(key, str) else key for key in env.action_keys]
        actions = {"_".join(key[:-1]) or AGENTS: key for key in keys}
        if len(actions) < len(keys):
            raise SetupError(f"{settings.id} has the actions {keys}. Give each group just one.")
        groups, single = {}, set()
        for name, key in actions.items():
            shown = _under(env.full_observation_spec, key[:-1])
            parts = {k: spec for k, spec in shown.items() if k not in _NOT_SEEN}
            seen = {k: _to_space(spec, shown.ndim) for k, spec in parts.items()}
            if list(seen) == ["observation"]:
                single.add(name)
            groups[name] = AgentGroup(
                seen["observation"] if name in single else spaces.Dict(seen),
                _action_space(env.full_action_spec[key], shown.ndim),
                agents=shown.shape[1:].numel(),
                masked="action_mask" in shown.keys(),  # noqa: SIM118
            )
        super().__init__(EnvSpec(groups), len(seeds), settings.max_episode_steps)
        self._env, self._actions, self._single = env, actions, single
        self._now = env.reset()

    def observe(self) -> Tree:
        view = {}
        for name, group in self.env_spec.groups.items():
            own, slots = _under(self._now, self._actions[name][:-1]), (self.num_envs, group.agents)
            raw = own.cpu().clone().numpy()
            raw = raw["observation"] if name in self._single else raw
            view[name] = {"observation": to_tensors(group.observation, raw, slots)}
            if group.masked:
                view[name]["action_mask"] = own["action_mask"].cpu().reshape(*slots, -1).clone()
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        for name, key in self._actions.items():
            spec, action = self._env.full_action_spec[key], actions[name]
            if isinstance(spec, specs.OneHot):
                action = torch.nn.functional.one_hot(action, spec.shape[-1])
            self._now[key] = action.reshape(spec.shape).to(self._now.device, spec.dtype)
        step = self._env.step(self._now)
        self._now, after = step_mdp(step), step["next"].cpu()

        def per_agent(name: str, key: str) -> Tensor:
            own = _under(after, self._actions[name][:-1])
            found = (own if key in own else after)[key].reshape(self.num_envs, -1)
            return found.expand(-1, self.env_spec.groups[name].agents).clone()

        outcome: Tree = {
            name: {
                "reward": per_agent(name, "reward").float(),
                "terminated": per_agent(name, "terminated"),
                "truncated": per_agent(name, "done") & ~per_agent(name, "terminated"),
            }
            for name in self._actions
        }
        ended = torch.hstack([own["terminated"] | own["truncated"] for own in outcome.values()])
        done = after["done"].flatten().clone() if "done" in after else ended.all(1)
        return outcome | {"done": done}

    def reset_envs(self, which: Tensor) -> None:
        for key, done in zip(self._env.reset_keys, self._env.done_keys_groups, strict=False):
            shape = self._env.full_done_spec[done[0]].shape
            self._now[key] = which.view(-1, *[1] * (len(shape) - 1)).expand(shape).clone()
        self._now = self._env.reset(self._now).exclude(*self._env.reset_keys)

    def close_envs(self) -> None:
        self._env.close(raise_if_closed=False)


def _under(tree: Any, path: tuple[str, ...]) -> TensorDict:
    return tree[path] if path else tree


def _make(settings: TorchRLSettings, count: int) -> EnvBase:
    maker = import_object(settings.id, "env.id=")
    if not callable(maker):
        raise SetupError(
            f"env.id={settings.id} is a module. Add :MyEnv, a class or function in it."
        )

    def make(**more: Any) -> EnvBase:
        with checking_kwargs(settings):
            env = maker(**settings.kwargs, **more)
        if not isinstance(env, EnvBase) or list(env.batch_size) != list(more.values()):
            raise SetupError(
                f"env.id={settings.id} must give a TorchRL environment without a batch, or else "
                "take num_envs and give a batch of that size."
            )
        for wrapper in factories("env.wrappers", settings.wrappers):
            transform: Transform = wrapper()
            env = TransformedEnv(env, transform)
        for layer in env.modules():
            refuse_running_statistics(layer)
        return env

    # TorchRL's metaclass hides the signature of a class.
    called = getattr(maker, "__init__") if isinstance(maker, type) else maker  # noqa: B009
    batched = "num_envs" in inspect.signature(called).parameters
    return make(num_envs=count) if batched else SerialEnv(count, make)


def _action_space(spec: Any, batch_dims: int) -> Space:
    if isinstance(spec, specs.MultiOneHot):
        raise SetupError("A MultiOneHot action cannot be learned. Use MultiCategorical.")
    if isinstance(spec, specs.OneHot):
        return spaces.Discrete(spec.shape[-1])
    return _to_space(spec, batch_dims)


def _to_space(spec: Any, batch_dims: int) -> Space:
    if isinstance(spec, specs.Composite):
        return spaces.Dict({key: _to_space(entry, batch_dims) for key, entry in spec.items()})
    shape, one = spec.shape[batch_dims:], (0,) * batch_dims
    if isinstance(spec, specs.Binary | specs.OneHot) or spec.dtype == torch.bool:
        return spaces.MultiBinary(tuple(shape) or 1)
    if isinstance(spec, specs.MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.expand(spec.shape)[one].cpu().numpy())
    if isinstance(spec, specs.Categorical):
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    dtype: Any = np.uint8 if spec.dtype == torch.uint8 else np.float32
    if isinstance(spec, specs.Bounded):
        low, high = (x.expand(spec.shape)[one].cpu().numpy() for x in (spec.low, spec.high))
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    if isinstance(spec, specs.Unbounded):
        least, most = (0, 255) if dtype is np.uint8 else (-np.inf, np.inf)
        return spaces.Box(least, most, tuple(shape), dtype)
    raise SetupError(f"A {type(spec).__name__} spec cannot be learned from. Use another kind.")
