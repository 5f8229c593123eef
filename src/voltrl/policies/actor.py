"""The `Actor`, which runs a policy for every agent in a batch of environments.

It picks one of three ways, which all sample from the same distribution:

- With fixed shapes, as a GPU needs, every agent goes through the network.
- Otherwise only the agents whose turn it is go through the network.
- A small MLP runs in NumPy, as a `NumpyMLP`.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from tensordict import TensorDict
from torch import Generator, Tensor

from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import GLOBAL_KEYS, EnvSpec
from voltrl.policies.heads import BoxHead, Categoricals, Gaussians, Mixed
from voltrl.policies.network import Distribution, Network, NumpyForm
from voltrl.policies.numpy_acting import NumpyMLP, numpy_form
from voltrl.utils.devices import CPU, map_tensors, move

Player = Callable[[TensorDict], TensorDict]
"""Writes each group's `action` into a step. The actions of waiting agents are ignored."""
Step = TypeVar("Step", TensorDict, Tree)

_GROUP_INPUTS = ("observation", "action_mask", "active_mask", "reset_rnn")


class Networks(Protocol):
    """The part of a `Policy` that an actor uses."""

    networks: dict[str, Network]

    @property
    def device(self) -> torch.device: ...


class EnvShape(NamedTuple):
    """Stands in for a batch of environments to which the actor has no access."""

    env_spec: EnvSpec
    num_envs: int


class NoiseCorrelation(NamedTuple):
    """The correlation of successive actions' Gaussian noise. It falls linearly to 0."""

    initial: float = 0
    updates: int = 1
    only_while_flat: bool = False
    """Whether it applies only after a rollout whose rewards were all the same."""

    def after(self, updates: int, rewards_were_flat: bool = False) -> float:
        if self.only_while_flat and not rewards_were_flat:
            return 0
        return self.initial * max(0, 1 - updates / self.updates)


class Actor:
    """Acts for every agent in a batch of environments, and holds the agents' memories.

    Beside each `action` it records the `raw_action` and its `log_prob`. With memory it also records
    the `rnn_state` that the decision started from, and `episode_start`, which is true if that state
    had just been cleared. It has its own random generator, so evaluation cannot change the numbers
    that training draws. A `teacher` overrules every action, and `log_prob` is then meaningless.
    """

    def __init__(
        self,
        policy: Networks,
        env: BatchedEnv | EnvShape,
        seed: int,
        deterministic: bool,
        teacher: Player | None = None,
    ) -> None:
        self.policy, self.device = policy, policy.device
        self.deterministic, self.teacher = deterministic, teacher
        self.takes_dicts = teacher is None
        """Whether a step may be nested dicts, which are quicker to make than a TensorDict."""
        self.noise_correlation = 0.0
        """The correlation of an agent's Gaussian noise with that of its previous decision."""
        self.rewards_were_flat = False
        """Whether the rewards of the latest rollout were all the same. Collectors set it."""
        self.inputs: Tree = {}
        """With fixed shapes, the copy of the latest step's inputs on the policy's device."""
        self._spec, self._num_envs = env.env_spec, env.num_envs
        self._generator = Generator(self.device).manual_seed(seed)
        self._last_noise: dict[str, Tensor] = {}
        self._rnn_states: dict[str, Tensor] = {}
        self._blank: dict[str, Tensor] = {}
        """For each agent, whether it has made no decision since its memory was cleared."""
        for name, network in policy.networks.items():
            if size := network.memory_size:
                rows = self._rows(name)
                self._rnn_states[name] = torch.zeros(rows, size, device=self.device)
                self._blank[name] = torch.ones(rows, dtype=torch.bool, device=self.device)
        self._numpy_mlps: dict[str, NumpyMLP] = {}
        self._gives_arrays = False
        self._has_fixed_shapes = self.device != CPU or isinstance(env, EnvShape)
        groups = self._spec.groups.items() if self._has_fixed_shapes else ()
        self._noise_sizes = {name: _noise_sizes(group.action) for name, group in groups}
        self._lowest = {
            name: _lowest_discrete_values(group.observation, self.device)
            for name, group in groups
            if group.takes_turns
        }

    def __call__(self, step: Step) -> Step:
        if self._numpy_mlps:
            for name, mlp in self._numpy_mlps.items():
                action = mlp(step[name])
                step[name]["action"] = action if self._gives_arrays else torch.from_numpy(action)
            return step
        env_device = torch.as_tensor(step[next(iter(self._spec.groups))]["reset_rnn"]).device
        if self._has_fixed_shapes:
            self.inputs = move(self._inputs_in(step), self.device)
            records = self.decide(self.inputs)
            urgent = {name: _select(x, ("action", "episode_start")) for name, x in records.items()}
            for name, moved in move(urgent, env_device).items():
                records[name] |= moved
        else:
            records = {name: self._decide_for_active(name, step) for name in self._spec.groups}
            for record in records.values() if env_device != CPU else ():
                record["action"] = record["action"].to(env_device)
        for name, record in records.items():
            for key, value in record.items():
                step[name][key] = value
        if self.teacher is not None:
            self._overrule(cast(TensorDict, step), self.teacher, env_device)
        return step

    def decide(self, inputs: Tree) -> Tree:
        """Each group's record [envs, agents, ...], with fixed shapes, from inputs on the device."""
        return {name: self._decide_for_all(name, inputs) for name in self._spec.groups}

    def numpy_forms(self) -> dict[str, NumpyForm]:
        """Each group's form for `NumpyMLP`, or none unless every group has one."""
        if self._has_fixed_shapes or self.teacher is not None or self._spec.shared is not None:
            return {}
        networks = self.policy.networks.items()
        waits = any(self._spec.groups[name].takes_turns for name, _ in networks)
        forms = {} if waits else {name: numpy_form(x, self._rows(name)) for name, x in networks}
        return cast(dict[str, NumpyForm], forms) if all(forms.values()) else {}

    @contextmanager
    def using_numpy(self, steps: int, gives_arrays: bool = False) -> Iterator[Tree]:
        """Act in NumPy for exactly that many steps, if there are `numpy_forms`.

        Only `action` is then written into each step, as an array if `gives_arrays`. On exit, the
        yielded dict gets each group's `raw_action` and `log_prob`, [envs, steps, agents, ...].
        """
        records: Tree = {}
        self._gives_arrays = gives_arrays
        try:
            for name, form in self.numpy_forms().items():
                noise = self._rollout_noise(name, form.head, steps)
                self._numpy_mlps[name] = NumpyMLP(self.policy.networks[name], form, noise)
            yield records
            records.update({name: mlp.record() for name, mlp in self._numpy_mlps.items()})
        finally:
            self._numpy_mlps = {}

    def set_seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)
        self._last_noise = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self._generator.get_state(),
            "memory": dict(self._rnn_states),
            "blank": dict(self._blank),
            "noise": dict(self._last_noise),
            "flat": self.rewards_were_flat,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_generator(self._generator, state["random"])
        self.rewards_were_flat = state.get("flat", False)
        self._rnn_states, self._blank, self._last_noise = (
            {name: rows.to(self.device) for name, rows in state.get(key, {}).items()}
            for key in ("memory", "blank", "noise")
        )

    def _overrule(self, step: TensorDict, teacher: Player, env_device: torch.device) -> None:
        taught = teacher(step.exclude("state").copy())
        for name, network in self.policy.networks.items():
            action = step[name, "action"] = move(taught[name, "action"], env_device)
            raw = network.to_raw(move(action.flatten(0, 1), self.device))
            step[name, "raw_action"] = raw.unflatten(0, action.shape[:2])

    def _inputs_in(self, step: Any) -> Tree:
        groups = {name: _select(step[name], _GROUP_INPUTS) for name in self._spec.groups}
        return _map_arrays(torch.as_tensor, groups | _select(step, GLOBAL_KEYS))

    def _decide_for_all(self, name: str, step: Tree) -> Tree:
        """One group's record. Every agent goes through the network, so that shapes are fixed."""
        network = self.policy.networks[name]
        rows = map_tensors(lambda batch: batch.flatten(0, 1), step[name])
        if not self._spec.groups[name].takes_turns:
            rows.pop("active_mask", None)
        for path, lowest in self._lowest.get(name, {}).items():
            # An absent agent's observation may be anything, and a stray index would crash a GPU.
            owner = spaces.pick(rows, path[:-1])
            active = rows["active_mask"].view(-1, *[1] * lowest.ndim)
            owner[path[-1]] = owner[path[-1]].where(active, lowest)
        rows |= _select(step, _global_inputs(network))
        memory: Any = (self._rnn_states[name], self._blank[name]) if network.memory_size else ()
        noise = None if self.deterministic else self._step_noise(name, rows.get("active_mask"))
        record, memory = _run_on_all_rows(network, rows, memory, noise)
        if memory:
            self._rnn_states[name], self._blank[name] = memory
        return self._with_action(name, record)

    def _decide_for_active(self, name: str, step: Any) -> Tree:
        """One group's record. Only the agents whose turn it is go through the network."""
        network, group, agents = self.policy.networks[name], self._spec.groups[name], step[name]
        count = self._rows(name)
        which: Any = slice(None)
        if group.takes_turns:
            active = agents["active_mask"].flatten().nonzero()[:, 0].cpu()
            which = active if len(active) < count else which
        everyone_acts = isinstance(which, slice)

        def whole(batch: Any) -> Tensor:
            return torch.as_tensor(batch).to(self.device)

        def active_rows(batch: Any) -> Tensor:
            rows = whole(batch).flatten(0, 1)
            return rows if everyone_acts else rows[which]

        seen = {"observation": _map_arrays(active_rows, agents["observation"])}
        if tables := _select(step, _global_inputs(network)):
            slots = torch.arange(count)[which]
            seen |= _map_arrays(whole, tables)
            seen |= {"state_index": slots // group.agents, "agent": slots % group.agents}
        inputs = network.prepare(seen)
        mask = active_rows(agents["action_mask"]) if group.masked else None
        record = {}
        if network.memory_size:
            clear = whole(agents["reset_rnn"]).flatten()
            before = record["rnn_state"] = self._rnn_states[name].masked_fill(clear[:, None], 0)
            starts = record["episode_start"] = self._blank[name] | clear
            distribution, after = network.act(inputs, mask, before[which], [starts[which]])
            assert after is not None
            self._rnn_states[name], self._blank[name] = before.clone(), starts.clone()
            self._rnn_states[name][which], self._blank[name][which] = after, False
        else:
            distribution, _ = network.act(inputs, mask)
        raw = distribution.mode() if self.deterministic else self._sample(name, distribution, which)
        for key, rows in {"raw_action": raw, "log_prob": distribution.log_prob(raw)}.items():
            record[key] = rows
            if not everyone_acts:
                record[key] = rows.new_zeros(count, *rows.shape[1:])
                record[key][which] = rows
        return self._with_action(name, record)

    def _with_action(self, name: str, record: Tree) -> Tree:
        """Add the `action` to a record of flat rows, and shape all as [envs, agents, ...]."""
        record["action"] = self.policy.networks[name].to_action(record["raw_action"])
        shape = (self._num_envs, self._spec.groups[name].agents)
        return {key: rows.view(*shape, *rows.shape[1:]) for key, rows in record.items()}

    def _sample(self, name: str, distribution: Distribution, which: slice | Tensor) -> Tensor:
        if not (self.noise_correlation and isinstance(distribution, Gaussians)):
            return distribution.sample(self._generator)
        noise = self._correlated_noise(name, distribution.mean.shape[1], 1, which)[0]
        return distribution.from_noise(noise)

    def _step_noise(self, name: str, active: Tensor | None) -> "_Noise":
        rows, (choices, numbers) = self._rows(name), self._noise_sizes[name]
        uniform = torch.empty(rows, choices, 1, device=self.device)
        normal = torch.empty(rows, numbers, device=self.device)
        if choices:
            uniform.uniform_(generator=self._generator)
        if numbers and self.noise_correlation and not choices:
            before = self._last_noise.get(name)
            normal = self._correlated_noise(name, numbers, 1, slice(None))[0]
            if active is not None and before is not None:
                self._last_noise[name] = normal.where(active[:, None], before)
        elif numbers:
            normal.normal_(generator=self._generator)
        return _Noise(uniform, normal, self._generator)

    def _rollout_noise(self, name: str, head: Any, steps: int) -> Tensor | None:
        """The random numbers that the head's distribution would draw in that many steps."""
        if self.deterministic:
            return None
        if not isinstance(head, BoxHead):
            return 1 - torch.empty(steps, self._rows(name), 1).uniform_(generator=self._generator)
        size = head.linear.out_features
        if self.noise_correlation:
            return self._correlated_noise(name, size, steps, slice(None))
        noise = torch.empty(steps, self._rows(name), size)
        # One call for all steps would draw other numbers than acting step by step does.
        for step in noise:
            step.normal_(generator=self._generator)
        return noise

    def _correlated_noise(self, name: str, size: int, steps: int, which: slice | Tensor) -> Tensor:
        """Standard normal draws [steps, agents, size], each correlated with the agent's last one.

        Each draw alone is still standard normal, so an action's probability is unchanged. Such
        noise explores further (arXiv:2312.11091).
        """
        if name not in self._last_noise:
            first = torch.empty(self._rows(name), size, device=self.device)
            self._last_noise[name] = first.normal_(generator=self._generator)
        previous = self._last_noise[name][which]
        fresh = math.sqrt(1 - self.noise_correlation**2)
        noise = previous.new_empty(steps, *previous.shape)
        for step in noise.normal_(0, fresh, generator=self._generator):
            previous = step.add_(previous, alpha=self.noise_correlation)
        self._last_noise[name] = self._last_noise[name].clone()
        self._last_noise[name][which] = previous
        return noise

    def _rows(self, name: str) -> int:
        return self._num_envs * self._spec.groups[name].agents


def with_turns(spec: EnvSpec, step: Any = None) -> EnvSpec:
    """The spec in which every group takes turns, or those that have an `active_mask` in `step`."""
    groups = {
        name: replace(group, takes_turns=step is None or "active_mask" in step[name])
        for name, group in spec.groups.items()
    }
    return replace(spec, groups=groups)


def restore_generator(generator: Generator, state: Tensor) -> None:
    """Load a generator's state. A state from another kind of device can serve only as a seed."""
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        # The run's own seed would repeat the draws that the run began with.
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))


def _global_inputs(network: Network) -> tuple[str, ...]:
    # A central critic runs during acting only if it has a memory to keep up to date.
    return GLOBAL_KEYS if network.memory_size else ("shared",)


def _select(entries: Any, keys: tuple[str, ...]) -> Tree:
    return {key: entries[key] for key in keys if key in entries}


def _map_arrays(function: Callable[[Any], Tensor], tree: Any) -> Any:
    """Nested dicts with the function of each tensor or NumPy array."""
    if isinstance(tree, dict | TensorDict):
        return {key: _map_arrays(function, part) for key, part in tree.items()}
    return function(tree)


class _Noise(NamedTuple):
    """The random numbers of one step, for every agent."""

    uniform: Tensor
    """[rows, choices, 1], in [0, 1)."""
    normal: Tensor
    """[rows, continuous numbers]."""
    generator: Generator
    """The fallback for a distribution that has its own way of sampling."""


def _noise_sizes(action: Space) -> tuple[int, int]:
    """The number of choices in an action, and the number of its continuous values."""
    return len(spaces.choice_counts(action)), spaces.continuous_size(action)


def _lowest_discrete_values(observation: Space, device: torch.device) -> dict[spaces.Path, Tensor]:
    return {
        path: torch.tensor(spaces.lowest(array), device=device)
        for path, array in spaces.leaves(observation, ("observation",))
        if isinstance(array, Discrete | MultiDiscrete)
    }


def _run_on_all_rows(
    network: Network, rows: Tree, memory: tuple[Tensor, ...], noise: _Noise | None
) -> tuple[dict[str, Tensor], tuple[Tensor, ...]]:
    """One step of acting with no branch on data. The results of waiting agents are zeroed.

    Args:
        rows: one group's inputs as flat rows, with `shared` and `state` for each environment.
        memory: each row's `rnn_state` and whether it is blank, or nothing.
        noise: None for greedy actions.

    Returns:
        The record that `Actor` describes, without the `action`, and the next `memory`.
    """
    clear, active, agents = rows["reset_rnn"], rows.get("active_mask"), network.group.agents
    if any(key in rows for key in GLOBAL_KEYS):
        slots = torch.arange(len(clear), device=clear.device)
        rows = rows | {"state_index": slots // agents, "agent": slots % agents}
    inputs, mask, record = network.prepare(rows), rows.get("action_mask"), {}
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
    raw = distribution.mode() if noise is None else _sample_from_noise(distribution, noise)
    log_prob = distribution.log_prob(raw)
    if active is not None:
        raw, log_prob = raw.where(active[:, None], 0), log_prob.where(active, 0)
    return record | {"raw_action": raw, "log_prob": log_prob}, memory


def _sample_from_noise(distribution: Any, noise: _Noise) -> Tensor:
    """The sample that `distribution.sample` would give if it drew these numbers."""
    sample = type(distribution).sample
    if sample is Mixed.sample:
        options = _sample_from_noise(distribution.choices, noise).float()
        return torch.cat([options, _sample_from_noise(distribution.numbers, noise)], 1)
    if (
        sample is Categoricals.sample
        and distribution.log_probs.shape[:2] == noise.uniform.shape[:2]
    ):
        return distribution.from_noise(noise.uniform)
    if sample is Gaussians.sample and distribution.mean.shape == noise.normal.shape:
        return distribution.from_noise(noise.normal)
    return distribution.sample(noise.generator)
