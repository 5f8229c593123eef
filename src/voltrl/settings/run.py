"""Settings of a run as a whole: its folder, budgets, machine and logger."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from voltrl.settings.ranges import NonNegativeInt, Positive, PositiveInt, Range, Settings
from voltrl.utils.errors import SetupError
from voltrl.utils.references import MODEL_NAME


@dataclass
class LoggerSettings(Settings, prefix="logger."):
    """Where metrics go besides `metrics.csv`."""

    kind: Literal["csv", "tensorboard", "wandb"] = "csv"
    """The logger, which `logger=` chooses."""
    project: str = "voltrl"
    """The wandb project."""
    group: str | None = None
    """The wandb group; by default the name of the folder that the run's folder is in."""
    name: str | None = None
    """The wandb run's name; by default it follows the run folder's."""
    online: bool = False
    """Upload to wandb while training. Otherwise the run is kept on disk for `wandb sync`."""
    clip_every_steps: PositiveInt | None = None
    """Record an episode at this interval, into `clips/` in the run folder and to the logger."""
    clip_max_steps: PositiveInt = 500
    """The most steps in a clip."""


@dataclass
class CheckpointSettings(Settings, prefix="checkpoint."):
    """Which checkpoints a run keeps. `last.ckpt` is always among them."""

    keep_best: NonNegativeInt = 3
    """How many of the best-scoring checkpoints to keep."""
    every_seconds: Positive = 300.0
    """Refresh `last.ckpt` this often, besides before and after each evaluation."""
    numbered_every_steps: PositiveInt | None = None
    """Also keep `step-<env_steps>.ckpt` at this interval."""


@dataclass
class RegistrySettings(Settings, prefix="registry."):
    """Storing the policy as numbered versions of a named model."""

    name: str | None = None
    """The model's name. With null, nothing is stored."""
    dir: str | None = None
    """The registry's folder; by default $VOLTRL_REGISTRY, or `model_registry`."""
    every_updates: PositiveInt | None = None
    """Store a version at this interval, besides the one at the end."""
    artifacts: bool = False
    """Under `logger=wandb`, also log each version as an artifact."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is None and (self.every_updates or self.artifacts):
            raise SetupError("Versions need a model to belong to. Set registry.name.")
        if self.name is not None and not re.fullmatch(MODEL_NAME, self.name):
            raise SetupError(
                f"registry.name={self.name} cannot name a folder. Begin with a letter or a digit, "
                "and use up to 100 of those, dots, dashes and underscores."
            )


@dataclass(kw_only=True)
class RunSettings(Settings):
    """The top-level settings. A run ends at the first budget that it meets."""

    name: str | None = None
    """The folder in `lightning_logs` that holds the numbered runs; by default `<algo>-<env>`."""
    seed: Annotated[int, Range(at_least=0, at_most=2**32 - 1)] = 0
    """Seeds the weights, the environments and all sampling."""
    run_dir: str | None = None
    """The folder to start or continue a run in; null starts `lightning_logs/<name>/version_<N>`."""
    init_from: str | None = None
    """A run folder, checkpoint or `name@version` whose weights to start from."""
    total_steps: PositiveInt | None = 1_000_000
    """Budget of environment steps, over all ranks."""
    total_episodes: PositiveInt | None = None
    """Budget of training episodes, over all ranks."""
    total_updates: PositiveInt | None = None
    """Budget of updates. It is the budget of a run on a data set, where schedules end with it."""
    max_seconds: Positive | None = None
    """Budget of wall-clock time. The closing evaluation comes on top."""
    stop_at_score: float | None = None
    """Stop when an evaluation scores at least this."""
    threads: PositiveInt | Literal["auto"] = "auto"
    """The learner's CPU threads; `auto` takes the cores that its workers are not using."""
    compile: bool | Literal["auto"] = "auto"
    """Fuse each gradient step into one compiled call. `auto` does if the run repays compiling."""
    logger: LoggerSettings = field(default_factory=LoggerSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    registry: RegistrySettings = field(default_factory=RegistrySettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.registry.artifacts and self.logger.kind != "wandb":
            raise SetupError("registry.artifacts=true logs to wandb. Add logger=wandb.")


@dataclass
class MachineSettings:
    """The Trainer's arguments that `voltrl train` takes at the top level."""

    accelerator: str = "auto"
    """cpu, cuda, or `auto` for CUDA where there is one."""
    strategy: str = "auto"
    """`ddp` trains on several devices or nodes; `auto` chooses it when there are several."""
    devices: int | list[int] | str = 1
    """GPUs, or CPU processes, per node."""
    num_nodes: int = 1
    """Machines that take part."""
    precision: str | None = None
    """32-true, bf16-mixed or 16-mixed; null takes bf16 for a large network, if it can."""
