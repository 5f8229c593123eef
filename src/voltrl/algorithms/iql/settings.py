"""Settings of IQL."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from voltrl.settings import OffPolicySettings, Range
from voltrl.settings.algorithms import FromDataset
from voltrl.settings.ranges import NonNegative


@dataclass
class IQLSettings(FromDataset, OffPolicySettings):
    """Implicit Q-learning: a better policy than the recorded one, from a data set alone."""

    module = "voltrl.IQL"
    family = "iql"
    search_space: ClassVar = OffPolicySettings.search_space | {
        "algo.expectile": [0.7, 0.8, 0.9, 0.95],
        "algo.beta": [0.5, 1.0, 3.0, 10.0],
    }

    tau: float = 0.1
    expectile: Annotated[float, Range(at_least=0.5, at_most=0.999)] = 0.9
    """A state's value is the mean of its recorded actions' at 0.5, and the best of them near 1."""
    beta: NonNegative = 3.0
    """How much more a better action is imitated: by e to this power for each standard deviation of
    the advantages. 0 is cloning.
    """
