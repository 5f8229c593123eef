"""What a run records as it goes: `metrics.csv`, TensorBoard, wandb, clips and its summary."""

import csv
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.recording import Recorder
from voltrl.learning.algorithm import Algorithm
from voltrl.runs.budget import Budget
from voltrl.runs.files import replacing
from voltrl.runs.folder import RunFolder
from voltrl.runs.interruption import SaveOnSignal
from voltrl.settings.run import LoggerSettings
from voltrl.utils.errors import Diverged, SetupError, missing_extra
from voltrl.utils.reading import read_text

_CLIP_KEY = "eval/clip"


class MetricsFile(Logger):
    """Appends to `metrics.csv`. Lightning's CSV logger would erase it when a run is continued."""

    name, version = "metrics", ""

    def __init__(self, folder: Path, axes: Callable[[], dict[str, float]] = dict) -> None:
        super().__init__()
        self._axes = axes
        self.rows = 0
        """The number of valid rows. Any more in the file are from updates that were not saved."""
        self.folder = folder
        self._columns: list[str] = []

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def _path(self) -> Path:
        return self.folder / "metrics.csv"

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The settings are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Some of Lightning's callbacks write straight to the loggers.
        metrics = self._axes() | {
            name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()
        }
        if not metrics.keys() <= set(self._columns):
            self.rewrite(list(metrics))
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(metrics)
        self.rows += 1

    @rank_zero_only
    def sync(self) -> None:
        """Flush the rows to the disk, before a checkpoint that counts them is written."""
        with self._path.open("a") as file:
            os.fsync(file.fileno())

    @rank_zero_only
    def rewrite(self, names: Sequence[str] = ()) -> None:
        """Cut the file to its valid rows, and widen it to hold these columns too."""
        columns, rows = ["env_steps"], []
        if self._path.exists():
            reader = csv.DictReader(StringIO(read_text(self._path)))
            rows = list(islice(reader, self.rows))
            columns += reader.fieldnames or []
        self._columns, self.rows = list(dict.fromkeys([*columns, *names])), len(rows)
        with replacing(self._path) as file:
            writer = csv.DictWriter(file, self._columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)


class WandbSteps(WandbLogger):
    """A wandb logger that plots every metric against `env_steps`."""

    def log_hyperparams(self, params: Any) -> None:
        super().log_hyperparams(params)
        self.experiment.define_metric("*", step_metric="env_steps")

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics)


def make_loggers(
    settings: LoggerSettings, folder: Path, run_id: str, env_steps: int
) -> list[Logger]:
    """The loggers besides `MetricsFile`, for a run that starts from `env_steps`."""
    if settings.kind != "tensorboard":
        return [_wandb(settings, folder.resolve(), run_id)] if settings.kind == "wandb" else []
    if find_spec("tensorboard") is None:
        raise missing_extra("logger=tensorboard", "tensorboard")
    options: dict[str, Any] = {"default_hp_metric": False, "purge_step": env_steps + 1}
    return [TensorBoardLogger(folder, "tensorboard", "", **options)]


def _wandb(settings: LoggerSettings, folder: Path, run_id: str) -> WandbLogger:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # WANDB_MODE, and the run that a sweep's agent has prepared, come before our defaults.
    mode = "online" if settings.online or "WANDB_SWEEP_ID" in os.environ else "offline"
    return WandbSteps(
        name=settings.name or f"{folder.parent.name}/{folder.name}",
        save_dir=folder,
        project=settings.project,
        group=settings.group or folder.parent.name,
        id=os.environ.get("WANDB_RUN_ID", run_id),
        mode=os.environ.get("WANDB_MODE", mode),
    )


@contextmanager
def finishing_wandb(loggers: Sequence[Logger]) -> Iterator[None]:
    """Close wandb's run afterwards. Lightning leaves it open for the next logger to write into."""
    if not any(isinstance(logger, WandbSteps) for logger in loggers):
        yield
        return
    import wandb

    # A wandb run that the program opened itself is left for the program to finish.
    before, status = wandb.run, 1
    try:
        yield
        status = 0
    finally:
        if wandb.run is not before:
            wandb.finish(status)


class Clips(Callback):
    """Writes `step-<env_steps>.gif` at an interval, and hands it to loggers that show pictures."""

    def __init__(self, folder: Path, settings: LoggerSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._recorder: Recorder | None = None

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        if algorithm.env_data.probed.single_instance:
            raise SetupError("Clips need an instance of their own. Drop logger.clip_every_steps.")
        if trainer.is_global_zero:
            data = algorithm.env_data
            self._recorder = Recorder(data.env, *env_seeds(data.seed, Purpose.PROBE, 0, 1))

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        settings = self._settings
        if self._recorder is None or not algorithm.progress.just_passed(settings.clip_every_steps):
            return
        deterministic, steps = (
            algorithm.env_data.evaluation.deterministic,
            algorithm.progress.env_steps,
        )
        path = self._folder / f"step-{steps}.gif"
        gif = self._recorder.gif(algorithm.policy, 1, settings.clip_max_steps, deterministic)
        with replacing(path, binary=True) as file:
            file.write(gif)
        for logger in trainer.loggers:
            _log_clip(logger, path, steps)

    def on_fit_end(self, *_: Any) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def on_exception(self, *_: Any) -> None:
        self.on_fit_end()


def _log_clip(logger: Logger, gif: Path, env_steps: int) -> None:
    if isinstance(logger, WandbLogger):
        from wandb import Video

        logger.experiment.log({"env_steps": env_steps, _CLIP_KEY: Video(str(gif), format="gif")})
    elif isinstance(logger, TensorBoardLogger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        # `add_video` would need moviepy, only to make this same GIF.
        image = Summary.Image(encoded_image_string=gif.read_bytes())
        summary = Summary(value=[Summary.Value(tag=_CLIP_KEY, image=image)])
        logger.experiment.file_writer.add_summary(summary, env_steps)


class RunSummary(Callback):
    """Writes `config.yaml` and `summary.json` once the settings have proved workable, and keeps
    `metrics.csv` in step with the checkpoints.

    While the run goes on its status is `interrupted`, which is what it will be if it is killed.
    """

    def __init__(
        self, folder: RunFolder, budget: Budget, metrics: MetricsFile, signals: SaveOnSignal
    ) -> None:
        self._folder, self._budget, self._metrics, self._signals = folder, budget, metrics, signals
        self._started = self._diverged = False

    def setup(self, trainer: Trainer, algorithm: Algorithm, stage: str) -> None:
        # A rank that an outside launcher has started cannot know a new folder's number.
        self._folder.path = trainer.strategy.broadcast(self._folder.path)
        self._metrics.folder = self._folder.path

    def on_train_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # A folder needs a summary to count as a run, and its format must not run ahead of the rest.
        if not self._folder.summary:
            self._summarize(trainer, "interrupted", starting=True)
        if trainer.is_global_zero:
            self._folder.write_config()
        self._summarize(trainer, "interrupted", starting=True)
        self._metrics.rewrite()
        for logger in trainer.loggers:
            # The config goes under a key of its own, since a wandb sweep overwrites its own keys.
            logger.log_hyperparams({"config": self._folder.config})

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._summarize(trainer, "interrupted")

    def on_fit_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._summarize(trainer, "finished")

    def on_exception(
        self, trainer: Trainer, algorithm: Algorithm, exception: BaseException
    ) -> None:
        asked = self._signals.received or isinstance(exception, KeyboardInterrupt)
        self._diverged = isinstance(exception, Diverged)
        # The disk may be full, and the other callbacks still have to hear of this.
        with suppress(OSError):
            self._summarize(trainer, "interrupted" if asked else "failed")

    def state_dict(self) -> dict[str, Any]:
        self._metrics.sync()
        return {"rows": self._metrics.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._metrics.rows = state_dict["rows"]

    def _summarize(self, trainer: Trainer, status: str, starting: bool = False) -> None:
        if trainer.is_global_zero and (starting or self._started):
            algorithm = cast(Algorithm, trainer.lightning_module)
            progress, label = algorithm.progress, algorithm.policy.env_spec.label
            self._folder.write_summary(
                status,
                env_steps=progress.env_steps,
                episodes=progress.episodes,
                updates=progress.updates,
                wall_seconds=self._budget.seconds,
                eval_score=progress.eval_score,
                eval_env_steps=progress.eval_env_steps,
                stopped_by=self._budget.stopped_by,
                device=device_name(trainer),
                precision=trainer.precision,
                **({"label": label} if label else {}),
                **({"diverged": True} if self._diverged else {}),
            )
            self._started = True


def device_name(trainer: Trainer) -> str:
    """Such as `cpu`, or `2 x cuda (NVIDIA H100)`."""
    device, ranks = trainer.strategy.root_device, trainer.world_size
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"{ranks} x " * (ranks > 1) + device.type + model
