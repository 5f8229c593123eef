"""The DataModule of the algorithms that learn from a buffer of transitions."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gymnasium import Space
from lightning.pytorch.utilities import rank_zero_only

from voltrl.collectors.supplied import CollectorMaker
from voltrl.data.base import Acting
from voltrl.data.buffered import BufferedDataModule, ReplayRollout, UserBuffers
from voltrl.data.dataset import load_dataset, require_no_state
from voltrl.data.env import Environment
from voltrl.data.goals import NoGoals, goal_rules, has_goals, observed_keys
from voltrl.data.rollouts import RolloutDataModule
from voltrl.envs import spaces
from voltrl.envs.env_spec import ACHIEVED, AGENTS, DESIRED, AgentGroup, decision_bytes, space_bytes
from voltrl.envs.making import env_blame
from voltrl.replay.datasets.buffer import RecordedBuffer
from voltrl.replay.hindsight import Hindsight
from voltrl.replay.ring import frame_count
from voltrl.replay.transitions import Part, TransitionBuffer
from voltrl.replay.user_buffers import UserTransitionBuffer
from voltrl.settings import EvalSettings, SetupError, TransitionSettings
from voltrl.settings.data import ShortRolloutSettings, WorkerSettings
from voltrl.utils.memory import Need, amount, blame, total_memory

# The bytes of a row's links to its neighbours, and of its index among the transitions.
_BYTES_PER_LINK = 32
# The bytes of a row's slot, agent and version.
_BOOKKEEPING = 24
# The settings that a buffer reads only when it is made.
_FIXED = ("capacity", "batch_size", "alpha", "memmap_dir", "buffer")
# The share of each batch that gets another goal, as in the paper of hindsight replay.
_SHARE = 0.8
_log = logging.getLogger(__name__)


class TransitionDataModule(BufferedDataModule):
    """Each batch is one rollout, which has been stored in the buffer of transitions of each group.

    Args:
        replay: the buffers, and how much is learned from them. By default, the algorithm's own.
        replay_buffer: a TorchRL buffer to use in place of voltrl's, or a dict of them by group.
        env, rollout, eval, workers, seed, backend, worker, collector: as for `RolloutDataModule`.
        dataset: recorded data to mix into every batch, as `DatasetDataModule` takes them.
    """

    settings_class, stored_as = TransitionSettings, "transitions"
    buffer_class, user_buffer_class = TransitionBuffer, UserTransitionBuffer
    replay: TransitionSettings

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
        *,
        collector: CollectorMaker | None = None,
        replay_buffer: UserBuffers | None = None,
        dataset: Any = None,
    ) -> None:
        rollout = rollout or ShortRolloutSettings()
        shared = (env, rollout, eval, workers, seed, backend, worker)
        super().__init__(replay, replay_buffer, *shared, collector=collector)
        self._has_settings, self.dataset = replay is not None, dataset
        self.hindsight: Hindsight | None = None
        self._closing = ExitStack()

    @cached_property
    def recorded(self) -> RecordedBuffer | None:
        if self.dataset is None:
            return None
        options = (self._recorded_per_batch, self.replay.memmap_dir)
        buffer = load_dataset(self.dataset, self.env_spec, *options)
        buffer.require("rewards", "episode ends")
        return buffer

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | ({"dataset": self.recorded.digest} if self.recorded else {})

    def close(self) -> None:
        super().close()
        self._closing.close()

    def attach(self, acting: Acting) -> None:
        super().attach(acting)
        if not self._has_settings:
            self._take_settings_of(acting.algo)
        is_empty = self._is_set_up and not any(self._buffers.values())
        if is_empty and self.replay.memmap_dir is not None:
            self._require_disk(Path(self.replay.memmap_dir).expanduser())

    def start(self) -> None:
        if self.recorded:
            require_no_state(self)
        self._begin_hindsight()
        super().start()
        # A collector of the user's sets the size of a rollout only as it starts.
        if not self.has_user_buffer:
            self._require_room_for_a_rollout()

    def next_batch(self) -> ReplayRollout:
        rollout, buffers = super().next_batch(), self.buffers
        for name, trajectories in rollout.groups.items():
            buffers[name].add(trajectories, rollout.restarted)
        earned = self.replay.updates_per_step * rollout.env_steps
        updates = self._updates_due(max(map(len, buffers.values())), earned)
        statistics = [rollout.groups]
        if self.hindsight and len(buffer := buffers[AGENTS]):
            # Goals and rewards are to be scaled as they are learned from.
            statistics = [{AGENTS: buffer.as_decisions(buffer.replay_buffer.draw()[0])}]
        if self.recorded:
            self.recorded.seed(self.seed, self.rank, done := self.acting.progress.env_steps)
            statistics += [] if done else [dict.fromkeys(buffers, self.recorded.overview())]
        more = {"recorded": self.recorded, "for_statistics": statistics}
        return ReplayRollout(**vars(rollout), buffers=buffers, updates=updates, **more)  # type: ignore[arg-type]

    def replay_parts(self) -> dict[str, Part]:
        return {name: x for buffer in self.buffers.values() for name, x in buffer.parts().items()}

    def _load_buffers(self, state: dict[str, Any], share: slice | None) -> None:
        self._begin_hindsight()
        for name, buffer in self.buffers.items():
            buffer.load_state_dict(state["buffers"][name], state.get("parts", {}), share)

    @property
    def _recorded_per_batch(self) -> int:
        share, size = self.replay.dataset_share, self.replay.batch_size
        if self.has_user_buffer:
            # The user's buffer keeps its own batch size, and the recorded share comes on top.
            size = next(iter(self.buffers.values())).settings.batch_size / (1 - share)
        return max(1, round(share * size))

    @property
    def _buffer_settings(self) -> TransitionSettings:
        if self.dataset is None:
            return self.replay
        return replace(
            self.replay, batch_size=max(1, self.replay.batch_size - self._recorded_per_batch)
        )

    def _begin_hindsight(self) -> None:
        replay = self.replay
        if self.hindsight or not replay.hindsight:
            return
        is_asked = replay.hindsight != "auto" or replay.compute_reward or replay.compute_terminated
        if not (is_asked or {ACHIEVED[1], DESIRED[1]} & {*observed_keys(self.env_spec)}):
            return
        try:
            self._require_goals()
            rules = goal_rules(self.env, replay, self._closing)
        except NoGoals as reason:
            if is_asked:
                raise SetupError(f"Hindsight is not possible, since {reason}.") from reason
            rank_zero_only(_log.warning)("Hindsight is off, since %s.", reason)
            self.replay = replace(replay, hindsight=0)
            return
        share = _SHARE if replay.hindsight == "auto" else replay.hindsight
        rank_zero_only(print)(f"Hindsight: {share:.0%} of each batch gets a goal that was reached.")
        self.hindsight = Hindsight(rules, share, is_optional=not is_asked)
        self.buffers[AGENTS].hindsight = self.hindsight
        if self.recorded:
            self.recorded.use_hindsight(self.hindsight)

    def _require_goals(self) -> None:
        obstacles = {
            "it needs one agent that observes an achieved_goal and a desired_goal of one shape, "
            f"and the keys are {observed_keys(self.env_spec)}": not has_goals(self.env_spec),
            "a memory would still hold the old goal. Set policy.recurrent=none": (
                self.acting.policy_settings.recurrent != "none"
            ),
            "your buffer decides what is sampled. Leave it out, or set replay.hindsight=0": (
                self.has_user_buffer or self.replay.buffer != TransitionSettings.buffer
            ),
        }
        for text in (text for text, holds in obstacles.items() if holds):
            raise NoGoals(text)

    def _take_settings_of(self, algo: Any) -> None:
        own = getattr(algo.data_settings(), "replay", None)
        if not isinstance(own, TransitionSettings):
            raise SetupError(f"This algorithm does not replay transitions. Use {algo.data}.")
        if not self._buffers:
            self.replay = own
        elif all(getattr(own, name) == getattr(self.replay, name) for name in _FIXED):
            # The user took the buffer out before the algorithm was known. It shares this object.
            vars(self.replay).update(vars(own))
        else:
            raise SetupError(
                "The replay buffer was made before the algorithm's settings for it were known. "
                f"Give the DataModule replay={type(own).__name__}()."
            )

    def _buffer_needs(self) -> list[Need]:
        replay, groups = self.replay, self.env_spec.groups.values()
        suspects = env_blame(self.env) | blame("replay.", replay, "capacity")
        in_memory = replay.memmap_dir is None
        filled = self._filled_bytes() if in_memory else 0
        if in_memory and self.replay_place == "device":
            # A device gives all its memory at once, and holds each stack of frames whole.
            filled = replay.capacity * sum(map(decision_bytes, groups))
        empty = replay.capacity * sum(self._reserved_per_row(group) for group in groups)
        # No system grants arrays that are larger than all its memory, even if they stay empty.
        if empty > total_memory():
            filled = max(filled, empty)
        advice = "Or keep it on disk, with replay.memmap_dir." if in_memory else ""
        return [
            Need(filled, suspects, self.replay_place, advice),
            Need(max(0, empty - filled), suspects, "reserved", advice),
        ]

    def _reserved_per_row(self, group: AgentGroup) -> int:
        """The bytes that a row reserves. Frames are not among them: they get room as they come."""
        frames = sum(size for size, _ in _large_arrays(group.observation))
        row = decision_bytes(group) - frames + _BOOKKEEPING
        return _BYTES_PER_LINK + (row if self.replay.memmap_dir is None else 0)

    def _filled_bytes(self) -> int:
        """The fewest bytes that the buffers will take. A short run may never fill them."""
        steps = (self.acting.total_steps or 0) // self.ranks
        total, groups = 0, self.env_spec.groups.values()
        for group in groups:
            everyone_acts = not (group.takes_turns or group.sides)
            decisions = steps * (group.agents if everyone_acts else len(groups) == 1)
            # All but one of a stack's frames are in the row before too.
            old = sum(size - size // count for size, count in _large_arrays(group.observation))
            row = decision_bytes(group) - old + _BOOKKEEPING
            total += min(self.replay.capacity, decisions) * row
        return total

    def _require_room_for_a_rollout(self) -> None:
        for group in self.env_spec.groups.values():
            decisions, _ = RolloutDataModule.batch_decisions(self, group)
            if decisions > self.replay.capacity:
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
    """The size in bytes and the number of frames of each array that is stored as frames."""
    for _, array in spaces.leaves(observation):
        if count := frame_count(array.shape, spaces.storage_dtype(array)):
            yield space_bytes(array), count
