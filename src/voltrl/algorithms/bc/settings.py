"""Settings of behaviour cloning."""

from dataclasses import dataclass

from voltrl.settings import DataSettings, GradientSettings
from voltrl.settings.ranges import PositiveInt


@dataclass
class DemonstrationSettings(DataSettings):
    teacher: str = "auto"
    """Whom to clone, named as an opponent is. `auto` is the environment's own."""


@dataclass
class BCSettings(GradientSettings):
    """Behaviour cloning: make a teacher's actions likely."""

    module = "voltrl.BC"
    data = "voltrl.DemonstrationDataModule"
    data_settings = DemonstrationSettings
    family = "bc"

    lr: float = 1e-3
    max_grad_norm: float | None = 5.0
    minibatch_size: PositiveInt = 256
    """Decisions per gradient step on each rank. With memory, a step takes whole chunks."""
    chunk_length: PositiveInt = 16
    """Decisions in a row that a recurrent policy's gradient reaches back through."""
