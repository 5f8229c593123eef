"""A policy as a TensorDict module, for TorchRL's rollouts and collectors."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase, unravel_key_list
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torchrl.data import Composite, OneHot
from torchrl.envs import EnvBase, ParallelEnv

from voltrl.policies.actor import Actor, EnvShape, with_turns
from voltrl.settings import SetupError
from voltrl.utils.workarounds import calling_env

_MEMORY = "recurrent_state"
# Unless the specs list it, TorchRL does not pass an entry of "next" on to the following step. It
# does pass on those at the root, so the memory after a step is also written there.
_CARRIED = "next_recurrent_state"
Home = tuple[str, ...]
"""The key under which a step has a group's entries. It is empty for the root."""


@dataclass
class _History:
    """What the module remembers of one environment."""

    step: TensorDictBase | None = None
    """The latest step, into which the environment then writes its `next`."""
    actor: Actor | None = None
    actor_made_for: Any = None


class PolicyModule(TensorDictModuleBase):
    """See `Policy.as_tensordict_module`. A step may be TorchRL's own, or one of voltrl's."""

    def __init__(self, policy: Any, env: EnvBase | None, deterministic: bool | None) -> None:
        super().__init__()
        if not isinstance(env, EnvBase | None):
            raise SetupError(
                f"env cannot be {env!r:.60}. Give a TorchRL environment, such as "
                "GymEnv('CartPole-v1'), or leave it out."
            )
        self.policy, self._deterministic = policy, deterministic
        self._action_spec = None if env is None else env.full_action_spec
        self._histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
        self.in_keys: list[Any] = []
        self.out_keys: list[Any] = []
        for name, network in policy.networks.items():
            home, space = self._home(name, self._action_spec), network.group.observation
            shown = [*space] if isinstance(space, spaces.Dict) and not home else ["observation"]
            shown = [*dict.fromkeys([*shown, *["action_mask"] * network.group.masked])]
            memory = [(*home, _MEMORY), (*home, _CARRIED), ("next", *home, _MEMORY)]
            memory = memory if network.memory_size else []
            self.in_keys += unravel_key_list([(*home, key) for key in shown])
            self.out_keys += unravel_key_list([(*home, "action"), *memory])

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        if not isinstance(step, TensorDictBase):
            raise SetupError("This module takes a TensorDict. For arrays, call policy.predict.")
        deterministic, env = self._deterministic, calling_env()
        if deterministic is None:
            deterministic = interaction_type() is not InteractionType.RANDOM
        history = self._histories.setdefault(self if env is None else env, _History())
        if all((name, "reset_rnn") in step for name in self.policy.networks):
            return self._act_in_own_env(step, history, deterministic)
        if self.policy.env_spec.shared is not None:
            raise SetupError(
                "This policy has a shared observation. Use it in one of voltrl's environments, or "
                "call its predict with shared=."
            )
        if isinstance(env, ParallelEnv) and any(x.memory_size for x in self.policy.groups):
            raise SetupError(
                "A bare ParallelEnv drops a policy's memory between steps. Wrap it, as in "
                "TransformedEnv(env, InitTracker())."
            )
        spec = self._action_spec
        spec = env.full_action_spec if spec is None and env is not None else spec
        for name in self.policy.networks:
            self._act_for_group(name, step, history.step, spec, deterministic)
        history.step = step
        return step

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in super().__getstate__().items() if key != "_histories"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_histories": WeakKeyDictionary()})

    def _home(self, name: str, entries: Any) -> Home:
        """Where a step or a spec has the group's entries. An only group may be at the root."""
        space = self.policy.networks[name].group.observation
        is_observed = isinstance(space, spaces.Dict) and name in space.spaces
        is_listed = entries is not None and name in entries.keys() and not is_observed  # noqa: SIM118
        return (name,) if is_listed or len(self.policy.networks) > 1 else ()

    @torch.no_grad()
    def _act_in_own_env(self, step: Any, history: _History, deterministic: bool) -> TensorDictBase:
        """voltrl's environments carry nothing from step to step, so an actor holds the memory."""
        if step.ndim != 1:
            raise SetupError(f"Give the policy one step [envs], and not {list(step.shape)}.")
        turns = ["active_mask" in step[name] for name in self.policy.networks]
        needed = len(step), turns, self.policy.device
        if history.actor is None or history.actor_made_for != needed:
            shape = EnvShape(with_turns(self.policy.env_spec, step), len(step))
            history.actor = Actor(self.policy, shape, int(torch.randint(2**62, ())), deterministic)
            history.actor_made_for = needed
        history.actor.deterministic = deterministic
        return history.actor(step)

    def _act_for_group(
        self, name: str, step: Any, previous: Any, spec: Any, deterministic: bool
    ) -> None:
        """Write one group's actions and memory into a step of a TorchRL environment."""
        home, network = self._home(name, step), self.policy.networks[name]
        own = _entry(step, name) if home else step
        rows, space = own.reshape(-1), network.group.observation
        # TorchRL puts the entries of a Dict observation beside the action.
        is_spread = isinstance(space, spaces.Dict) and all(key in rows for key in space)
        observation = _read(space, rows if is_spread else _entry(rows, "observation"))
        mask, state = rows.get("action_mask", None), None
        if network.memory_size:
            state = _memory_before(step, previous, home, network.memory_size)
        action, after = self.policy.predict(
            observation,
            None if state is None else state.reshape(len(rows), -1).cpu().numpy(),
            deterministic=deterministic,
            action_masks=None if mask is None else mask.cpu().numpy().reshape(len(rows), -1),
            group=name,
        )
        spec = None if spec is None else spec.get((*home, "action"), None)
        chosen = TensorDict({"action": _encoded(action, spec)}, len(rows))
        own.update(chosen.reshape(own.shape).to(own.device))
        if state is not None:
            own[_MEMORY] = state
            own[_CARRIED] = torch.as_tensor(after, device=state.device).view(state.shape)
            step["next", *home, _MEMORY] = own[_CARRIED].clone()


def _memory_before(step: Any, previous: Any, home: Home, size: int) -> torch.Tensor:
    """A group's memory before a step, which is zero where an episode begins."""
    own = step[home] if home else step
    state, starts = own.get(_MEMORY, None), own.get("is_init", step.get("is_init", None))
    # A step that has an outcome was stored, and has its own memory rather than one carried over.
    if _CARRIED in own and ("next", *home, _MEMORY) not in step and ("next", "done") not in step:
        state = own[_CARRIED]
        starts = _just_ended(previous, home, state) if starts is None else starts
    if state is None:
        return torch.zeros(*own.shape, size, device=own.device)
    return state if starts is None else state.masked_fill(_by_agent(starts, state), 0)


def _just_ended(previous: Any, home: Home, state: torch.Tensor) -> torch.Tensor:
    """Stands in for `is_init`: the environment has written `next` into its previous step."""
    if previous is not None and ("next", "done") in previous:
        ended, left = previous["next", "done"], previous[*home, _CARRIED]
        # A step that left another memory was of another environment.
        if left.shape == state.shape and ((left == state) | _by_agent(ended, state)).all():
            return ended
    raise SetupError(
        "A policy with memory must know when an episode begins. Append "
        "torchrl.envs.InitTracker() to the environment."
    )


def _by_agent(flags: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    return flags.reshape(*flags.shape, *[1] * (state.ndim - flags.ndim))


def _entry(rows: TensorDictBase, key: str) -> Any:
    if key not in rows:
        raise SetupError(f"The policy reads {key!r}, and the step has only {sorted(rows.keys())}.")
    return rows[key]


def _read(space: Any, rows: Any) -> Any:
    """A batch of observations, as Gymnasium would give it."""
    if isinstance(space, spaces.Dict):
        return {key: _read(part, _entry(rows, key)) for key, part in space.items()}
    shape = [n for n in rows.shape[1:] if n != 1]
    if isinstance(space, spaces.Discrete) and shape == [space.n]:
        rows = rows.long().argmax(-1) + int(space.start)
    elif shape != [n for n in space.shape if n != 1]:
        raise SetupError(
            f"The policy takes observations of shape {space.shape}, and this step's have "
            f"{tuple(rows.shape[1:])}. Use an environment like the one that it was trained in."
        )
    return rows.cpu().numpy().reshape(len(rows), *space.shape)


def _encoded(action: Any, spec: Any) -> Any:
    """A batch of actions, with one-hot choices where the spec has those."""
    if isinstance(action, dict):
        specs = spec if isinstance(spec, Composite) else {}
        return {key: _encoded(part, specs.get(key, None)) for key, part in action.items()}
    if not isinstance(spec, OneHot):
        return torch.as_tensor(action)
    counts = np.ravel(getattr(spec, "nvec", spec.shape[-1:]))
    choices = torch.as_tensor(action).reshape(len(action), -1).unbind(1)
    each = (torch.eye(int(n), dtype=spec.dtype)[x] for n, x in zip(counts, choices, strict=True))
    return torch.cat(list(each), 1)
