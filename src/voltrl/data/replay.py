"""The DataModule of the algorithms that replay sequences."""

from copy import deepcopy
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

from voltrl.collectors.supplied import CollectorMaker
from voltrl.data.buffered import BufferedDataModule, ReplayRollout, UserBuffers
from voltrl.data.env import Environment
from voltrl.envs.env_spec import decision_bytes, space_bytes
from voltrl.envs.making import env_blame
from voltrl.policies.policy import Policy
from voltrl.replay.buffer import ReplayBuffer
from voltrl.replay.user_buffers import UserSequenceBuffer
from voltrl.settings import EvalSettings, ReplaySettings, RolloutSettings
from voltrl.settings.data import WorkerSettings
from voltrl.utils.memory import Blame, Need, blame, total_memory

# A sequence's priority and its place in the sampler's tree, which take their memory at once.
_BYTES_PER_PRIORITY = 20
# The bytes of a step's version, agent and flags.
_BOOKKEEPING = 17


class ReplayDataModule(BufferedDataModule):
    """Each batch has the sequences that one rollout completed, and the buffer of each group.

    The algorithm stores those sequences, since their first priorities come from its critic.

    Args:
        replay: the buffers, and how much is learned from them.
        replay_buffer: a TorchRL buffer to use in place of voltrl's, or a dict of them by group.
        env, rollout, eval, workers, seed, backend, worker, collector: as for `RolloutDataModule`.
    """

    settings_class, stored_as = ReplaySettings, "sequences"
    buffer_class, user_buffer_class = ReplayBuffer, UserSequenceBuffer
    replay: ReplaySettings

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
        *,
        collector: CollectorMaker | None = None,
        replay_buffer: UserBuffers | None = None,
    ) -> None:
        shared = (env, rollout, eval, workers, seed, backend, worker)
        super().__init__(replay, replay_buffer, *shared, collector=collector)
        self._synced: Policy | None = None
        """The copy of the policy that acts, refreshed every `replay.sync_every` updates."""
        self._synced_version = 0

    def acting_policy(self) -> tuple[Policy, int]:
        policy, version = super().acting_policy()
        if self._synced is None:
            self._synced, self._synced_version = deepcopy(policy), version
        # Before the first update only the normalisers move, and they move a long way.
        if version - self._synced_version >= self.replay.sync_every or not version:
            self._synced.load_state_dict(policy.state_dict())
            self._synced_version = version
        return self._synced.to(policy.device), self._synced_version

    def next_batch(self) -> ReplayRollout:
        rollout, buffers = super().next_batch(), self.buffers
        items = {
            name: buffers[name].split(trajectories, rollout.restarted)
            for name, trajectories in rollout.groups.items()
        }
        new = sum(len(own.steps) for own in items.values()) / len(items)
        stored = max(len(buffers[name]) + len(own.steps) for name, own in items.items())
        batch_size = fmean(buffer.settings.batch_size for buffer in buffers.values())
        updates = self._updates_due(stored, self.replay.ratio * new / batch_size)
        return ReplayRollout(
            **vars(replace(rollout, groups=items)), buffers=buffers, updates=updates
        )

    def replay_state(self) -> dict[str, Any]:
        policy, version = self.acting_policy()
        slicers = {name: buffer.slicer.state_dict() for name, buffer in self.buffers.items()}
        acting = {"synced": policy.state_dict(), "synced_version": version}
        return super().replay_state() | acting | {"slicers": slicers}

    def _load_buffers(self, state: dict[str, Any], share: slice | None) -> None:
        for name, buffer in self.buffers.items():
            buffer.load_state_dict(state["buffers"][name], share)
            if share is None:
                buffer.slicer.load_state_dict(buffer.as_collected(state["slicers"][name]))
        self._synced, self._synced_version = deepcopy(self.acting.policy), state["synced_version"]
        self._synced.load_state_dict(state["synced"])

    def _buffer_needs(self) -> list[Need]:
        capacity, steps = self.replay.capacity, self.replay.sequence_length + 1
        groups, suspects = self.env_spec.groups.values(), self._blame("capacity")
        # A buffer takes its memory as it fills, which in a short run it may never do.
        filled = min(capacity, (self.acting.total_steps or 0) // (self.ranks * steps * len(groups)))
        # But no system grants a single array that is larger than all its memory.
        if any(capacity * steps * space_bytes(g.observation) > total_memory() for g in groups):
            filled = capacity
        shared = space_bytes(self.env_spec.shared)
        size = steps * sum(decision_bytes(group) + shared + _BOOKKEEPING for group in groups)
        return [
            Need(len(groups) * capacity * _BYTES_PER_PRIORITY, suspects),
            Need(self.replay.batch_size * size, self._blame("batch_size")),
            Need(filled * size, suspects, self.replay_place),
            Need((capacity - filled) * size, suspects, "reserved"),
        ]

    def _blame(self, name: str) -> Blame:
        return env_blame(self.env) | blame("replay.", self.replay, name, "sequence_length")
