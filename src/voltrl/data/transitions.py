"""Rollouts for algorithms that learn from a buffer of transitions."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gymnasium import Space

from voltrl.collectors.rollouts import Rollout
from voltrl.data.env import Environment
from voltrl.data.replay import require_replay_settings
from voltrl.data.rollouts import RolloutDataModule
from voltrl.envs import spaces
from voltrl.envs.env_spec import AgentGroup, decision_bytes, space_bytes
from voltrl.envs.making import env_blame
from voltrl.migrations import current_format
from voltrl.objectives.ranks import gather
from voltrl.replay.storage import frame_count
from voltrl.replay.transitions import Part, TransitionBuffer
from voltrl.settings import EvalSettings, SetupError, TransitionSettings
from voltrl.settings.data import ShortRolloutSettings, WorkerSettings
from voltrl.utils.imports import import_class
from voltrl.utils.memory import Blame, Need, amount, blame, total_memory
from voltrl.utils.reading import upgraded

# A row's link to its successor, and whether it has one.
_BYTES_PER_LINK = 9
# Its slot, agent and version.
_BOOKKEEPING = 24


@dataclass
class TransitionRollout(Rollout):
    """Its steps are in the `buffers` already."""

    buffers: dict[str, TransitionBuffer]
    updates: int
    """How many are due now. All ranks agree on it."""


class TransitionDataModule(RolloutDataModule):
    """Each batch is one rollout, with the buffer of transitions of each group.

    Args:
        replay: the buffers, and how much is learned from them. By default, the algorithm's own.
        env, rollout, eval, workers, seed, backend, worker: as for `RolloutDataModule`.
    """

    def __init__(
        self,
        env: Environment,
        rollout: ShortRolloutSettings | None = None,
        replay: TransitionSettings | None = None,
        eval: EvalSettings | None = None,
        workers: int | Literal["auto"] = "auto",
        seed: int = 0,
        backend: Literal["process", "ray"] = "process",
        worker: WorkerSettings | None = None,
    ) -> None:
        super().__init__(
            env, rollout or ShortRolloutSettings(), eval, workers, seed, backend, worker
        )
        require_replay_settings(self, replay, TransitionSettings)
        self._replay = replay
        self.buffers: dict[str, TransitionBuffer] = {}
        self._updates_owed = 0.0

    @property
    def replay(self) -> TransitionSettings:
        replay = self._replay or getattr(self.learner.algo.data_settings(), "replay", None)
        if not isinstance(replay, TransitionSettings):
            raise SetupError(
                f"{type(self.learner).__name__} does not learn from a buffer of transitions. "
                f"Use {self.learner.algo.data}."
            )
        return replay

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and not self.buffers:
            self._require_room_for_a_rollout()
            if self.replay.memmap_dir is not None:
                self._require_disk(Path(self.replay.memmap_dir).expanduser())
            kind = import_class(self.replay.buffer, TransitionBuffer)
            for number, (name, group) in enumerate(self.env_spec.groups.items()):
                self.buffers[name] = kind(self.replay, group, hash((self.seed, self.rank, number)))
                if self.env_device.type != "cpu":
                    self.buffers[name].move_to(self.env_device)

    def next_batch(self) -> TransitionRollout:
        rollout, replay = super().next_batch(), self.replay
        for name, trajectories in rollout.groups.items():
            self.buffers[name].add(trajectories, rollout.restarted)
        stored = max(map(len, self.buffers.values()))
        all_stored, all_owed = zip(*gather((stored, self._updates_owed)), strict=True)
        owed = all_owed[0]
        if min(all_stored) >= replay.warmup:
            owed += replay.updates_per_step * rollout.env_steps
        # Rounded, or five times 9.6 would come to 47.
        updates, self._updates_owed = divmod(round(owed, 9), 1)
        return TransitionRollout(**vars(rollout), buffers=self.buffers, updates=int(updates))

    def replay_state(self) -> dict[str, Any]:
        buffers = {name: buffer.state_dict() for name, buffer in self.buffers.items()}
        state = {"buffers": buffers, "updates_owed": self._updates_owed}
        return {"format": current_format("transitions"), **state}

    def replay_parts(self) -> dict[str, Part]:
        return {name: x for buffer in self.buffers.values() for name, x in buffer.parts().items()}

    def load_replay_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        upgraded("transitions", state, "The run's replay")
        for name, buffer in self.buffers.items():
            buffer.load_state_dict(state["buffers"][name], state.get("parts", {}), share)
        self._updates_owed = state["updates_owed"]

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        return self.replay.batch_size, blame("replay.", self.replay, "batch_size")

    def require_memory(self, *needs: Need) -> None:
        replay, groups = self.replay, self.env_spec.groups.values()
        suspects = env_blame(self.env) | blame("replay.", replay, "capacity")
        filled = self._filled_bytes() if replay.memmap_dir is None else 0
        empty = replay.capacity * sum(self._reserved_per_row(group) for group in groups)
        # No system grants arrays that are larger than all its memory, even if they stay empty.
        if empty > total_memory():
            filled = max(filled, empty)
        needs += (
            Need(filled, suspects, self.replay_place),
            Need(max(0, empty - filled), suspects, "reserved"),
        )
        try:
            super().require_memory(*needs)
        except SetupError as error:
            if "replay.capacity" in str(error) and replay.memmap_dir is None:
                raise SetupError(f"{error} Or keep it on disk, with replay.memmap_dir.") from None
            raise

    def _reserved_per_row(self, group: AgentGroup) -> int:
        """Frames are not among these bytes, since they are given room only when they come."""
        frames = sum(size for size, _ in _large_arrays(group.observation))
        row = decision_bytes(group) - frames + _BOOKKEEPING
        return _BYTES_PER_LINK + (row if self.replay.memmap_dir is None else 0)

    def _filled_bytes(self) -> int:
        """The least that the buffers will take. A short run may never fill them."""
        steps = (getattr(self.learner, "total_steps", None) or 0) // self.ranks
        total, groups = 0, self.env_spec.groups.values()
        for group in groups:
            everyone_acts = not (group.takes_turns or group.sides)
            decisions = steps * (group.agents if everyone_acts else len(groups) == 1)
            # If they are stacks, all but one of their frames are in the row before too.
            old = sum(size - size // count for size, count in _large_arrays(group.observation))
            row = decision_bytes(group) - old + _BOOKKEEPING
            total += min(self.replay.capacity, decisions) * row
        return total

    def _require_room_for_a_rollout(self) -> None:
        for group in self.env_spec.groups.values():
            if (decisions := super().batch_decisions(group)[0]) > self.replay.capacity:
                raise SetupError(
                    f"replay.capacity={self.replay.capacity} cannot hold one rollout of "
                    f"{decisions:,} decisions. Raise it, or lower env.num_envs or rollout.steps."
                )

    def _require_disk(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise SetupError(
                f"Cannot write in replay.memmap_dir={folder}: {error.strerror}. Name another one."
            ) from error
        if (size := self._filled_bytes()) > (free := shutil.disk_usage(folder).free):
            raise SetupError(
                f"replay.capacity={self.replay.capacity:,} needs at least {amount(size)}, and "
                f"{folder} has {amount(free)} free. Lower it, or name another replay.memmap_dir."
            )


def _large_arrays(observation: Space) -> Iterator[tuple[int, int]]:
    """The bytes and the frames of each array that is stored as frames."""
    for _, array in spaces.leaves(observation):
        if count := frame_count(array.shape, spaces.storage_dtype(array)):
            yield space_bytes(array), count
