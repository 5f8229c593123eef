"""Rollouts for algorithms that learn from a replay buffer."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal

from voltrl.acting.cutting import Cutter
from voltrl.acting.sampler import Rollout
from voltrl.data.collecting import BackendName
from voltrl.data.ranks import gather
from voltrl.data.rollouts import RolloutDataModule
from voltrl.data.sequence_buffer import SequenceBuffer
from voltrl.envs.contract import env_blame
from voltrl.envs.layout import Group
from voltrl.envs.sizes import decision_bytes, space_bytes
from voltrl.policies.policy import Policy
from voltrl.settings import (
    EnvSettings,
    EvalSettings,
    ReplaySettings,
    RolloutSettings,
    WorkerSettings,
)
from voltrl.settings.memory import Blame, Need, blame, total_memory

# A sequence's place in the sampler's two trees, and its priority. These are filled at once.
_BYTES_PER_PRIORITY = 20
# A row's version and agent, and its flags.
_BOOKKEEPING = 17


@dataclass
class ReplayRollout(Rollout):
    """Its `groups` are the sequences that it completed, which the learner is to rate and store."""

    buffers: dict[str, SequenceBuffer]
    updates: int
    """How many are due now. All ranks agree on it."""


class ReplayDataModule(RolloutDataModule):
    """Each batch is one rollout, with the replay buffer of each group.

    Args:
        replay: the buffers, and how much is learned from them.
        env, rollout, eval, workers, seed, backend, worker: as for `RolloutDataModule`.
    """

    def __init__(
        self,
        env: EnvSettings,
        rollout: RolloutSettings | None = None,
        replay: ReplaySettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: BackendName = "process",
        worker: WorkerSettings | None = None,
    ) -> None:
        super().__init__(env, rollout, eval, workers, seed, backend, worker)
        self.replay = replay or ReplaySettings()
        self._buffers: dict[str, SequenceBuffer] = {}
        self._cutters: dict[str, Cutter] = {}
        self._synced: Policy | None = None
        self._synced_version = 0
        self._updates_owed = 0.0

    def setup(self, stage: str) -> None:
        super().setup(stage)
        replay, groups = self.replay, self.layout.groups.values()
        priorities = len(groups) * replay.capacity * _BYTES_PER_PRIORITY
        drawn = replay.batch_size * sum(map(self._sequence_bytes, groups))
        self.require_memory(
            Need(priorities, self._blame("capacity")), Need(drawn, self._blame("batch_size"))
        )
        for number, name in enumerate(self.layout.groups):
            self._buffers[name] = SequenceBuffer(self.replay, hash((self.seed, self._rank, number)))
            self._cutters[name] = Cutter(self.replay.sequence_length)

    def batch_decisions(self, group: Group) -> tuple[int, Blame]:
        return self.replay.batch_size, blame("replay.", self.replay, "batch_size")

    def require_memory(self, *needs: Need) -> None:
        capacity, rows = self.replay.capacity, self.replay.sequence_length + 1
        groups, suspects = self.layout.groups.values(), self._blame("capacity")
        # A buffer takes its memory as it fills, which in a short run it may never do.
        steps = getattr(self._learner, "total_steps", None) or 0
        filled = min(capacity, steps // (self._ranks * rows * len(groups)))
        # But no system grants a single array that is larger than all its memory.
        if any(capacity * rows * space_bytes(g.observation) > total_memory() for g in groups):
            filled = capacity
        size = sum(map(self._sequence_bytes, groups))
        empty = Need((capacity - filled) * size, suspects, "reserved")
        super().require_memory(*needs, Need(filled * size, suspects), empty)

    def bulky_state(self) -> dict[str, Any]:
        policy, version = self._acting()
        return {
            "buffers": {name: buffer.state_dict() for name, buffer in self._buffers.items()},
            "cutters": {name: cutter.state_dict() for name, cutter in self._cutters.items()},
            "synced": policy.state_dict(),
            "synced_version": version,
            "updates_owed": self._updates_owed,
        }

    def load_bulky_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        for name, buffer in self._buffers.items():
            if share is not None:
                buffer.adopt(state["buffers"][name], share)
            else:
                buffer.load_state_dict(state["buffers"][name])
                self._cutters[name].load_state_dict(state["cutters"][name])
        self._synced = deepcopy(self._learner.policy)
        self._synced.load_state_dict(state["synced"])
        self._synced_version = state["synced_version"]
        self._updates_owed = state["updates_owed"]

    def _sequence_bytes(self, group: Group) -> int:
        row = decision_bytes(group) + space_bytes(self.layout.shared) + _BOOKKEEPING
        return (self.replay.sequence_length + 1) * row

    def _blame(self, name: str) -> Blame:
        return env_blame(self.env) | blame("replay.", self.replay, name, "sequence_length")

    def _acting(self) -> tuple[Policy, int]:
        learner = self._learner
        if self._synced is None:
            self._synced, self._synced_version = deepcopy(learner.policy), learner.version
        # Before the first update only the normalisers move, and they move a long way.
        if learner.version - self._synced_version >= self.replay.sync_every or not learner.version:
            self._synced.load_state_dict(learner.policy.state_dict())
            self._synced_version = learner.version
        return self._synced.to(learner.policy.device), self._synced_version

    def _next(self) -> ReplayRollout:
        rollout = super()._next()
        for name, group in self.layout.groups.items():
            self._cutters[name].forget(rollout.restarted.repeat_interleave(group.agents))
        whole = {name: self._cutters[name](part) for name, part in rollout.groups.items()}
        new = sum(len(part.rows) for part in whole.values()) / len(whole)
        stored = max(len(self._buffers[name]) + len(part.rows) for name, part in whole.items())
        all_new, all_stored, all_owed = zip(*gather((new, stored, self._updates_owed)), strict=True)
        owed = all_owed[0]
        if min(all_stored) >= self.replay.warmup:
            owed += self.replay.ratio * sum(all_new) / len(all_new) / self.replay.batch_size
        updates, self._updates_owed = divmod(owed, 1)
        fields = vars(replace(rollout, groups=whole))
        return ReplayRollout(**fields, buffers=self._buffers, updates=int(updates))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        # The buffers are on the CPU, so the learner moves only its own copy of what they get.
        return batch
