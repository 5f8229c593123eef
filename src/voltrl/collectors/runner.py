"""A policy, as TorchRL's collector calls it."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.collectors import Collector

from voltrl.envs.contract import BatchedEnv
from voltrl.policies.policy import Policy

Player = Callable[[TensorDict], TensorDict]
"""Writes each group's `action` into a step. It need only mean those of the agents that act."""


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
        self._teacher = teacher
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

    def __call__(self, step: TensorDict) -> TensorDict:
        for name in self._policy.networks:
            agents = step.get(name)
            shape, home = agents.shape, agents.get("reset_rnn").device
            for key, rows in self._decide(name, agents, step).items():
                agents.set(key, rows.unflatten(0, shape).to(home))
        if self._teacher is not None:
            taught = self._teacher(step.exclude("state").copy())
            for name, network in self._policy.networks.items():
                action = step[name, "action"] = taught[name, "action"]
                raw = network.to_raw(action.flatten(0, 1).to(self._device))
                step[name, "raw_action"] = raw.unflatten(0, action.shape[:2]).to(action.device)
        return step

    def state_dict(self) -> dict[str, Any]:
        random = self._generator.get_state()
        return {"random": random, "memory": dict(self._rnn_states), "blank": dict(self._blank)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_generator(self._generator, state["random"])
        self._rnn_states = {name: rows.to(self._device) for name, rows in state["memory"].items()}
        self._blank = {name: rows.to(self._device) for name, rows in state["blank"].items()}

    def _decide(self, name: str, agents: TensorDict, step: TensorDict) -> dict[str, Tensor]:
        """The record of every agent. Only those that act go through the network."""
        network, group = self._policy.networks[name], self._spec.groups[name]
        count = agents.numel()
        active = agents.get("active_mask").flatten().nonzero()[:, 0] if group.takes_turns else None
        if active is not None and len(active) == count:
            active = None

        def rows(key: str) -> Any:
            flat = agents.get(key).flatten(0, 1)
            return (flat if active is None else flat[active]).to(self._device)

        shown = {"observation": rows("observation")}
        # A central critic runs here only if it has a memory to keep up to date.
        with_state = network.memory_size and "state" in step
        if keys := [key for key in self._spec.global_spaces if key == "shared" or with_state]:
            numbers = (torch.arange(count) if active is None else active).to(self._device)
            shown |= {key: step.get(key).to(self._device) for key in keys}
            shown |= {"state_index": numbers // group.agents, "agent": numbers % group.agents}
        inputs = network.prepare(shown)
        mask = rows("action_mask") if group.masked else None
        which = slice(None) if active is None else active.to(self._device)
        record = {}
        if network.memory_size:
            clear = agents.get("reset_rnn").flatten().to(self._device)
            before = record["rnn_state"] = self._rnn_states[name].masked_fill(clear[:, None], 0)
            starts = record["episode_start"] = self._blank[name] | clear
            distribution, after = network.act(inputs, mask, before[which], [starts[which]])
            assert after is not None
            self._rnn_states[name], self._blank[name] = before.clone(), starts.clone()
            self._rnn_states[name][which], self._blank[name][which] = after, False
        else:
            distribution, _ = network.act(inputs, mask)
        raw = distribution.mode() if self._deterministic else distribution.sample(self._generator)
        for key, part in {"raw_action": raw, "log_prob": distribution.log_prob(raw)}.items():
            record[key] = part
            if active is not None:
                record[key] = part.new_zeros(count, *part.shape[1:])
                record[key][which] = part
        return {**record, "action": network.to_action(record["raw_action"])}


def make_collector(env: BatchedEnv, player: Player, steps: int) -> Collector:
    """A collector whose every batch is [envs, steps]. Making it resets the environments."""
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


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Another kind of device has another algorithm, so its state can serve only as a seed."""
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        # The run's own seed would repeat the draws that it began with.
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))
