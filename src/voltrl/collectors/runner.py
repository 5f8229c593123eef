"""A policy, as a collector calls it."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.noise import correlated_normal
from voltrl.collectors.small_mlp import SmallMLP, is_small_mlp
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.policies.heads import BoxHead, Gaussians
from voltrl.policies.network import Distribution
from voltrl.policies.policy import Policy

Player = Callable[[TensorDict], TensorDict]
"""Writes each group's `action` into a step. It need only mean those of the agents that act."""
Step = TypeVar("Step", TensorDict, Tree)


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
        env: BatchedEnv,
        seed: int,
        deterministic: bool,
        teacher: Player | None = None,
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
        # Without this, the collector would take a trial step to find out what is written.
        self.out_keys = [(name, "action") for name in policy.networks]

    def __call__(self, step: Step) -> Step:
        for name, group in self._spec.groups.items():
            agents = step[name]
            shape, home = (self._num_envs, group.agents), agents["reset_rnn"].device
            for key, rows in self._decide(name, agents, step).items():
                agents[key] = rows.view(*shape, *rows.shape[1:]).to(home)
        if self.teacher is not None:
            assert isinstance(step, TensorDict)
            taught = self.teacher(step.exclude("state").copy())
            for name, network in self._policy.networks.items():
                action = step[name, "action"] = taught[name, "action"]
                raw = network.to_raw(action.flatten(0, 1).to(self._device))
                step[name, "raw_action"] = raw.unflatten(0, action.shape[:2]).to(action.device)
        return step

    def small_mlps(self, steps: int) -> dict[str, SmallMLP]:
        """What may act in its place for so many steps; or nothing, unless every group has one."""
        networks, found = self._policy.networks, {}
        if self._spec.shared is None and all(
            is_small_mlp(network, self._rows(name)) for name, network in networks.items()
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
            numbers = (torch.arange(count) if active is None else active).to(self._device)
            shown |= {key: self._on_device(step[key]) for key in keys}
            shown |= {"state_index": numbers // group.agents, "agent": numbers % group.agents}
        inputs = network.prepare(shown)
        mask = self._on_device(agents["action_mask"], rows) if group.masked else None
        which = slice(None) if active is None else active.to(self._device)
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


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Another kind of device has another algorithm, so its state can serve only as a seed."""
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        # The run's own seed would repeat the draws that it began with.
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))
