"""Settings of evolution strategies."""

import re
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.envs import Arguments
from voltrl.settings.ranges import (
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Range,
)
from voltrl.utils.errors import SetupError
from voltrl.utils.schedules import Schedule


@dataclass(kw_only=True)
class ESSettings(AlgoSettings):
    """Evolution strategies that never wait: finite differences with delayed returns."""

    module = "voltrl.ES"
    data = "voltrl.PopulationDataModule"
    family = "es"
    search_space: ClassVar = {
        "algo.sigma": [0.005, 0.01, 0.02, 0.05, 0.1],
        "algo.lr": [0.003, 0.01, 0.03, 0.1],
        "algo.batch_size": [16, 40, 80, 160],
    }

    sigma: Positive = 0.02
    """The deviation of the noise on the weights. Each such perturbation plays one episode."""
    batch_size: Annotated[int, Range(at_least=2)] = 40
    """Perturbations per update, over all ranks."""
    mirrored: bool = True
    """Play each noise twice, with opposite signs, as an antithetic pair."""
    sample_actions: bool = False
    """Sample actions. Otherwise the noise on the weights is all that explores."""
    synchronous: bool = False
    """Play only `batch_size` episodes of each version, and let environments wait for the next."""
    max_delay: NonNegativeInt = 10
    """A result that is more updates old than this is dropped."""
    estimator: Literal["delayed", "plain"] = "delayed"
    """`delayed` measures a perturbation from the present weights. `plain` takes only its noise."""
    shaping: Literal["standardize", "rank"] = "standardize"
    """Weigh perturbations by their standardised returns, or by their ranks."""
    top_k: int | None = None
    """Learn only from this many of the best perturbations, or of the pairs with the best one."""
    alive_bonus: NonNegative = 0.0
    """Taken from each step's reward when episodes are compared. Reported returns stay raw."""
    optimizer: str = "dsgd"
    """`dsgd`, whose steps have a set length, or one of torch's, such as `torch.optim.Adam`."""
    optimizer_kwargs: Arguments = field(default_factory=dict)
    """The optimiser's other arguments."""
    lr: NonNegative = 0.01
    """The learning rate. Under DSGD a weight moves by up to this, and less while omega is low."""
    lr_schedule: Schedule = "constant"
    """Factor on `lr`: constant, linear (to 0 at `total_steps`), or [[env_steps, factor], ...]."""
    evaluation_share: Annotated[float, Range(at_least=0, at_most=0.9)] = 0.05
    """The chance that a draw is one episode without noise, which steers omega and brings states."""
    evaluation_decay: Fraction = 0.9
    """The decay of the moving averages of the episodes without noise."""
    omega_min: float = 0.0
    """Where omega starts. It rises while the return stalls, and falls while that improves."""
    omega_max: Fraction = 1.0
    """The highest omega."""
    archive_size: NonNegativeInt = 0
    """The earlier policies that novelty is measured from. Omega is novelty's share of fitness."""
    novelty_states: PositiveInt = 100
    """How many states two policies are compared on."""
    entropy_weight: NonNegative = 0.0
    """Weight of the perturbations' standardised entropy in the objective."""
    reference_states: Annotated[int, Range(at_least=2)] = 128
    """How many states of random play `policy.batch_norm` takes its statistics from."""
    sample_evaluations: bool = False
    """Sample actions in the episodes without noise too."""
    omega_window: PositiveInt = 20
    """The updates over which the noiseless return is averaged, to judge whether it has improved."""
    omega_improvement: Annotated[float, Range(at_least=1)] = 1.035
    """The return has improved if it is this many times its mean over `omega_window`."""
    omega_fall: Fraction = 1 / 25
    """What omega loses in an update in which the return has improved."""
    omega_rise: Fraction = 1 / 75
    """What omega gains in any other update."""
    shortest_step: Fraction = 0.23
    """Under DSGD, the factor on `lr` at `omega_min`. At `omega_max` it is 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(at_least=0, at_most=self.omega_max).require("algo.omega_min", self.omega_min)
        if self.mirrored and self.batch_size % 2:
            raise SetupError(
                f"algo.batch_size={self.batch_size} would split a mirrored pair. Make it even."
            )
        Range(at_least=2 - self.mirrored, at_most=self.draws).require("algo.top_k", self.top_k)
        if self.archive_size == 1:
            raise SetupError("algo.archive_size=1 gives no novelty. Set it to 0, or to 2 or more.")
        if self.archive_size and not (self.evaluation_share or self.omega_min):
            raise SetupError(
                "Omega would stay at 0, so novelty would never count. "
                "Raise algo.evaluation_share or algo.omega_min."
            )

    def user_code(self) -> list[str]:
        return (
            [] if re.fullmatch(r"dsgd|torch\.optim\.[A-Z]\w+", self.optimizer) else [self.optimizer]
        )

    @property
    def draws(self) -> int:
        """Noise vectors per update."""
        return self.batch_size // (1 + self.mirrored)


@dataclass(kw_only=True)
class DFDSettings(ESSettings):
    """Delayed finite differences as their authors ran them: unpaired, and with sampled actions.

    Unlike the paper's network, this one has a deviation that does not depend on the state, no tanh
    on its means, and no batch norm for options. Its normaliser reads every step, not 1% of them.
    """

    family = "dfd"

    mirrored: bool = False
    sample_actions: bool = True
    sample_evaluations: bool = True
    evaluation_decay: Fraction = 0.99


@dataclass
class OpenAIESSettings(ESSettings):
    """Evolution strategies in whole generations, with ranks and Adam (arXiv:1703.03864)."""

    family = "openai_es"

    synchronous: bool = True
    estimator: Literal["delayed", "plain"] = "plain"
    shaping: Literal["standardize", "rank"] = "rank"
    optimizer: str = "torch.optim.Adam"
    evaluation_share: float = 0.0


@dataclass
class ARSSettings(ESSettings):
    """Augmented random search (arXiv:1803.07055). The paper's step size is half of `lr`."""

    family = "ars"

    sigma: float = 0.025
    batch_size: int = 16
    top_k: int | None = 4
    synchronous: bool = True
    estimator: Literal["delayed", "plain"] = "plain"
    optimizer: str = "torch.optim.SGD"
    lr: float = 0.02
    evaluation_share: float = 0.0
