"""Any TorchRL environment."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDict
from torch import Tensor
from torchrl import data as specs
from torchrl.envs import (
    Compose,
    EnvBase,
    SerialEnv,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
    step_mdp,
)

from voltrl.envs.adapting import checking_kwargs, refuse_running_statistics
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.envs.gym_rules import takes_num_envs
from voltrl.envs.gym_vector import adapt_vector
from voltrl.envs.instances import make_copies
from voltrl.envs.placing import device_argument, wanted_device
from voltrl.envs.spaces import Path, copy_tensors, tensor_key
from voltrl.envs.transfer import device_of
from voltrl.settings import SetupError, TorchRLSettings
from voltrl.settings.importing import factories, import_object

_NOT_SEEN = ("action_mask", "info", "step_count", "is_init", "episode_reward")


class TorchRLEnv(BatchedEnv):
    """An entry with observations and actions is a group. Those at the root are a single agent's."""

    @classmethod
    def from_settings(cls, settings: TorchRLSettings, seeds: Sequence[int]) -> BatchedEnv:
        env = _make(settings, seeds)
        vector = vars(env.base_env if isinstance(env, TransformedEnv) else env).get("_env")
        mode = vector.metadata.get("autoreset_mode") if isinstance(vector, VectorEnv) else None
        # TorchRL's wrapper cannot reset only some of these.
        if mode != AutoresetMode.SAME_STEP:
            return cls(settings, seeds, env)
        layers = (each for each in env.modules() if isinstance(each, Transform))
        # The wrapper adds this one by itself.
        if not all(isinstance(each, Compose | VecGymEnvTransform) for each in layers):
            raise SetupError(
                f"{settings.id} wraps a vector environment in SAME_STEP mode. Drop the transforms, "
                "or give it AutoresetMode.DISABLED."
            )
        return adapt_vector(settings, seeds, vector)

    def __init__(self, settings: TorchRLSettings, seeds: Sequence[int], env: Any) -> None:
        env.set_seed(seeds[0])
        actions: dict[str, list[Path]] = defaultdict(list)
        homes: dict[str, Path] = {}
        for key in ((key,) if isinstance(key, str) else key for key in env.action_keys):
            home = _home_of(key, env.full_observation_spec)
            homes[name := "_".join(home) or AGENTS] = home
            actions[name].append(key)
        groups, single = {}, set()
        for name, keys in actions.items():
            shown = _under(env.full_observation_spec, homes[name])
            chosen = {
                _label(key, homes[name]): _action_space(env.full_action_spec[key], shown.ndim)
                for key in keys
            }
            parts = {k: spec for k, spec in shown.items() if k not in _NOT_SEEN}
            seen = {k: _to_space(spec, shown.ndim) for k, spec in parts.items()}
            if list(seen) == ["observation"]:
                single.add(name)
            groups[name] = AgentGroup(
                seen["observation"] if name in single else spaces.Dict(seen),
                spaces.Dict(list(chosen.items())) if len(keys) > 1 else chosen.popitem()[1],
                agents=shown.shape[1:].numel(),
                masked="action_mask" in shown.keys(),  # noqa: SIM118
            )
        now = env.reset()
        limit = settings.max_episode_steps
        super().__init__(EnvSpec(groups), env.batch_size[0], limit, device_of(now))
        self._env, self._actions, self._homes, self._single = env, actions, homes, single
        self._now = now

    def observe(self) -> Tree:
        view = {}
        for name, group in self.env_spec.groups.items():
            own, slots = _under(self._now, self._homes[name]), (self.num_envs, group.agents)
            raw = own["observation"] if name in self._single else own.to_dict()
            view[name] = {
                "observation": copy_tensors(group.observation, raw, slots, self.tensor_device)
            }
            if group.masked:
                view[name]["action_mask"] = own["action_mask"].reshape(*slots, -1).clone()
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        for name, key in ((name, key) for name, keys in self._actions.items() for key in keys):
            spec, action = self._env.full_action_spec[key], actions[name]
            if isinstance(action, TensorDict):
                action = action[tensor_key(_label(key, self._homes[name]))]
            if action.is_floating_point() and not spec.dtype.is_floating_point:
                action = action.round()
            if isinstance(spec, specs.OneHot):
                action = torch.nn.functional.one_hot(action, spec.shape[-1])
            self._now[key] = action.reshape(spec.shape).to(spec.dtype)
        step = self._env.step(self._now)
        self._now, after = step_mdp(step), step["next"]
        for name, home in self._homes.items():
            if isinstance(info := _under(after, home).get("info", None), TensorDict):
                for slot, own in enumerate(info.reshape(self.num_envs, -1).unbind(1)):
                    self.info_stats.record_batch(own.to_dict(), (name, slot))

        def per_agent(name: str, key: str) -> Tensor:
            own = _under(after, self._homes[name])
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
        if which.is_cpu:
            self._now = self._env.reset(self._now).exclude(*self._env.reset_keys)
            return
        # The public method reads the flags six times over, and each time the host would wait.
        fresh = self._env._reset(self._now.copy()).exclude(*self._env.reset_keys)
        self._now = self._now.exclude(*self._env.reset_keys)
        for key in self._env.done_keys:
            fresh[key] = torch.zeros_like(self._now[key])
        for key, new in fresh.items(include_nested=True, leaves_only=True):
            if isinstance(old := self._now.get(key, None), Tensor):
                new = new.where(which.view(-1, *[1] * (new.ndim - 1)), old)
            self._now[key] = new

    def reseed(self, seeds: Sequence[int]) -> None:
        self._env.set_seed(seeds[0])
        self._now = self._env.reset()

    def simulators(self) -> list[Any]:
        inner = self._env.base_env if isinstance(self._env, TransformedEnv) else self._env
        return inner._envs if isinstance(inner, SerialEnv) else [self._env]

    def close_envs(self) -> None:
        self._env.close(raise_if_closed=False)


def _home_of(action: Path, observed: Any) -> Path:
    """The nearest entry above an action that has observations too."""
    home = action[:-1]
    while home and not isinstance(observed.get(home, None), specs.Composite):
        home = home[:-1]
    return home


def _label(action: Path, home: Path) -> str:
    return "/".join(action[len(home) :])


def _under(tree: Any, path: tuple[str, ...]) -> TensorDict:
    return tree[path] if path else tree


def _make(settings: TorchRLSettings, seeds: Sequence[int]) -> EnvBase:
    maker = import_object(settings.id, "env.id=")
    if not callable(maker):
        raise SetupError(
            f"env.id={settings.id} is a module. Add :MyEnv, a class or function in it."
        )

    def make(**more: Any) -> EnvBase:
        with checking_kwargs(settings):
            env = maker(**device_argument(maker) | settings.kwargs, **more)
        if not isinstance(env, EnvBase) or len(env.batch_size) not in (1, len(more)):
            raise SetupError(
                f"env.id={settings.id} must give a TorchRL environment whose batch_size is [] or "
                "[N]. If it takes num_envs, that is N."
            )
        for wrapper in factories("env.wrappers", settings.wrappers):
            transform: Transform = wrapper()
            env = TransformedEnv(env, transform)
        if (device := wanted_device()) not in (None, env.device or torch.device("cpu")):
            env = env.to(device)
        for layer in env.modules():
            refuse_running_statistics(layer)
        return env

    if takes_num_envs(maker):
        return make(num_envs=len(seeds))
    made = [make()]
    if made[0].batch_size:
        return made[0]
    envs, _ = make_copies(settings, seeds, lambda: made.pop() if made else make(), lambda *_: None)
    return SerialEnv(len(envs), [lambda env=env: env for env in envs])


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
