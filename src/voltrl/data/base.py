"""The base of all DataModules. It needs no environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import LightningDataModule

from voltrl.data.progress import Progress
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.actor import NoiseCorrelation
from voltrl.policies.policy import Policy
from voltrl.settings import AlgoSettings, EvalSettings, PolicySettings, SetupError
from voltrl.utils.devices import CPU
from voltrl.utils.memory import Blame, Need

Batch = TypeVar("Batch")


@dataclass
class Acting:
    """All that a DataModule is told of the algorithm that it feeds."""

    algo: AlgoSettings
    policy_settings: PolicySettings
    progress: Progress
    total_steps: int | None
    noise_correlation: NoiseCorrelation
    policy: Policy = field(init=False)
    """The policy that is trained. It is made only after the check that it fits in memory."""

    @property
    def version(self) -> int:
        """How many updates the policy has had."""
        return self.progress.updates


class Batches(Generic[Batch]):
    """A dataloader that makes each batch when it is asked for, until `make` raises StopIteration.

    It has a length because Lightning reads one batch ahead from an iterable without one, which
    would silently make on-policy data an update old.
    """

    def __init__(self, make: Callable[[], Batch], length: int) -> None:
        self._make, self._length = make, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        with suppress(StopIteration):
            for _ in range(self._length):
                yield self._make()


class DataModule(LightningDataModule, ABC, Generic[Batch]):
    """A source of batches for one rank. A subclass writes `next_batch` and `batches_per_epoch`."""

    env_spec: EnvSpec
    """The spaces of the experience, from which voltrl's own algorithms build their policy."""
    replay_buffer: Any = None
    """The TorchRL buffer that experience rests in, if there is one."""
    steps_are_updates = False
    """Whether nothing is collected, so that curves and schedules count updates as their steps."""
    evaluates = True
    seed = 0
    expected_device = CPU
    """The learner's device, until a Trainer says which it is."""
    _acting: Acting | None = None

    @abstractmethod
    def next_batch(self) -> Batch:
        """What the next `training_step` is given."""

    @property
    @abstractmethod
    def batches_per_epoch(self) -> int: ...

    def start(self) -> None:
        """Open the source, unless it is open. Any checkpoint has been loaded by now."""

    def close(self) -> None:
        """Release whatever `start` opened."""

    def attach(self, acting: Acting) -> None:
        """Called by the algorithm after `setup`, and again whenever its settings change."""
        self._acting = acting

    @property
    def acting(self) -> Acting:
        if self._acting is None:
            raise SetupError(
                f"{type(self).__name__} acts with the policy of one of voltrl's algorithms, and "
                "has not been trained with one. For a LossAlgorithm or a LightningModule of your "
                "own, use voltrl.CollectorDataModule."
            )
        return self._acting

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def ranks(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def learner_device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else self.expected_device

    def describe(self) -> dict[str, Any]:
        """How the policy is evaluated, as plain data for its checkpoints."""
        return {"env": None, "eval": asdict(EvalSettings()), "seed": self.seed}

    def batch_decisions(self, group: AgentGroup) -> tuple[int, Blame]:
        """The fewest decisions of the group in one batch, and the settings that decide it."""
        return 0, {}

    def memory_needs(self) -> list[Need]:
        """The memory that the source holds throughout training."""
        return []

    def replay_state(self) -> dict[str, Any] | None:
        """This rank's replay, if it has any. It is too large to go into every checkpoint."""
        return None

    def replay_parts(self) -> dict[str, Callable[[], dict[str, Any]]]:
        """For each part of the replay that never changes, its unique name and what serialises it.

        A part is written once, and deleted when it is no longer listed. `load_replay_state` finds
        a reader for each part under `state["parts"]`.
        """
        return {}

    def load_replay_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        """Restore the replay, after `load_state_dict`.

        If the number of ranks has changed, each rank takes a `share` of every earlier rank's.
        """

    def train_dataloader(self) -> Batches[Batch]:
        # The source starts here, since Lightning loads a checkpoint only after `setup`.
        self.start()
        return Batches(self.next_batch, self.batches_per_epoch)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        # The algorithm moves what it needs. Replay buffers and metrics stay on the CPU.
        return batch

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips `teardown` after an exception.
        self.close()
