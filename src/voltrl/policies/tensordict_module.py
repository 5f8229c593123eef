"""A policy as a TensorDict module, for TorchRL's rollouts and collectors."""

import inspect
import traceback
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torchrl.collectors import BaseCollector
from torchrl.data import Composite, OneHot
from torchrl.envs import EnvBase

from voltrl.envs.contract import BatchedEnv
from voltrl.policies.actor import Actor, EnvShape, with_turns
from voltrl.settings import SetupError

_MEMORY = "recurrent_state"


class PolicyModule(TensorDictModuleBase):
    """See `Policy.as_tensordict_module`. A step may be flat, or in voltrl's groups of agents."""

    def __init__(self, policy: Any, env: EnvBase | None, deterministic: bool | None) -> None:
        super().__init__()
        self.policy, self._deterministic = policy, deterministic
        self._action_spec = _action_spec_of(env)
        self._previous: TensorDictBase | None = None
        self._actor: Actor | None = None
        self._actor_key: Any = None
        network, *others = policy.networks.values()
        self._space = network.group.observation
        self._needs_groups = bool(others) or policy.env_spec.shared is not None
        if self._needs_groups or isinstance(env, BatchedEnv):
            self.in_keys: list[Any] = [(name, "observation") for name in policy.networks]
            self.out_keys: list[Any] = [(name, "action") for name in policy.networks]
        else:
            keys = [*self._space] if isinstance(self._space, spaces.Dict) else ["observation"]
            self.in_keys = [*dict.fromkeys([*keys, *["action_mask"] * network.group.masked])]
            self.out_keys = ["action", *[_MEMORY] * bool(network.memory_size)]

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        deterministic = self._deterministic
        if deterministic is None:
            deterministic = interaction_type() is not InteractionType.RANDOM
        if all((name, "reset_rnn") in step for name in self.policy.networks):
            return self._act_in_groups(step, deterministic)
        if self._needs_groups:
            raise SetupError(
                "This policy has several groups of agents, or a shared observation. Use it in one "
                "of voltrl's environments, or call its predict with group= and shared=."
            )
        return self._act_on_flat_step(step, deterministic)

    @torch.no_grad()
    def _act_in_groups(self, step: Any, deterministic: bool) -> TensorDictBase:
        """voltrl's environments carry nothing from step to step, so an actor holds the memory."""
        if step.ndim != 1:
            raise SetupError(f"Give the policy one step [envs], and not {list(step.shape)}.")
        turns = ["active_mask" in step[name] for name in self.policy.networks]
        if self._actor is None or self._actor_key != (len(step), turns, self.policy.device):
            shape = EnvShape(with_turns(self.policy.env_spec, step), len(step))
            self._actor = Actor(self.policy, shape, int(torch.randint(2**62, ())), deterministic)
            self._actor_key = len(step), turns, self.policy.device
        self._actor.deterministic = deterministic
        return self._actor(step)

    def _act_on_flat_step(self, step: TensorDictBase, deterministic: bool) -> TensorDictBase:
        rows, space = step.reshape(-1), self._space
        # TorchRL puts the entries of a Dict observation at the root of a step.
        at_root = isinstance(space, spaces.Dict) and all(key in rows for key in space)
        observation = _read(space, rows if at_root else _entry(rows, "observation"))
        mask, state, starts = (rows.get(key, None) for key in ("action_mask", _MEMORY, "is_init"))
        if state is not None and starts is None:
            starts = self._just_ended()
        self._previous = step
        action, state = self.policy.predict(
            observation,
            None if state is None else state.cpu().numpy(),
            None if starts is None else starts.cpu().numpy().reshape(-1),
            deterministic,
            None if mask is None else mask.cpu().numpy().reshape(len(rows), -1),
        )
        spec = _action_spec_of(_calling_env()) if self._action_spec is None else self._action_spec
        written = TensorDict({"action": _encoded(action, spec)}, len(rows))
        if state is not None:
            written[_MEMORY] = torch.as_tensor(state)
        return step.update(written.reshape(step.batch_size).to(step.device))

    def _just_ended(self) -> torch.Tensor:
        """Stands in for `is_init`: the environment has written `next` into the previous step."""
        ended = None if self._previous is None else self._previous.get(("next", "done"), None)
        if ended is None:
            raise SetupError(
                "A policy with memory must know when an episode begins. Append "
                "torchrl.envs.InitTracker() to the environment."
            )
        return ended


def _calling_env() -> EnvBase | None:
    """The environment whose rollout or collector is calling the module.

    `env.rollout` tells a policy nothing about the environment, so only the call stack can.
    Guessing is not safe: a one-hot environment silently takes any index for action 0.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("torchrl."):
            caller = frame.f_locals.get("self")
            caller = getattr(caller, "env", None) if isinstance(caller, BaseCollector) else caller
            if isinstance(caller, EnvBase):
                return caller
    return None


def _action_spec_of(env: EnvBase | None) -> Any:
    return None if env is None else env.full_action_spec.get("action", None)


def _entry(rows: TensorDictBase, key: str) -> Any:
    if key not in rows:
        raise SetupError(f"The policy reads {key!r}, and the step has only {sorted(rows.keys())}.")
    return rows[key]


def _read(space: Any, rows: Any) -> Any:
    """A batch of observations, as Gymnasium would give it."""
    if isinstance(space, spaces.Dict):
        return {key: _read(part, _entry(rows, key)) for key, part in space.items()}
    if isinstance(space, spaces.Discrete) and rows[0].numel() > 1:
        rows = rows.long().argmax(-1) + int(space.start)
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
