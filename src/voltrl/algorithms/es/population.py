"""A policy that has other weights in each environment."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.es import variants
from voltrl.algorithms.es.settings import ESSettings
from voltrl.envs.contract import BatchedEnv
from voltrl.policies.actor import restore_generator
from voltrl.policies.policy import Policy
from voltrl.utils.devices import CPU, move, to_device

RESTING, PERTURBED, EVALUATING = range(3)
"""The `role` that `Population` writes into each step, for each environment."""

Time = tuple[int, int]
"""A population's `clock`, and how many members it had drawn by then."""


class Member(NamedTuple):
    """One episode's weights. Members sort in the order in which they began, pairs together."""

    began: Time
    seed: int
    sign: int
    """The sign of the noise, or 0 for an evaluation."""
    version: int


class Population:
    """Gives an environment a new member as soon as its episode ends, while any are owed.

    A member keeps its weights and statistics for its whole episode.

    Args:
        policy: the policy on which `publish` centres new members.
        env: the environments to act in.
        algo: how members are drawn.
        seed: seeds the noise and the actions.
        quota: under `synchronous`, how many noise vectors to draw for each version.
        clock: the steps that other populations have taken by now.
    """

    def __init__(
        self, policy: Policy, env: BatchedEnv, algo: ESSettings, seed: int, quota: int, clock: int
    ) -> None:
        self._policy, self._env, self._settings, self._quota = policy, env, algo, quota
        self._random = np.random.default_rng(seed)
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        weights = variants.actor_weights(policy)
        self._size = sum(weight.numel() for weight in weights.values())
        replaced = weights | variants.actor_statistics(policy)
        self._tensors = list(replaced.values())
        self._centre = variants.as_vector(self._tensors)
        self._table = self._centre.repeat(env.num_envs, 1)
        self._variants = variants.Variants(policy, replaced, self._table, traced=True)
        self._rnn_states = {
            name: self._table.new_zeros(env.num_envs, network.group.agents, network.memory_size)
            for name, network in policy.networks.items()
            if network.memory_size
        }
        self._entropy = self._table.new_zeros(2, env.num_envs)
        """For each member, the summed entropy of its decisions so far, and their number."""
        self._members: list[Member | None] = [None] * env.num_envs
        self._waiting: deque[tuple[Member, Tensor]] = deque()
        self._version, self._steps, self._drawn = -1, clock, 0
        self._owed = 0 if algo.synchronous else math.inf
        self.ended: list[deque[tuple[Member, Tensor]]] = [deque() for _ in self._members]
        """For each environment, its finished members, each with the sum of its decisions'
        entropies and their number. The collector removes them as it reads them.
        """
        self._write_roles()

    @property
    def clock(self) -> int:
        """A time that the populations of all workers share."""
        return self._version if self._settings.synchronous else self._steps

    @property
    def idle(self) -> bool:
        return not (self._owed or self._waiting or any(self._members))

    @property
    def horizon(self) -> Time:
        """The time before which every perturbed episode that began has also ended."""
        going = [*filter(None, self._members), *(member for member, _ in self._waiting)]
        return min((each.began for each in going if each.sign), default=(self.clock + self.idle, 0))

    def publish(self, version: int) -> bool:
        """Centre new members on the present weights. Returns whether an idle population resumes."""
        self._centre = variants.as_vector(self._tensors)
        waking = self.idle and version > self._version
        if waking:
            self._owed = self._quota
        if waking or not self._settings.synchronous:
            self._version = version
        return waking

    def retire(self) -> None:
        """Move the members whose episodes are over to `ended`."""
        for slot in np.flatnonzero(self._env.steps_taken.numpy() == 0):
            if member := self._members[slot]:
                self.ended[slot].append((member, self._entropy[:, slot].clone()))
                self._members[slot] = None

    def __call__(self, step: TensorDict) -> TensorDict:
        self.retire()
        if not all(self._members):
            self._refill()
        self._steps += 1
        names, given = self._policy.networks, (step, self._sampling)
        apart = self._table.device != CPU or self._env.tensor_device != CPU
        shown, sampling = move(given, self._table.device) if apart else given
        actions = {
            name: self._decide(name, shown.get(name), shown, sampling).unflatten(
                0, step[name].shape
            )
            for name in names
        }
        for name, action in move(actions, self._env.tensor_device).items():
            step.get(name).set("action", action)
        return step.set("role", self._roles)

    def state_dict(self) -> dict[str, Any]:
        return {
            "random": self._random.bit_generator.state,
            "generator": self._generator.get_state(),
            "table": self._table.clone(),
            "memory": dict(self._rnn_states),
            "entropy": self._entropy.clone(),
            "members": [member and tuple(member) for member in self._members],
            "waiting": [(tuple(member), vector) for member, vector in self._waiting],
            "counts": (self._version, self._steps, self._drawn, self._owed),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]
        restore_generator(self._generator, state["generator"])
        self._table.copy_(state["table"])
        self._entropy.copy_(state["entropy"])
        self._rnn_states = {name: rows.to(self._table) for name, rows in state["memory"].items()}
        self._members = [member and Member(*member) for member in state["members"]]
        self._waiting = deque(
            (Member(*member), x.to(self._table)) for member, x in state["waiting"]
        )
        self._version, self._steps, self._drawn, self._owed = state["counts"]
        self._write_roles()

    def _refill(self) -> None:
        for slot, member in enumerate(self._members):
            if member is None and (self._waiting or self._owed):
                if not self._waiting:
                    self._draw()
                self._members[slot], self._table[slot] = self._waiting.popleft()
                self._entropy[:, slot] = 0
        self._write_roles()

    def _draw(self) -> None:
        settings, seed = self._settings, int(self._random.integers(2**62))
        began, self._drawn = (self.clock, self._drawn), self._drawn + 1
        if self._random.random() < settings.evaluation_share:
            self._waiting.append((Member(began, seed, 0, self._version), self._centre))
            return
        self._owed -= 1
        noise = to_device(variants.noise(seed, self._size), self._centre.device)
        for sign in (1, -1)[: 1 + settings.mirrored]:
            vector = self._centre.clone()
            vector[: self._size].add_(noise, alpha=sign * settings.sigma)
            self._waiting.append((Member(began, seed, sign, self._version), vector))

    def _write_roles(self) -> None:
        roles = np.array(
            [PERTURBED if m and m.sign else EVALUATING if m else RESTING for m in self._members]
        )
        self._roles, self._env.resting = torch.from_numpy(roles), roles == RESTING
        perturbed = (roles == PERTURBED) & self._settings.sample_actions
        evaluating = (roles == EVALUATING) & self._settings.sample_evaluations
        self._sampling = torch.from_numpy(perturbed | evaluating)

    def _decide(self, name: str, slots: TensorDict, step: TensorDict, sampling: Tensor) -> Tensor:
        network = self._policy.networks[name]
        given = {key: slots.get(key, None) for key in ("observation", "action_mask")}
        if self._policy.env_spec.shared is not None:
            given["shared"] = step.select("shared").unsqueeze(1).expand(slots.shape)["shared"]
        shown = {key: _plain(rows) for key, rows in given.items() if rows is not None}
        if network.memory_size:
            clear = slots.get("reset_rnn")[..., None]
            shown["rnn_state"] = self._rnn_states[name].masked_fill(clear, 0)
        distribution, rnn_state = self._variants.act(name, shown)

        entropy = distribution.entropy().view(slots.shape)
        active = slots.get("active_mask", None)
        active = torch.ones_like(entropy, dtype=torch.bool) if active is None else active
        self._entropy += torch.stack([entropy * active, active]).sum(2)
        if rnn_state is not None:
            self._rnn_states[name] = rnn_state.where(active[..., None], shown["rnn_state"])
        raw = distribution.mode()
        if self._settings.sample_actions or self._settings.sample_evaluations:
            rows = sampling[:, None].expand(slots.shape).flatten()
            raw = distribution.sample(self._generator).where(rows[:, None], raw)
        return network.to_action(raw)


def _plain(rows: Tensor | TensorDict) -> Any:
    """The rows as contiguous tensors, since a traced pass fixes their layout in memory."""
    return rows.contiguous() if isinstance(rows, Tensor) else rows.contiguous().to_dict()
