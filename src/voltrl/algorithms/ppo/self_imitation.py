"""Self-imitation learning (arXiv:1806.05635): replaying decisions that beat their value."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Generator, Tensor

from voltrl import Network, TrainBatch
from voltrl.algorithms.ppo.settings import APPOSettings
from voltrl.collectors.trajectories import take_rows
from voltrl.envs.env_spec import GLOBAL_KEYS
from voltrl.objectives.advantages import gae
from voltrl.utils.devices import to_device

# So that a decision is tried again after the critic has once caught up with it.
_MIN_PRIORITY = 0.01
_DECISION = ("observation", *GLOBAL_KEYS, "agent", "action_mask", "raw_action")


class SelfImitation:
    """One group's buffer. Returns and values are in the units of the scaled rewards."""

    def __init__(self, algo: APPOSettings) -> None:
        self._algo, self._added = algo, 0
        self.rows = TensorDict(batch_size=[0])
        """Decisions, each with its `return` and `priority`. The oldest are overwritten."""
        self._waiting: TensorDict | None = None
        """The latest batch, whose returns the next one will carry further."""

    def __len__(self) -> int:
        return min(self._added, len(self.rows))

    def add(self, batch: TrainBatch, reward: Tensor, value: Tensor) -> None:
        earlier, self._waiting = self._waiting, self._with_returns(batch, reward, value)
        if earlier is None:
            return
        # A checkpoint is read onto the CPU.
        earlier, self.rows = earlier.to(value.device), self.rows.to(value.device)
        last, heads = earlier["last"], self._waiting[:, 0]
        if len(last) == len(heads):
            ends = torch.arange(len(last), device=last.device) * last.shape[1] + last.byte().argmax(
                1
            )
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

    def loss(self, network: Network, generator: Generator) -> Tensor:
        """The paper's policy loss on a prioritized sample, whose priorities it renews.

        Its value loss is left out, since PPO's advantages need a critic that is not optimistic.
        """
        priority = self.rows["priority"]
        # The draws come from the host's generator, and the priorities stay where they are.
        totals = (priority[: len(self)].clamp(min=0) + _MIN_PRIORITY).cumsum(0, dtype=torch.float64)
        shares = torch.rand(self._algo.sil_batch_size, generator=generator, dtype=torch.float64)
        drawn = torch.searchsorted(totals, to_device(shares, totals.device) * totals[-1])
        rows = take_rows(self.rows, drawn)
        distribution, _, value, _ = network(network.prepare(rows), rows.get("action_mask", None))
        normalizer = network.value_head.normalizer
        advantage = (normalizer(rows["return"]) - value.detach()).relu()
        priority[drawn] = advantage / normalizer.scale
        return -(distribution.log_prob(rows["raw_action"]) * advantage).mean()

    def state_dict(self) -> dict[str, Any]:
        waiting = None if self._waiting is None else self._waiting.to_dict()
        return {"added": self._added, "rows": self.rows.to_dict(), "waiting": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows, waiting, self._added = state["rows"], state["waiting"], state["added"]
        if rows:
            self.rows = TensorDict(rows, rows["return"].shape)
        self._waiting = waiting and TensorDict(waiting, waiting["return"].shape)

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
        if not len(self.rows):
            self.rows = new.new_zeros(self._algo.sil_capacity)
        new = new[-len(self.rows) :]
        self.rows[
            (self._added + torch.arange(len(new), device=new["return"].device)) % len(self.rows)
        ] = new
        self._added += len(new)
