"""Settings of evolution strategies."""

from dataclasses import dataclass, field
from typing import Literal

from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.checks import SetupError, require_range
from voltrl.settings.envs import Arguments
from voltrl.settings.schedules import Schedule


@dataclass
class ESSettings(AlgoSettings):
    """Finite differences with delayed returns. A probe is an episode with noise on the weights."""

    module = "voltrl.ES"
    data = "voltrl.PopulationDataModule"
    family = "es"

    sigma: float = 0.02
    """The deviation of that noise."""
    batch_size: int = 40
    """Probes per update, over all ranks."""
    mirrored: bool = True
    """Play each noise twice, with opposite signs."""
    sample_actions: bool = False
    """Probes sample their actions. Otherwise the noise on the weights is all that explores."""
    synchronous: bool = False
    """Start only `batch_size` probes of each version, and let environments wait for the next."""
    max_delay: int = 10
    """A result that is more updates old than this is dropped."""
    estimator: Literal["delayed", "plain"] = "delayed"
    """`delayed` takes a probe as it lies from the present weights. `plain` takes only its noise."""
    shaping: Literal["standardize", "rank"] = "standardize"
    """Weigh probes by their standardised returns, or by their ranks."""
    top_k: int | None = None
    """Learn only from this many of the best probes, or of the pairs with the best one."""
    alive_bonus: float = 0.0
    """Taken from each step's reward when probes are compared. Reported returns stay raw."""
    optimizer: str = "dsgd"
    """`dsgd`, whose steps have a set length, or one of torch's, such as `torch.optim.Adam`."""
    optimizer_kwargs: Arguments = field(default_factory=dict)
    """Its other arguments."""
    lr: float = 0.01
    """The learning rate. Under DSGD a weight moves by 0.23 to 1 times this, as omega rises."""
    lr_schedule: Schedule = "constant"
    """Factor on `lr`: constant, linear (to 0 at `total_steps`), or [[env_steps, factor], ...]."""
    evaluation_share: float = 0.05
    """The chance that a draw is one episode without noise, which steers omega and brings states."""
    evaluation_decay: float = 0.9
    """Of the moving averages of those episodes."""
    omega_min: float = 0.0
    """Where omega starts. It rises while the return stalls, and falls while that improves."""
    omega_max: float = 1.0
    """The most that it reaches."""
    archive_size: int = 0
    """Earlier weights to be unlike. With any, omega is novelty's share of the objective."""
    novelty_states: int = 100
    """How many states two policies are compared on."""
    entropy_weight: float = 0.0
    """Weight of the probes' standardised entropy in the objective."""
    reference_states: int = 128
    """How many states of random play `policy.batch_norm` takes its statistics from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("algo.", self, "sigma", above=0)
        require_range("algo.", self, "batch_size", "reference_states", at_least=2)
        require_range("algo.", self, "novelty_states", at_least=1)
        require_range(
            "algo.", self, "max_delay", "lr", "archive_size", "entropy_weight", at_least=0
        )
        require_range("algo.", self, "alive_bonus", at_least=0)
        require_range("algo.", self, "evaluation_share", at_least=0, at_most=0.9)
        require_range("algo.", self, "evaluation_decay", "omega_max", at_least=0, at_most=1)
        require_range("algo.", self, "omega_min", at_least=0, at_most=self.omega_max)
        if self.mirrored and self.batch_size % 2:
            raise SetupError(
                f"algo.batch_size={self.batch_size} would split a mirrored pair. Make it even."
            )
        require_range("algo.", self, "top_k", at_least=2 - self.mirrored, at_most=self.draws)
        if self.archive_size == 1:
            raise SetupError("algo.archive_size=1 gives no novelty. Set it to 0, or to 2 or more.")
        if self.archive_size and not (self.evaluation_share or self.omega_min):
            raise SetupError(
                "Omega would stay at 0, so novelty would never count. "
                "Raise algo.evaluation_share or algo.omega_min."
            )

    @property
    def draws(self) -> int:
        """Noise vectors per update."""
        return self.batch_size // (1 + self.mirrored)


@dataclass
class OpenAIESSettings(ESSettings):
    """Salimans et al. (arXiv:1703.03864): whole generations, ranks and Adam."""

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
