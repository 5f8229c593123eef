"""TorchRL's environments.

A function that takes `num_envs` must make a batch of that size. Environments without a batch are
made several times, and stepped in turn. The copies in a `ParallelEnv` are out of reach: they get
only the seeds of `set_seed`, and a time limit longer than their own is refused.

The entry that contains an action key is a group of agents, which all act at every step. It observes
every other observation entry in it, except `info` and TorchRL's counters, and `action_mask` is its
mask. If actions are nested in groups, entries at the root are not observed. Several action keys
make a Dict action. Bounded integers are learned as numbers, and rounded.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import TimeLimit
from tensordict import TensorDict
from torch import Tensor
from torchrl import data as specs
from torchrl.envs import (
    Compose,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
    step_mdp,
)

from voltrl.envs.adapters.common import (
    call_maker,
    checking_kwargs,
    close,
    device_argument,
    for_one_copy,
    group_names,
    make_copies,
    takes_num_envs,
    wanted_device,
)
from voltrl.envs.adapters.gym import adapt_vector
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.envs.layers import layers, refuse_running_statistics, replace_time_limits, undo_on_close
from voltrl.envs.masks import require_an_option, wrong_size
from voltrl.envs.seeds import reseed
from voltrl.envs.spaces import Path, choice_counts, copy_tensors, tensor_keys
from voltrl.settings import SetupError, TorchRLSettings
from voltrl.utils.devices import device_of
from voltrl.utils.imports import factories, import_object
from voltrl.utils.workarounds import reset_without_waiting

# The entries of an observation spec that the policy is not shown.
_NOT_SEEN = ("action_mask", "info", "step_count", "is_init", "episode_reward")


class TorchRLEnv(BatchedEnv):
    """A batch of TorchRL environments.

    Each entry that holds both observations and actions is a group, and is called that group's home.
    If the home is the root, the environment has a single agent.
    """

    @classmethod
    def from_settings(cls, settings: TorchRLSettings, seeds: Sequence[int]) -> BatchedEnv:
        env = _make(settings, seeds)
        vector = vars(env.base_env if isinstance(env, TransformedEnv) else env).get("_env")
        mode = vector.metadata.get("autoreset_mode") if isinstance(vector, VectorEnv) else None
        # TorchRL's wrapper cannot reset part of a SAME_STEP vector, so that one is used unwrapped.
        if mode != AutoresetMode.SAME_STEP:
            return cls(settings, seeds, env)
        transforms = (each for each in env.modules() if isinstance(each, Transform))
        # TorchRL's wrapper adds `VecGymEnvTransform` by itself.
        if not all(isinstance(each, Compose | VecGymEnvTransform) for each in transforms):
            raise SetupError(
                f"{settings.id} wraps a vector environment in SAME_STEP mode. Drop the transforms, "
                "or give it AutoresetMode.DISABLED."
            )
        return adapt_vector(settings, seeds, vector)

    def __init__(self, settings: TorchRLSettings, seeds: Sequence[int], env: Any) -> None:
        # The first `set_seed` starts the copies of a batch, which can only then be inspected.
        env.set_seed(seeds[0])
        _hold_to_settings(settings, env)
        reseed(env, seeds[0])
        env.set_seed(seeds[0])
        by_home: dict[Path, list[Path]] = defaultdict(list)
        for key in ((key,) if isinstance(key, str) else key for key in env.action_keys):
            by_home[_home_of(key, env.full_observation_spec)].append(key)
        names = group_names(["_".join(home) or AGENTS for home in by_home])
        homes = dict(zip(names, by_home, strict=True))
        actions = {name: by_home[home] for name, home in homes.items()}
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
        self._id, self._now = settings.id, now

    def observe(self) -> Tree:
        view = {}
        for name, group in self.env_spec.groups.items():
            own, slots = _under(self._now, self._homes[name]), (self.num_envs, group.agents)
            raw = own["observation"] if name in self._single else own.to_dict()
            view[name] = {
                "observation": copy_tensors(group.observation, raw, slots, self.tensor_device)
            }
            if group.masked:
                flags = view[name]["action_mask"] = own["action_mask"].reshape(*slots, -1).clone()
                if flags.shape[2] != (options := sum(choice_counts(group.action))):
                    raise wrong_size(flags.shape[2], options)
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        for name, group in self.env_spec.groups.items():
            # In a group of several, an agent that has ended is still asked to act.
            if group.masked and self.env_spec.has_one_agent:
                flags = _under(self._now, self._homes[name])["action_mask"]
                require_an_option(self._id, flags.reshape(self.num_envs, -1), group.action)
        for name, key in ((name, key) for name, keys in self._actions.items() for key in keys):
            spec, action = self._env.full_action_spec[key], actions[name]
            if isinstance(action, TensorDict):
                labels = tensor_keys([_label(x, self._homes[name]) for x in self._actions[name]])
                action = action[labels[_label(key, self._homes[name])]]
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
        fresh = reset_without_waiting(self._env, self._now.copy()).exclude(*self._env.reset_keys)
        self._now = self._now.exclude(*self._env.reset_keys)
        for key in self._env.done_keys:
            fresh[key] = torch.zeros_like(self._now[key])
        for key, new in fresh.items(include_nested=True, leaves_only=True):
            if isinstance(old := self._now.get(key, None), Tensor):
                new = new.where(which.view(-1, *[1] * (new.ndim - 1)), old)
            self._now[key] = new

    def reseed(self, seeds: Sequence[int]) -> None:
        reseed(self._env, seeds[0])
        self._env.set_seed(seeds[0])
        self._now = self._env.reset()

    def simulators(self) -> list[Any]:
        inner = self._env.base_env if isinstance(self._env, TransformedEnv) else self._env
        return inner._envs if isinstance(inner, SerialEnv) else [self._env]

    def close_envs(self) -> None:
        self._env.close(raise_if_closed=False)


def _home_of(action: Path, observed: Any) -> Path:
    """The keys to the nearest entry above an action that has observations too."""
    home = action[:-1]
    while home and not isinstance(observed.get(home, None), specs.Composite):
        home = home[:-1]
    return home


def _label(action: Path, home: Path) -> str:
    """An action's name within its group."""
    return "/".join(action[len(home) :])


def _under(tree: Any, path: tuple[str, ...]) -> TensorDict:
    return tree[path] if path else tree


def _make(settings: TorchRLSettings, seeds: Sequence[int]) -> EnvBase:
    """Make a batch: by the user's function if it makes one, and otherwise as a `SerialEnv`."""
    maker = import_object(settings.id, "env.id=")
    if not callable(maker):
        raise SetupError(
            f"env.id={settings.id} is a module. Add :MyEnv, a class or function in it."
        )

    def make(seed: int, **more: Any) -> EnvBase:
        own = for_one_copy(settings, maker, seed)
        with checking_kwargs(settings):
            env = call_maker(maker, device_argument(maker) | own.kwargs | more)
        if not isinstance(env, EnvBase) or len(env.batch_size) not in (1, len(more)):
            raise SetupError(
                f"env.id={settings.id} must give a TorchRL environment whose batch_size is [] or "
                "[N]. If it takes num_envs, that is N."
            )
        for wrapper in factories("env.wrappers", own.wrappers):
            transform: Transform = wrapper()
            env = TransformedEnv(env, transform)
        if (device := wanted_device()) not in (None, env.device or torch.device("cpu")):
            env = env.to(device)
        for batch in (layer for layer in layers(env) if isinstance(layer, ParallelEnv)):
            _refuse_what_is_out_of_reach(settings, batch)
        _hold_to_settings(settings, env)
        return env

    if takes_num_envs(maker):
        return make(seeds[0], num_envs=len(seeds))
    made = [make(seeds[0])]
    if made[0].batch_size:
        return made[0]
    envs, _ = make_copies(
        settings, seeds, lambda seed: made.pop() if made else make(seed), lambda *_: None
    )
    return SerialEnv(len(envs), [lambda env=env: env for env in envs])


def _hold_to_settings(settings: TorchRLSettings, env: EnvBase) -> None:
    """Refuse running normalisers at any depth, and put `env.max_episode_steps` in force."""
    modules = [x for layer in layers(env) if isinstance(layer, EnvBase) for x in layer.modules()]
    refuse_running_statistics(*modules)
    if (limit := settings.max_episode_steps) is not None:
        replace_time_limits(env, limit)
        for counter in (x for x in modules if isinstance(x, StepCounter) and x.max_steps):
            undo_on_close(setattr, counter, "max_steps", counter.max_steps)
            counter.max_steps = limit


def _refuse_what_is_out_of_reach(settings: TorchRLSettings, batch: ParallelEnv) -> None:
    """Refuse normalisers and shorter time limits within a `ParallelEnv`.

    Its copies are in other processes, so one more is made here to be inspected.
    """
    sample = batch.create_env_fn[0](**batch.create_env_kwargs[0])
    parts = [*sample.modules(), *layers(sample)]
    close(sample)
    refuse_running_statistics(*parts)
    limits = [x.max_steps for x in parts if isinstance(x, StepCounter) and x.max_steps]
    limits += [x._max_episode_steps for x in parts if isinstance(x, TimeLimit)]
    if limits and min(limits) < (settings.max_episode_steps or 0):
        raise SetupError(
            f"The copies in {settings.id} have a limit of {min(limits)} steps, which "
            "env.max_episode_steps cannot raise in a ParallelEnv. Raise it where they are made."
        )


def _action_space(spec: Any, batch_dims: int) -> Space:
    if isinstance(spec, specs.MultiOneHot):
        raise SetupError("A MultiOneHot action cannot be learned. Use MultiCategorical.")
    if isinstance(spec, specs.OneHot):
        return spaces.Discrete(spec.shape[-1])
    return _to_space(spec, batch_dims)


def _to_space(spec: Any, batch_dims: int) -> Space:
    """The Gymnasium space of one agent's part of a TorchRL spec."""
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
