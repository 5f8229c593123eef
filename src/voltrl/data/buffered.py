"""The base of the DataModules that keep replay buffers."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, ClassVar, TypeAlias

from torchrl import data as torchrl

from voltrl.collectors.rollouts import Rollout
from voltrl.collectors.trajectories import Trajectories
from voltrl.data.rollouts import RolloutDataModule
from voltrl.envs.env_spec import AgentGroup
from voltrl.migrations import Kind, current_format
from voltrl.objectives.ranks import gather
from voltrl.replay.user_buffers import require_usable
from voltrl.replay.windows import TorchRLFormat
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU
from voltrl.utils.imports import import_class
from voltrl.utils.memory import Blame, Need, blame
from voltrl.utils.reading import upgraded

# The settings that describe voltrl's own buffer, and so cannot apply to one that the user brings.
_OF_THE_BUFFER = (
    *("capacity", "batch_size", "alpha", "beta", "min_priority"),
    *("recency", "memmap_dir", "buffer"),
)

UserBuffers: TypeAlias = torchrl.ReplayBuffer | dict[str, torchrl.ReplayBuffer]


@dataclass
class ReplayRollout(Rollout):
    """A rollout, with each group's buffer and the number of updates that are now due."""

    buffers: dict[str, Any]
    updates: int
    """All ranks agree on it."""
    recorded: Any = None
    """A data set's buffer, whose samples are to be mixed into every batch."""
    for_statistics: list[dict[str, Trajectories]] | None = None

    @property
    def statistics(self) -> list[dict[str, Trajectories]]:
        """The experience from which to update the normalisers. Usually it is the rollout's."""
        return [self.groups] if self.for_statistics is None else self.for_statistics


class BufferedDataModule(RolloutDataModule):
    """Keeps a replay buffer for each group, counts the updates that are owed, and saves both.

    A subclass names its classes, stores each rollout in `next_batch`, and forecasts its memory.
    """

    settings_class: ClassVar[type]
    buffer_class: ClassVar[type]
    """The base of the classes that `replay.buffer` may name."""
    user_buffer_class: ClassVar[type]
    """The subclass that works on a TorchRL buffer of the user's."""
    stored_as: ClassVar[Kind]
    has_replay_files = False
    """Whether a run folder keeps the replay in files beside its last checkpoint."""

    def __init__(self, replay: Any, replay_buffer: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not isinstance(replay, self.settings_class | None):
            raise SetupError(
                f"replay cannot be a {type(replay).__name__}. It takes a voltrl.settings."
                f"{self.settings_class.__name__}, and a TorchRL buffer goes in replay_buffer=."
            )
        self.replay: Any = self.settings_class() if replay is None else replay
        self._given = replay_buffer
        self._buffers: dict[str, Any] = {}
        self._is_set_up, self._updates_owed = False, 0.0
        self._has_loaded = False
        """Whether some of the latest checkpoint's replay has been loaded."""
        if self.has_user_buffer:
            several = isinstance(replay_buffer, Mapping)
            for buffer in replay_buffer.values() if several else [replay_buffer]:
                require_usable(buffer)
                _require_agreement(self.replay, buffer)

    @property
    def has_user_buffer(self) -> bool:
        # An empty TorchRL buffer is false.
        return self._given is not None

    @property
    def replay_buffer(self) -> Any:
        """The TorchRL buffer, or with several groups a dict of them. Ours is None until `setup`."""
        if self.has_user_buffer or not self._is_set_up:
            return self._given
        # A user's subclass of voltrl's `ReplayBuffer` may have no TorchRL buffer inside.
        found = {name: getattr(x, "replay_buffer", x) for name, x in self.buffers.items()}
        return found if len(found) > 1 else next(iter(found.values()))

    @property
    def buffers(self) -> dict[str, Any]:
        """What the learner draws each group's batches from."""
        # They are made at first use, which in a run is after the check that they fit in memory.
        if self._is_set_up and not self._buffers:
            names = enumerate(self.env_spec.groups)
            self._buffers = {name: self._make_buffer(name, number) for number, name in names}
        return self._buffers

    @property
    def warmup(self) -> int:
        """How many items must be stored before the first update. A full buffer has enough."""
        sizes = [buffer.storage.max_size for buffer in self._user_buffers().values()]
        return min([self.replay.warmup, *sizes])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._is_set_up |= stage == "fit"
        if self.has_user_buffer:
            self._require_separate_folders()

    def start(self) -> None:
        for name, buffer in self.buffers.items():
            if isinstance(getattr(buffer, "format", None), TorchRLFormat):
                buffer.format.network = self.acting.policy.networks[name]
        super().start()

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        return self.replay.batch_size, blame("replay.", self.replay, "batch_size")

    def memory_needs(self) -> list[Need]:
        return [*super().memory_needs(), *([] if self.has_user_buffer else self._buffer_needs())]

    def replay_state(self) -> dict[str, Any]:
        state = {"format": current_format(self.stored_as), "updates_owed": self._updates_owed}
        buffers = {name: buffer.state_dict() for name, buffer in self.buffers.items()}
        return state | {"buffers": buffers, "is_users": self.has_user_buffer}

    def load_replay_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        upgraded(self.stored_as, state, "The run's replay")
        if state.get("is_users", False) != self.has_user_buffer:
            raise SetupError(
                "The run had voltrl's own buffer. Leave replay_buffer out."
                if self.has_user_buffer
                else "The run had a TorchRL buffer. Give one again, as replay_buffer=."
            )
        if not self._has_loaded:
            for buffer in filter(len, self._user_buffers().values()):
                buffer.empty()
        self._has_loaded, self._updates_owed = True, state["updates_owed"]
        self._load_buffers(state, share)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.has_user_buffer and not self.has_replay_files:
            # Under a plain Trainer, nothing else would save the user's buffer.
            state["replay"] = gather(self.replay_state())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._has_loaded, saved = False, state_dict.get("replay", []) if self._is_set_up else []
        if len(saved) == self.ranks:
            self.load_replay_state(saved[self.rank])
        else:
            for state in saved:
                self.load_replay_state(state, slice(self.rank, None, self.ranks))

    @abstractmethod
    def _buffer_needs(self) -> list[Need]:
        """The memory of voltrl's own buffers."""

    @abstractmethod
    def _load_buffers(self, state: dict[str, Any], share: slice | None) -> None:
        """Restore the buffers from one rank's `replay_state`."""

    @property
    def _buffer_settings(self) -> Any:
        return self.replay

    def _updates_due(self, stored: int, earned: float) -> int:
        """The whole updates that are owed, once every rank has stored enough to begin.

        Args:
            stored: how many items this rank's fullest buffer has.
            earned: the updates that this rank's rollout earns. Each rank gets the ranks' mean.
        """
        all_stored, all_earned, owed = zip(
            *gather((stored, earned, self._updates_owed)), strict=True
        )
        total = owed[0] + fmean(all_earned) * (min(all_stored) >= self.warmup)
        # Rounded, or five times 9.6 would come to 47.
        updates, self._updates_owed = divmod(round(total, 9), 1)
        return int(updates)

    def _user_buffers(self) -> Mapping[str, torchrl.ReplayBuffer]:
        """The TorchRL buffer that the user gave for each group, if any."""
        if not self.has_user_buffer:
            return {}
        names = list(self.env_spec.groups)
        given = self._given if isinstance(self._given, Mapping) else {names[0]: self._given}
        if given.keys() != set(names) or len(set(map(id, given.values()))) < len(names):
            raise SetupError(
                "Each group of agents needs a buffer of its own. Give replay_buffer as a dict "
                f"with the keys {names}."
            )
        return given

    def _require_separate_folders(self) -> None:
        folders = [getattr(x.storage, "scratch_dir", None) for x in self._user_buffers().values()]
        node = self.trainer.node_rank if self.trainer else 0
        used = [(at, str(x)) for at, own in gather((node, folders)) for x in own if x is not None]
        if len(set(used)) < len(used):
            raise SetupError(
                "Several replay buffers would write to one scratch_dir. Give each rank's and each "
                "group's a folder of its own, or leave scratch_dir out."
            )

    def _make_buffer(self, name: str, number: int) -> Any:
        group = self.env_spec.groups[name]
        if self.has_user_buffer:
            given = self._user_buffers()[name]
            settings = replace(self.replay, batch_size=given.batch_size or self.replay.batch_size)
            return self.user_buffer_class(settings, group, given)
        kind = import_class(self.replay.buffer, self.buffer_class)
        buffer = kind(self._buffer_settings, group, hash((self.seed, self.rank, number)))
        if self.env_device != CPU:
            buffer.move_to(self.env_device)
        return buffer


def _require_agreement(settings: Any, buffer: torchrl.ReplayBuffer) -> None:
    """Refuse a setting that the user chose, and that this buffer would overrule."""
    its_own = {"capacity": buffer.storage.max_size}
    its_own["batch_size"] = buffer.batch_size or settings.batch_size
    for name in (name for name in settings.given_fields() if name in _OF_THE_BUFFER):
        if (value := getattr(settings, name)) != its_own.get(name, getattr(type(settings), name)):
            raise SetupError(
                f"replay.{name}={value} is for voltrl's own buffer, and replay_buffer= takes its "
                "place. Leave the setting out, and make your buffer as you want it."
            )
