"""Rollouts for algorithms that learn from a replay buffer."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal

from voltrl.collectors.rollouts import Rollout
from voltrl.data.env import Environment
from voltrl.data.rollouts import RolloutDataModule
from voltrl.envs.env_spec import AgentGroup, decision_bytes, space_bytes
from voltrl.envs.making import env_blame
from voltrl.migrations import current_format
from voltrl.objectives.ranks import gather
from voltrl.policies.policy import Policy
from voltrl.replay.buffer import ReplayBuffer
from voltrl.settings import EvalSettings, ReplaySettings, RolloutSettings, SetupError
from voltrl.settings.data import WorkerSettings
from voltrl.utils.imports import import_class
from voltrl.utils.memory import Blame, Need, blame, total_memory
from voltrl.utils.reading import upgraded

# A sequence's place in the sampler's two trees, and its priority. These are filled at once.
_BYTES_PER_PRIORITY = 20
# A row's version and agent, and its flags.
_BOOKKEEPING = 17


@dataclass
class ReplayRollout(Rollout):
    """Its `groups` are the items that it completed, which the learner is to rate and store."""

    buffers: dict[str, ReplayBuffer]
    updates: int
    """How many are due now. All ranks agree on it."""


def require_replay_settings(data: RolloutDataModule, given: object, kind: type) -> None:
    """An empty buffer is false, and would otherwise pass for no argument at all."""
    if not (given is None or isinstance(given, kind)):
        raise SetupError(
            f"{type(data).__name__} makes its own buffers, so replay cannot be a "
            f"{type(given).__name__}. Give {kind.__name__}, whose `buffer` names their class."
        )


class ReplayDataModule(RolloutDataModule):
    """Each batch is one rollout, with the replay buffer of each group.

    Args:
        replay: the buffers, and how much is learned from them.
        env, rollout, eval, workers, seed, backend, worker: as for `RolloutDataModule`.
    """

    def __init__(
        self,
        env: Environment,
        rollout: RolloutSettings | None = None,
        replay: ReplaySettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: Literal["process", "ray"] = "process",
        worker: WorkerSettings | None = None,
    ) -> None:
        super().__init__(env, rollout, eval, workers, seed, backend, worker)
        require_replay_settings(self, replay, ReplaySettings)
        self.replay = replay or ReplaySettings()
        self._buffers: dict[str, ReplayBuffer] = {}
        self._synced: Policy | None = None
        self._synced_version = 0
        self._updates_owed = 0.0

    def setup(self, stage: str) -> None:
        super().setup(stage)
        replay, groups = self.replay, self.env_spec.groups.values()
        priorities = len(groups) * replay.capacity * _BYTES_PER_PRIORITY
        drawn = replay.batch_size * sum(map(self._sequence_bytes, groups))
        self.require_memory(
            Need(priorities, self._blame("capacity")), Need(drawn, self._blame("batch_size"))
        )
        kind = import_class(replay.buffer, ReplayBuffer)
        for number, (name, group) in enumerate(self.env_spec.groups.items()):
            self._buffers[name] = kind(replay, group, hash((self.seed, self.rank, number)))
            if self.env_device.type != "cpu":
                self._buffers[name].move_to(self.env_device)

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        return self.replay.batch_size, blame("replay.", self.replay, "batch_size")

    def require_memory(self, *needs: Need) -> None:
        capacity, rows = self.replay.capacity, self.replay.sequence_length + 1
        groups, suspects = self.env_spec.groups.values(), self._blame("capacity")
        # A buffer takes its memory as it fills, which in a short run it may never do.
        steps = getattr(self.learner, "total_steps", None) or 0
        filled = min(capacity, steps // (self.ranks * rows * len(groups)))
        # But no system grants a single array that is larger than all its memory.
        if any(capacity * rows * space_bytes(g.observation) > total_memory() for g in groups):
            filled = capacity
        size = sum(map(self._sequence_bytes, groups))
        empty = Need((capacity - filled) * size, suspects, "reserved")
        super().require_memory(*needs, Need(filled * size, suspects, self.replay_place), empty)

    def replay_state(self) -> dict[str, Any]:
        policy, version = self.acting_policy()
        return {
            "format": current_format("sequences"),
            "buffers": {name: buffer.state_dict() for name, buffer in self._buffers.items()},
            "slicers": {name: each.slicer.state_dict() for name, each in self._buffers.items()},
            "synced": policy.state_dict(),
            "synced_version": version,
            "updates_owed": self._updates_owed,
        }

    def load_replay_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        upgraded("sequences", state, "The run's replay")
        for name, buffer in self._buffers.items():
            buffer.load_state_dict(state["buffers"][name], share)
            if share is None:
                buffer.slicer.load_state_dict(buffer.as_collected(state["slicers"][name]))
        self._synced = deepcopy(self.learner.policy)
        self._synced.load_state_dict(state["synced"])
        self._synced_version = state["synced_version"]
        self._updates_owed = state["updates_owed"]

    def _sequence_bytes(self, group: AgentGroup) -> int:
        row = decision_bytes(group) + space_bytes(self.env_spec.shared) + _BOOKKEEPING
        return (self.replay.sequence_length + 1) * row

    def _blame(self, name: str) -> Blame:
        return env_blame(self.env) | blame("replay.", self.replay, name, "sequence_length")

    def acting_policy(self) -> tuple[Policy, int]:
        learner = self.learner
        if self._synced is None:
            self._synced, self._synced_version = deepcopy(learner.policy), learner.version
        # Before the first update only the normalisers move, and they move a long way.
        if learner.version - self._synced_version >= self.replay.sync_every or not learner.version:
            self._synced.load_state_dict(learner.policy.state_dict())
            self._synced_version = learner.version
        return self._synced.to(learner.policy.device), self._synced_version

    def next_batch(self) -> ReplayRollout:
        rollout = super().next_batch()
        whole = {
            name: self._buffers[name].split(part, rollout.restarted)
            for name, part in rollout.groups.items()
        }
        new = sum(len(part.steps) for part in whole.values()) / len(whole)
        stored = max(len(self._buffers[name]) + len(part.steps) for name, part in whole.items())
        all_new, all_stored, all_owed = zip(*gather((new, stored, self._updates_owed)), strict=True)
        owed = all_owed[0]
        if min(all_stored) >= self.replay.warmup:
            owed += self.replay.ratio * sum(all_new) / len(all_new) / self.replay.batch_size
        updates, self._updates_owed = divmod(owed, 1)
        fields = vars(replace(rollout, groups=whole))
        return ReplayRollout(**fields, buffers=self._buffers, updates=int(updates))
