"""A policy, as a collector calls it."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.decisions import Noise, decide_for_all, discrete_paths, noise_sizes
from voltrl.collectors.noise import correlated_normal
from voltrl.collectors.small_mlp import SmallMLP, is_small_mlp
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import GLOBAL_KEYS, EnvSpec
from voltrl.policies.compiling import compiled
from voltrl.policies.heads import BoxHead, Gaussians
from voltrl.policies.network import Distribution
from voltrl.policies.policy import Policy
from voltrl.utils.devices import CPU, map_tensors, move

Player = Callable[[TensorDict], TensorDict]
"""Writes each group's `action` into a step. It need only mean those of the agents that act."""
Step = TypeVar("Step", TensorDict, Tree)
_OF_A_GROUP = ("observation", "action_mask", "active_mask", "reset_rnn")


class EnvShape(NamedTuple):
    """All that a runner needs of environments that are in other processes."""

    env_spec: EnvSpec
    num_envs: int


class PolicyRunner:
    """Acts for every agent in a batch of environments, and holds their memories.

    Besides `action`, it records the `raw_action` behind it and that one's `log_prob`. With memory
    it records the `rnn_state` that the decision started from, and as `episode_start` whether that
    had just been cleared. It has its own random stream, so evaluating cannot change what training
    draws. A `teacher` overrules every action, so the `log_prob` then means nothing.
    """

    def __init__(
        self,
        policy: Policy,
        env: BatchedEnv | EnvShape,
        seed: int,
        deterministic: bool,
        teacher: Player | None = None,
        compile: bool = False,
    ) -> None:
        self.teacher = teacher
        self.noise_correlation = 0.0
        """Between an agent's Gaussian noise and that of its previous decision."""
        self._num_envs = env.num_envs
        self._noise: dict[str, Tensor] = {}
        self._policy = policy
        self._spec = env.env_spec
        self._deterministic = deterministic
        self._device = policy.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._rnn_states: dict[str, Tensor] = {}
        self._blank: dict[str, Tensor] = {}
        for name, network in policy.networks.items():
            if size := network.memory_size:
                count = env.num_envs * env.env_spec.groups[name].agents
                self._rnn_states[name] = torch.zeros(count, size, device=self._device)
                self._blank[name] = torch.ones(count, dtype=torch.bool, device=self._device)
        self.has_fixed_shapes = compile or self._device != CPU or isinstance(env, EnvShape)
        """If not, it spares the network the agents that are waiting."""
        self.shown: Tree = {}
        """With fixed shapes, the latest step's arrays as they are on the policy's device."""
        self._decide_for_all = compiled(decide_for_all, self._device) if compile else decide_for_all
        groups = self._spec.groups.items() if self.has_fixed_shapes else ()
        self._noise_sizes = {name: noise_sizes(group.action) for name, group in groups}
        self._lowest = {
            name: {path: torch.tensor(x, device=self._device) for path, x in paths.items()}
            for name, group in groups
            if group.takes_turns and (paths := discrete_paths(group.observation))
        }
        # Without this, the collector would take a trial step to find out what is written.
        self.out_keys = [(name, "action") for name in policy.networks]

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def takes_dicts(self) -> bool:
        return self.teacher is None

    def __call__(self, step: Step) -> Step:
        home = step[next(iter(self._spec.groups))]["reset_rnn"].device
        if self.has_fixed_shapes:
            self.shown = move(self._shown_in(step), self._device)
            records = self.decide(self.shown)
            for name, wanted in move(needed_at_once(records), home).items():
                records[name] |= wanted
        else:
            records = {name: self._record(name, step, home) for name in self._spec.groups}
        for name, record in records.items():
            for key, value in record.items():
                step[name][key] = value
        if self.teacher is not None:
            assert isinstance(step, TensorDict)
            taught = self.teacher(step.exclude("state").copy())
            for name, network in self._policy.networks.items():
                action = step[name, "action"] = move(taught[name, "action"], home)
                raw = network.to_raw(move(action.flatten(0, 1), self._device))
                step[name, "raw_action"] = raw.unflatten(0, action.shape[:2])
        return step

    def decide(self, shown: Tree) -> Tree:
        """Each group's record, [envs, agents, ...], from a step that is on the policy's device."""
        return {
            name: self._by_env(name, self._decide_at_once(name, shown))
            for name in self._noise_sizes
        }

    def small_mlps(self, steps: int) -> dict[str, SmallMLP]:
        """What may act in its place for so many steps; or nothing, unless every group has one."""
        networks, found = self._policy.networks, {}
        eager = not self.has_fixed_shapes
        if (
            eager
            and self._spec.shared is None
            and all(is_small_mlp(network, self._rows(name)) for name, network in networks.items())
        ):
            for name, network in networks.items():
                found[name] = SmallMLP(network, self._draws(name, network.action_head, steps))
        return found

    def state_dict(self) -> dict[str, Any]:
        random = self._generator.get_state()
        memories = {"memory": dict(self._rnn_states), "blank": dict(self._blank)}
        return {"random": random, **memories, "noise": dict(self._noise)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_generator(self._generator, state["random"])
        self._rnn_states = {name: rows.to(self._device) for name, rows in state["memory"].items()}
        self._blank = {name: rows.to(self._device) for name, rows in state["blank"].items()}
        self._noise = {name: x.to(self._device) for name, x in state.get("noise", {}).items()}

    def _shown_in(self, step: Any) -> Tree:
        def picked(part: Any, keys: tuple[str, ...]) -> Tree:
            return {key: _as_tensors(part[key]) for key in keys if key in part}

        groups = {name: picked(step[name], _OF_A_GROUP) for name in self._spec.groups}
        return groups | picked(step, GLOBAL_KEYS)

    def _by_env(self, name: str, record: dict[str, Any]) -> dict[str, Any]:
        shape = (self._num_envs, self._spec.groups[name].agents)
        return {key: rows.view(*shape, *rows.shape[1:]) for key, rows in record.items()}

    def _record(self, name: str, step: Any, home: torch.device) -> dict[str, Any]:
        record = self._by_env(name, self._decide(name, step[name], step))
        return record if home == CPU else record | {"action": record["action"].to(home)}

    def _decide_at_once(self, name: str, step: Tree) -> dict[str, Any]:
        network = self._policy.networks[name]
        shown = map_tensors(lambda batch: batch.flatten(0, 1), step[name])
        if not self._spec.groups[name].takes_turns:
            shown.pop("active_mask", None)
        for path, lowest in self._lowest.get(name, {}).items():
            # An absent agent may show anything, and a stray index would stop a GPU.
            owner = spaces.pick(shown, path[:-1])
            active = shown["active_mask"].view(-1, *[1] * lowest.ndim)
            owner[path[-1]] = owner[path[-1]].where(active, lowest)
        # A central critic runs here only if it has a memory to keep up to date.
        keys = GLOBAL_KEYS if network.memory_size else ("shared",)
        shown |= {key: step[key] for key in keys if key in step}
        memory: Any = (self._rnn_states[name], self._blank[name]) if network.memory_size else ()
        noise = None if self._deterministic else self._draw(name, shown.get("active_mask"))
        record, memory = self._decide_for_all(network, shown, memory, noise)
        if memory:
            self._rnn_states[name], self._blank[name] = memory
        return record | {"action": network.to_action(record["raw_action"])}

    def _draw(self, name: str, active: Tensor | None) -> Noise:
        rows, (choices, numbers) = self._rows(name), self._noise_sizes[name]
        uniform = torch.empty(rows, choices, 1, device=self._device)
        normal = torch.empty(rows, numbers, device=self._device)
        if choices:
            uniform.uniform_(generator=self._generator)
        if numbers and self.noise_correlation and not choices:
            before = self._noise.get(name)
            normal = self._normal_noise(name, numbers, 1, slice(None))[0]
            if active is not None and before is not None:
                self._noise[name] = normal.where(active[:, None], before)
        elif numbers:
            normal.normal_(generator=self._generator)
        return Noise(uniform, normal, self._generator)

    def _decide(self, name: str, agents: Any, step: Any) -> dict[str, Tensor]:
        """The record of every agent. Only those that act go through the network."""
        network, group = self._policy.networks[name], self._spec.groups[name]
        count = self._rows(name)
        active = agents["active_mask"].flatten().nonzero()[:, 0] if group.takes_turns else None
        if active is not None and len(active) == count:
            active = None

        def rows(batch: Any) -> Any:
            flat = batch.flatten(0, 1)
            return flat if active is None else flat[active]

        shown = {"observation": self._on_device(agents["observation"], rows)}
        # A central critic runs here only if it has a memory to keep up to date.
        with_state = network.memory_size and "state" in step
        if keys := [key for key in self._spec.global_spaces if key == "shared" or with_state]:
            numbers = torch.arange(count) if active is None else active.cpu()
            shown |= {key: self._on_device(step[key]) for key in keys}
            shown |= {"state_index": numbers // group.agents, "agent": numbers % group.agents}
        inputs = network.prepare(shown)
        mask = self._on_device(agents["action_mask"], rows) if group.masked else None
        which = slice(None) if active is None else active.cpu()
        record = {}
        if network.memory_size:
            clear = agents["reset_rnn"].flatten().to(self._device)
            before = record["rnn_state"] = self._rnn_states[name].masked_fill(clear[:, None], 0)
            starts = record["episode_start"] = self._blank[name] | clear
            distribution, after = network.act(inputs, mask, before[which], [starts[which]])
            assert after is not None
            self._rnn_states[name], self._blank[name] = before.clone(), starts.clone()
            self._rnn_states[name][which], self._blank[name][which] = after, False
        else:
            distribution, _ = network.act(inputs, mask)
        raw = (
            distribution.mode() if self._deterministic else self._sample(name, distribution, which)
        )
        for key, part in {"raw_action": raw, "log_prob": distribution.log_prob(raw)}.items():
            record[key] = part
            if active is not None:
                record[key] = part.new_zeros(count, *part.shape[1:])
                record[key][which] = part
        return {**record, "action": network.to_action(record["raw_action"])}

    def _sample(self, name: str, distribution: Distribution, which: slice | Tensor) -> Tensor:
        if not (self.noise_correlation and isinstance(distribution, Gaussians)):
            return distribution.sample(self._generator)
        noise = self._normal_noise(name, distribution.mean.shape[1], 1, which)[0]
        return distribution.from_noise(noise)

    def _draws(self, name: str, head: Any, steps: int) -> Tensor | None:
        """The random numbers that the head's distribution would draw in so many steps."""
        if self._deterministic:
            return None
        if not isinstance(head, BoxHead):
            return 1 - torch.empty(steps, self._rows(name), 1).uniform_(generator=self._generator)
        size = head.linear.out_features
        if self.noise_correlation:
            return self._normal_noise(name, size, steps, slice(None))
        noise = torch.empty(steps, self._rows(name), size)
        return torch.stack([step.normal_(generator=self._generator) for step in noise])

    def _normal_noise(self, name: str, size: int, steps: int, which: slice | Tensor) -> Tensor:
        """[steps, these agents, size], going on from their last decisions."""
        if name not in self._noise:
            last = torch.empty(self._rows(name), size, device=self._device)
            self._noise[name] = last.normal_(generator=self._generator)
        last = self._noise[name] = self._noise[name].clone()
        noise = correlated_normal(last[which], steps, self.noise_correlation, self._generator)
        last[which] = noise[-1]
        return noise

    def _rows(self, name: str) -> int:
        return self._num_envs * self._spec.groups[name].agents

    def _on_device(self, batch: Any, pick: Callable[[Any], Any] = lambda whole: whole) -> Any:
        if isinstance(batch, Tensor | TensorDict):
            return pick(batch).to(self._device)
        if isinstance(batch, dict):
            return {key: self._on_device(part, pick) for key, part in batch.items()}
        return self._on_device(torch.as_tensor(batch), pick)


def needed_at_once(records: Tree) -> Tree:
    """The parts of each group's record that go to where its environments are."""
    keys = ("action", "episode_start")
    return {name: {key: own[key] for key in keys if key in own} for name, own in records.items()}


def _as_tensors(batch: Any) -> Any:
    if isinstance(batch, dict | TensorDict):
        return {key: _as_tensors(part) for key, part in batch.items()}
    return torch.as_tensor(batch)


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Another kind of device has another algorithm, so its state can serve only as a seed."""
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        # The run's own seed would repeat the draws that it began with.
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))
