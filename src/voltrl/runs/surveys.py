"""When a run looks at random play, and at its trained policy."""

import logging
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, Trainer

from voltrl.evaluation.players import RANDOM
from voltrl.evaluation.surveying import Effort
from voltrl.learning.algorithm import Algorithm
from voltrl.runs.folder import RunFolder
from voltrl.utils.devices import CPU

_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Surveys(Callback):
    """Surveys random play after the first epoch, and the policy at the end, for `summary.json`.

    Neither delays the first update. It must come after the callbacks that save the run.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._has_tried = folder, "random" in folder.surveys
        self._tried_at: int | None = None

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        data = algorithm.env_data
        # There the survey would take training's own instance, or a part of its device's memory.
        if not (self._has_tried or data.probed.single_instance) and data.env_device == CPU:
            self._survey_random_play(trainer, algorithm)

    def on_train_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        # A longer run affords more time, and a curriculum may have changed the task.
        has_score = self._folder.surveys.get("random", {}).get("score") is not None
        is_fresh = self._tried_at == algorithm.progress.env_steps
        if not is_fresh and (not has_score or algorithm.env_data.has_curriculum):
            self._survey_random_play(trainer, algorithm)
        steps = min(_affordable(algorithm.progress.env_steps), 3000)
        effort = Effort(steps, 2 * steps, _SECONDS, _SECONDS)
        with algorithm.without_autocast():
            self._survey("final", algorithm.policy, effort, trainer, algorithm)

    def _survey_random_play(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._has_tried = True
        self._tried_at = steps = algorithm.progress.env_steps
        # The other ranks wait meanwhile.
        seconds = min(max(algorithm.axes().get("wall_seconds", 0) / 4, 3 * _SECONDS), 300)
        effort = Effort(_affordable(steps), max(steps // 2, 20_000), _SECONDS, seconds)
        self._survey("random", RANDOM, effort, trainer, algorithm)

    def _survey(
        self, name: str, player: Any, effort: Effort, trainer: Trainer, algorithm: Algorithm
    ) -> None:
        data = algorithm.env_data
        gamma = getattr(algorithm, "gamma", getattr(algorithm.algo, "gamma", None))
        if not (trainer.is_global_zero and data.evaluates and data.evaluation.surveys):
            return
        try:
            self._folder.surveys[name] = asdict(data.survey(player, effort, gamma))
        except Exception as error:  # An environment that refuses random actions can still train.
            _log.warning("Warning: the survey of %s play is left out, after %r.", name, error)


def _affordable(trained: int) -> int:
    """A twentieth of the run's steps. A short run gives more, or its figures would be noise."""
    return min(max(trained // 20, min(trained // 4, 2000)), 10_000)
