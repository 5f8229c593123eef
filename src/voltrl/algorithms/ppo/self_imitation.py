"""Self-imitation learning (arXiv:1806.05635): replaying decisions that beat their value.

Each gradient step draws decisions in proportion to A = max(R - V, 0), and adds `-sil_weight * A *
log_prob` to the loss. R sums the rewards to the end of the following rollout, and bootstraps there.
Unlike in the paper, the critic does not learn from them. Checkpoints hold the buffer.
"""

from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDict
from torch import Generator, Tensor

from voltrl import Network, TrainBatch
from voltrl.algorithms.ppo.settings import APPOSettings
from voltrl.collectors.trajectories import take_rows
from voltrl.envs.env_spec import GLOBAL_KEYS
from voltrl.objectives.advantages import gae
from voltrl.replay.ring import Ring
from voltrl.utils.devices import on_host, to_device

# This floor lets a decision be drawn again after the critic has once caught up with it.
_MIN_PRIORITY = 0.01
_DECISION = ("observation", *GLOBAL_KEYS, "agent", "action_mask", "raw_action")


class Replayed(NamedTuple):
    """Decisions that were drawn for imitating, and where their priorities are."""

    network: Network
    rows: dict[str, Any]
    drawn: Tensor
    priorities: Tensor

    def loss(self) -> Tensor:
        """The paper's policy loss. This also renews the decisions' priorities.

        Its value loss is left out, since PPO's advantages need a critic that is not optimistic.
        """
        network, rows = self.network, self.rows
        distribution, _, value, _ = network(network.prepare(rows), rows.get("action_mask"))
        normalizer = network.value_head.normalizer
        advantage = (normalizer(rows["return"]) - value.detach()).relu()
        self.priorities[self.drawn] = advantage / normalizer.scale
        return -(distribution.log_prob(rows["raw_action"]) * advantage).mean()


class SelfImitation:
    """One group's good decisions. Returns and values are in the units of the scaled rewards."""

    def __init__(self, algo: APPOSettings) -> None:
        self._algo = algo
        self.ring = Ring(algo.sil_capacity)
        """The latest decisions that were worth keeping, each with its `return`."""
        self._priorities: Tensor | None = None
        """Each row's priority. They stay on the learner's device, so that a draw never waits."""
        self._waiting: TensorDict | None = None
        """The latest batch, whose returns the next one will carry further."""
        self._restored: dict[str, Any] | None = None
        """A checkpoint's state, which waits until `add` shows the learner's device."""

    def __len__(self) -> int:
        return len(self.ring)

    def add(self, batch: TrainBatch, reward: Tensor, value: Tensor) -> None:
        if self._priorities is None:
            self._begin_on(value.device)
        earlier, self._waiting = self._waiting, self._with_returns(batch, reward, value)
        if earlier is None:
            return
        last, heads = earlier["last"], self._waiting[:, 0]
        if len(last) == len(heads):
            firsts = torch.arange(len(last), device=last.device) * last.shape[1]
            ends = firsts + last.byte().argmax(1)
            tails = take_rows(earlier.select("observation", "value").reshape(-1), ends)
            # A trajectory goes on only from the very observation at which it stopped, which it
            # does not after a time limit, or when another worker has taken its place.
            same = (tails.select("observation") == heads.select("observation")).values(True, True)
            goes_on = torch.cat([part.reshape(len(heads), -1) for part in same], 1).all(1)
            goes_on &= last.any(1)
            correction = (heads["return"] - tails["value"]) * goes_on
            earlier["return"] = earlier["return"] + earlier["bootstrap"] * correction[:, None]
        earlier["priority"] = earlier["return"] - earlier["value"]
        least = self._algo.sil_min_return
        keep = earlier["valid"] & (
            earlier["return"] > (earlier["value"] if least is None else least)
        )
        rows = earlier.select(*_DECISION, "return", "priority", strict=False).reshape(-1)
        self._store(take_rows(rows, keep.flatten().nonzero()[:, 0]))

    def sample(self, network: Network, generator: Generator) -> Replayed:
        """Draw decisions by priority, with a generator on the learner's device."""
        priority, size = cast(Tensor, self._priorities), self._algo.sil_batch_size
        totals = (priority[: len(self)].clamp(min=0) + _MIN_PRIORITY).cumsum(0, dtype=torch.float64)
        shares = torch.rand(size, generator=generator, dtype=torch.float64, device=totals.device)
        drawn = torch.searchsorted(totals, shares * totals[-1])
        return Replayed(network, self.ring.get(drawn).to_dict(), drawn, priority)

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None:
            return self._restored
        rows = self.ring.get(torch.arange(len(self))).to_dict()
        if rows:
            rows["priority"] = cast(Tensor, self._priorities)[: len(self)].clone()
        waiting = None if self._waiting is None else self._waiting.to_dict()
        return {"added": self.ring.added, "rows": on_host(rows), "waiting": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored, self._priorities = state, None

    def _begin_on(self, device: torch.device) -> None:
        state, self._restored = self._restored, None
        self.ring = Ring(self._algo.sil_capacity)
        self.ring.keep_on(device, (*_DECISION, "return"))
        self._priorities = torch.zeros(self.ring.capacity, device=device)
        if state and (rows := state["rows"]):
            stored = TensorDict(rows, rows["return"].shape)[: state["added"]].to(device)
            self._store(stored)
            if len(stored) == self.ring.capacity:
                self.ring.added = state["added"]
        if state and (waiting := state["waiting"]):
            self._waiting = TensorDict(waiting, waiting["return"].shape).to(device)

    def _with_returns(self, batch: TrainBatch, reward: Tensor, value: Tensor) -> TensorDict:
        steps = batch.steps.select(*_DECISION, "valid", strict=False)
        if "state_index" in batch.steps:
            for key in (key for key in GLOBAL_KEYS if key in batch.observations):
                steps[key] = batch.observations[key][batch.steps["state_index"]]
        filled = batch.steps["filled"]
        steps["last"] = torch.arange(filled.shape[1], device=filled.device) == (
            filled.sum(1, keepdim=True) - 1
        )
        ends = (batch.steps["terminated"], batch.valid, self._algo.gamma, 1)
        steps["value"], steps["return"] = value, gae(reward, value, *ends)[1]
        # How much of each return is the value of the observation at which the rollout stopped.
        steps["bootstrap"] = gae(torch.zeros_like(reward), steps["last"].float(), *ends)[1]
        return steps

    def _store(self, new: TensorDict) -> None:
        if len(new):
            new, priorities = new[-self.ring.capacity :], cast(Tensor, self._priorities)
            index = torch.from_numpy(self.ring.extend(new.exclude("priority")))
            priorities[to_device(index, priorities.device)] = new["priority"]
