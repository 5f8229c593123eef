"""A policy as TorchRL's collector calls it."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.collectors import Collector

from voltrl.acting.generators import restore_generator
from voltrl.envs.contract import BatchedEnv
from voltrl.policies.policy import Policy

Player = Callable[[TensorDict], TensorDict]
"""Writes each group's `action` into a step. It need only mean those of the agents that act."""


class Actor:
    """Acts for every agent in a batch of environments, and holds their memories.

    Besides `action`, it records the `choice` behind it and that choice's `log_prob`. With memory
    it records the `memory` that the decision started from, and whether the decision was the
    `first` since that was cleared. It has its own random stream, so evaluating cannot change what
    training draws. A `teacher` overrules every choice, so the `log_prob` then means nothing.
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
        self._layout = env.layout
        self._deterministic = deterministic
        self._device = policy.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._memory: dict[str, Tensor] = {}
        self._blank: dict[str, Tensor] = {}
        for name, network in policy.networks.items():
            if network.memory_size:
                slots = env.num_envs * env.layout.groups[name].agents
                self._memory[name] = torch.zeros(slots, network.memory_size, device=self._device)
                self._blank[name] = torch.ones(slots, dtype=torch.bool, device=self._device)
        # Without this, the collector would take a trial step to find out what is written.
        self.out_keys = [(name, "action") for name in policy.networks]

    def __call__(self, step: TensorDict) -> TensorDict:
        for name in self._policy.networks:
            slots = step.get(name)
            shape, home = slots.shape, slots.get("clear_memory").device
            for key, rows in self._decide(name, slots, step).items():
                slots.set(key, rows.unflatten(0, shape).to(home))
        if self._teacher is not None:
            taught = self._teacher(step.exclude("state").copy())
            for name, network in self._policy.networks.items():
                action = step[name, "action"] = taught[name, "action"]
                choice = network.action_head.to_choice(action.flatten(0, 1).to(self._device))
                step[name, "choice"] = choice.unflatten(0, action.shape[:2]).to(action.device)
        return step

    def state_dict(self) -> dict[str, Any]:
        random = self._generator.get_state()
        return {"random": random, "memory": dict(self._memory), "blank": dict(self._blank)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_generator(self._generator, state["random"])
        self._memory = {name: rows.to(self._device) for name, rows in state["memory"].items()}
        self._blank = {name: rows.to(self._device) for name, rows in state["blank"].items()}

    def _decide(self, name: str, slots: TensorDict, step: TensorDict) -> dict[str, Tensor]:
        """The record of every slot. Only those that act go through the network."""
        network, group = self._policy.networks[name], self._layout.groups[name]
        count = slots.numel()
        acting = slots.get("acts").flatten().nonzero()[:, 0] if group.takes_turns else None
        if acting is not None and len(acting) == count:
            acting = None

        def rows(key: str) -> Any:
            flat = slots.get(key).flatten(0, 1)
            return (flat if acting is None else flat[acting]).to(self._device)

        seen = {"observation": rows("observation")}
        # A central critic runs here only if it has a memory to keep up to date.
        with_state = network.memory_size and "state" in step
        if world := [key for key in self._layout.world if key == "shared" or with_state]:
            numbers = (torch.arange(count) if acting is None else acting).to(self._device)
            seen |= {key: step.get(key).to(self._device) for key in world}
            seen |= {"moment": numbers // group.agents, "agent": numbers % group.agents}
        inputs = network.prepare(seen)
        mask = rows("action_mask") if group.masked else None
        which = slice(None) if acting is None else acting.to(self._device)
        record = {}
        if network.memory_size:
            clear = slots.get("clear_memory").flatten().to(self._device)
            before = record["memory"] = self._memory[name].masked_fill(clear[:, None], 0)
            first = record["first"] = self._blank[name] | clear
            distribution, after = network.act(inputs, mask, before[which], [first[which]])
            assert after is not None
            self._memory[name], self._blank[name] = before.clone(), first.clone()
            self._memory[name][which], self._blank[name][which] = after, False
        else:
            distribution, _ = network.act(inputs, mask)
        choice = (
            distribution.mode() if self._deterministic else distribution.sample(self._generator)
        )
        for key, part in {"choice": choice, "log_prob": distribution.log_prob(choice)}.items():
            record[key] = part
            if acting is not None:
                record[key] = part.new_zeros(count, *part.shape[1:])
                record[key][which] = part
        return {**record, "action": network.action_head.to_action(record["choice"])}


def make_collector(env: BatchedEnv, actor: Player, steps: int) -> Collector:
    """A collector whose every batch is [envs, steps]. Making it resets the environments."""
    return Collector(
        env,
        actor,
        frames_per_batch=env.num_envs * steps,
        trust_policy=True,
        auto_register_policy_transforms=False,
        # Each of these three spares a copy of the batch or some work at every step.
        track_traj_ids=False,
        use_buffers=False,
        return_same_td=True,
    )
