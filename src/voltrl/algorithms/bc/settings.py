"""Settings of behaviour cloning."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from voltrl.settings import AlgoSettings, DataSettings, GradientSettings, Range
from voltrl.settings.algorithms import FromDataset
from voltrl.settings.ranges import PositiveInt
from voltrl.utils.schedules import Schedule


@dataclass
class DemonstrationSettings(DataSettings):
    teacher: str = "auto"
    """Whom to clone, named as an opponent is. `auto` is the environment's own."""


@dataclass
class BCSettings(GradientSettings):
    """Behaviour cloning: make a teacher's actions likely."""

    module = "voltrl.BC"
    data = "voltrl.DemonstrationDataModule"
    data_settings: ClassVar[type] = DemonstrationSettings
    family = "bc"
    search_space: ClassVar = GradientSettings.search_space | {
        "policy.hidden": [[64, 64], [128, 128], [256, 256], [512, 512]]
    }

    lr: float = 1e-3
    max_grad_norm: float | None = 5.0
    minibatch_size: PositiveInt = 256
    """Decisions per gradient step on each rank. With memory, a step takes whole chunks."""
    chunk_length: PositiveInt = 16
    """Decisions in a row that a recurrent policy's gradient reaches back through."""
    hold_out_every: Annotated[int, Range(at_least=2)] | None = 10
    """One in so many of a data set's episodes is not learned from, and gives the held-out loss."""

    @classmethod
    def with_dataset(cls) -> type[AlgoSettings]:
        return DatasetBCSettings if cls is BCSettings else cls


@dataclass
class DatasetBCSettings(FromDataset, BCSettings):
    """Behaviour cloning from a data set."""

    family = "bc_dataset"

    lr_schedule: Schedule = "auto"
