"""Clips of the policy as it learns."""

from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger

from voltrl.algorithms.base import Algorithm
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.recording import Recorder
from voltrl.runs.files import replacing
from voltrl.settings.run import LoggerSettings

_KEY = "eval/clip"


class Clips(Callback):
    """Writes `step-<env_steps>.gif` at an interval, and hands it to loggers that show pictures."""

    def __init__(self, folder: Path, settings: LoggerSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._recorder: Recorder | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            data = cast(Algorithm, pl_module).data
            self._recorder = Recorder(data.env, *env_seeds(data.seed, Purpose.PROBE, 0, 1))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        algorithm, settings = cast(Algorithm, pl_module), self._settings
        if self._recorder is None or not algorithm.progress.just_passed(settings.clip_every_steps):
            return
        deterministic, steps = algorithm.data.evaluation.deterministic, algorithm.progress.env_steps
        path = self._folder / f"step-{steps}.gif"
        with replacing(path, binary=True) as file:
            file.write(
                self._recorder.gif(algorithm.policy, 1, settings.clip_max_steps, deterministic)
            )
        for logger in trainer.loggers:
            _log(logger, path, steps)

    def on_fit_end(self, *_: Any) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def on_exception(self, *_: Any) -> None:
        self.on_fit_end()


def _log(logger: Logger, gif: Path, env_steps: int) -> None:
    if isinstance(logger, WandbLogger):
        from wandb import Video

        logger.experiment.log({"env_steps": env_steps, _KEY: Video(str(gif), format="gif")})
    elif isinstance(logger, TensorBoardLogger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        # `add_video` would need moviepy, only to make this same GIF.
        image = Summary.Image(encoded_image_string=gif.read_bytes())
        summary = Summary(value=[Summary.Value(tag=_KEY, image=image)])
        logger.experiment.file_writer.add_summary(summary, env_steps)
