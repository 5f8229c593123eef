"""Which checkpoints and replay files a run writes, and when."""

import glob
import logging
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from threading import Lock
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from voltrl.collectors.opponents import snapshot
from voltrl.collectors.workers.pool import WorkersLost
from voltrl.data.buffered import BufferedDataModule
from voltrl.data.progress import Progress
from voltrl.learning.algorithm import Algorithm
from voltrl.migrations import current_format
from voltrl.objectives.ranks import gather
from voltrl.policies.stored import policy_weights, read_checkpoint, read_safely
from voltrl.runs.files import replacing
from voltrl.settings import SetupError
from voltrl.settings.run import CheckpointSettings
from voltrl.utils.reading import upgraded

GRACE_SECONDS = 10.0
"""How long a run has to save after a stop signal."""

_log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint atomically.

    Lightning's own drafts it in the system's temporary folder, which may be on another disk.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        with replacing(Path(path), binary=True) as file:
            torch.save(checkpoint, file)


class LatestCheckpoint(Callback):
    """Keeps `last.ckpt` fresh, with any replay buffers, and writes the numbered checkpoints.

    `ModelCheckpoint` cannot: under manual optimisation it ignores its time interval, and it moves
    its `last.ckpt` only when the score is among the best.

    It also saves before whatever may outlast a signal's grace: an evaluation, or a slow update.
    """

    def __init__(self, path: Path, settings: CheckpointSettings) -> None:
        self.saving = Lock()
        self.saved: Progress | None = None
        """How far the run is in `last.ckpt`."""
        self.is_due = False
        """Set to have the run saved after the present update."""
        self._path = path
        self._settings = settings
        self._replay_files = ReplayFiles(path)
        self._saved_at = self._updated_at = time.monotonic()

    def save_if_changed(self, trainer: Trainer) -> None:
        progress = cast(Algorithm, trainer.lightning_module).progress
        if progress.env_steps and (
            self.saved is None or _position(self.saved) != _position(progress)
        ):
            self._save(trainer)

    def on_fit_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        if isinstance(data := algorithm.env_data, BufferedDataModule):
            data.has_replay_files = True
        if trainer.ckpt_path is None:
            return
        self.saved = replace(algorithm.progress)
        self._replay_files.load(trainer, algorithm)

    def on_train_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._updated_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Algorithm, *_: Any) -> None:
        progress, now = algorithm.progress, time.monotonic()
        slow = now - self._updated_at > GRACE_SECONDS / 2
        due = slow or self.is_due or now - self._saved_at >= self._settings.every_seconds
        if progress.just_passed(self._settings.numbered_every_steps):
            numbered = self._path.with_name(f"step-{progress.env_steps}.ckpt")
            trainer.save_checkpoint(numbered, weights_only=False)
        if not saves_soon(trainer) and trainer.strategy.reduce_boolean_decision(due, all=False):
            self._save(trainer)
        self._updated_at = time.monotonic()

    def on_validation_start(self, trainer: Trainer, algorithm: Algorithm) -> None:
        if not trainer.sanity_checking:
            self.save_if_changed(trainer)

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._save(trainer)
        self._updated_at = time.monotonic()

    def on_train_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self.save_if_changed(trainer)

    def on_exception(
        self, trainer: Trainer, algorithm: Algorithm, exception: BaseException
    ) -> None:
        if isinstance(exception, WorkersLost) and trainer.world_size == 1:
            try:
                self.save_if_changed(trainer)
            except Exception as error:  # Raising would keep the other workers from being closed.
                _log.warning("Warning: the run could not be saved: %s", error)

    def _save(self, trainer: Trainer) -> None:
        algorithm = cast(Algorithm, trainer.lightning_module)
        with self.saving:
            # Replay goes first, under new names, so whichever `last.ckpt` survives has its files.
            self._replay_files.save(trainer, algorithm)
            trainer.save_checkpoint(self._path, weights_only=False)
        if trainer.is_global_zero:
            self._replay_files.remove_older()
        self.saved, self._saved_at = replace(algorithm.progress), time.monotonic()
        self.is_due = False


def saves_soon(trainer: Trainer) -> bool:
    """Whether an evaluation or the epoch's end follows. A run saved just here would skip that."""
    return trainer.is_last_batch or trainer.should_stop or trainer.val_check_batch == 1


def _position(progress: Progress) -> tuple[object, ...]:
    return progress.env_steps, progress.updates, progress.eval_env_steps, repr(progress.eval_score)


class BestCheckpoints(ModelCheckpoint):
    """Keeps the best checkpoints as `best-<env_steps>.ckpt`, and adds their scores at the end.

    The evaluations that chose them were partly lucky, so each score comes from new episodes.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        super().__init__(
            folder,
            monitor="eval/score",
            mode="max",
            save_top_k=keep,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )
        self._candidates = 0
        """How many evaluations there have been to choose from."""

    def on_validation_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self.filename = f"best-{algorithm.progress.env_steps}"
        self._candidates += 1
        super().on_validation_end(trainer, algorithm)

    def offer(self, candidate: Path, progress: Progress) -> None:
        """Rank a checkpoint that was saved before its weights had the latest score."""
        self._candidates += 1
        score, kept = cast(float, progress.eval_score), self.best_k_models
        if not self.save_top_k or (len(kept) == self.save_top_k and not score > self.kth_value):
            return
        checkpoint = read_safely(candidate, "")
        scored = {"eval_score": score, "eval_env_steps": progress.eval_env_steps}
        checkpoint["voltrl"]["progress"] |= scored
        _write(path := Path(str(self.dirpath), f"best-{progress.eval_env_steps}.ckpt"), checkpoint)
        if len(kept) == self.save_top_k:
            del kept[self.kth_best_model_path]
            Path(self.kth_best_model_path).unlink(missing_ok=True)
        kept[str(path)] = torch.tensor(score, dtype=torch.float64).nan_to_num(-math.inf)
        ranked = sorted(kept, key=lambda name: -float(kept[name]))
        self.best_model_path, self.best_model_score = ranked[0], kept[ranked[0]]
        self.kth_best_model_path, self.kth_value = ranked[-1], kept[ranked[-1]]

    def on_train_end(self, trainer: Trainer, algorithm: Algorithm) -> None:
        super().on_train_end(trainer, algorithm)
        # Until all places are taken, every evaluation is kept, and none was chosen over another.
        chosen = (
            len(self.best_k_models) == self.save_top_k
            or len(self.best_k_models) != self._candidates
        )
        for path, ranked_by in self.best_k_models.items():
            if trainer.strategy.broadcast(Path(path).exists()):
                score = _fresh_score(trainer, algorithm, path) if chosen else float(ranked_by)
                if trainer.is_global_zero:
                    name = f"{_unscored(path)}-score={score:.4g}.ckpt"
                    Path(path).replace(Path(path).with_name(name))
        self.load_state_dict(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"candidates": self._candidates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Find the stored names in this folder, since a run may have been moved or have ended."""

        def here(stored: str) -> str:
            folder, name = Path(str(self.dirpath)), _unscored(stored)
            scored = folder.glob(f"{glob.escape(name)}-score=*.ckpt")
            return stored and str(next(scored, folder / f"{name}.ckpt"))

        paths = {key: here(value) for key, value in state_dict.items() if key.endswith("_path")}
        best = {here(path): score for path, score in state_dict["best_k_models"].items()}
        moved = {**paths, "best_k_models": best, "dirpath": self.dirpath}
        super().load_state_dict(state_dict | moved)
        self._candidates = state_dict["candidates"]


def _unscored(path: str) -> str:
    # Windows' paths take either separator.
    return PureWindowsPath(path).stem.partition("-score=")[0]


def _fresh_score(trainer: Trainer, algorithm: Algorithm, path: str) -> float:
    progress = algorithm.progress
    if progress.confirmed_score is not None and _unscored(path) == f"best-{progress.env_steps}":
        # The run has stopped on these weights, and has just scored them on new episodes.
        return cast(float, progress.eval_score)
    # Other machines may not see the first rank's folder.
    weights = policy_weights(read_checkpoint(path)) if trainer.is_global_zero else {}
    latest = snapshot(algorithm.policy)
    algorithm.policy.load_state_dict(trainer.strategy.broadcast(weights))
    try:
        return algorithm.evaluate_afresh()["score"]
    finally:
        algorithm.policy.load_state_dict(latest)


class ReplayFiles:
    """The files beside `last.ckpt` that hold each rank's replay buffers.

    A rank's `replay-<env_steps>-rank<N>.pt` may list parts, each a `replay-part-<name>.pt`.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.parent
        self._saved_at: int | None = None
        self._current: set[str] = set()

    def save(self, trainer: Trainer, algorithm: Algorithm) -> None:
        env_steps, data = algorithm.progress.env_steps, algorithm.env_data
        if self._saved_at != env_steps and (state := data.replay_state()) is not None:
            if self._saved_at is None:
                # Only the first rank is sure to know a new folder's number.
                self._folder = trainer.strategy.broadcast(self._folder)
            parts, own = data.replay_parts(), self._own(env_steps, trainer.global_rank)
            for name, make in parts.items():
                if not self._part(name).exists():
                    _write(
                        self._part(name), {"format": current_format("replay part"), "part": make()}
                    )
            _write(own, {**state, "parts": [*parts]} if parts else state)
            names = [path.name for path in (own, *map(self._part, parts))]
            # This also holds the first rank back until all the files are whole.
            self._current = {name for each in gather(names) for name in each}
        self._saved_at = env_steps

    def remove_older(self) -> None:
        for pattern in (self._own("*", "*"), self._part("*")):
            for path in self._folder.glob(pattern.name):
                if path.name not in self._current:
                    path.unlink()

    def load(self, trainer: Trainer, algorithm: Algorithm) -> None:
        if algorithm.env_data.replay_state() is None:
            return
        rank, ranks = trainer.global_rank, trainer.world_size
        env_steps = algorithm.progress.env_steps
        files = sorted(self._folder.glob(self._own(env_steps, "*").name))
        share: slice | None = slice(rank, None, ranks)
        if len(files) == ranks and self._own(env_steps, rank) in files:
            files, share = [self._own(env_steps, rank)], None
        for path in files:
            state = read_safely(path, "Delete it to go on.")
            fix = f"To go on without that replay, delete {path}."
            parts = {name: self._part(name) for name in state.get("parts", ())}
            if missing := [part for part in parts.values() if not part.exists()]:
                raise SetupError(f"{missing[0]} is gone. Restore it. {fix}")
            if parts:
                state["parts"] = {name: partial(_read_part, x, fix) for name, x in parts.items()}
            algorithm.env_data.load_replay_state(state, share)
        if not files and trainer.is_global_zero:
            _log.warning("Replay starts empty, since its file is not beside %s.", self._checkpoint)

    def _own(self, env_steps: int | str, rank: int | str) -> Path:
        return self._folder / f"replay-{env_steps}-rank{rank}.pt"

    def _part(self, name: str) -> Path:
        return self._folder / f"replay-part-{name}.pt"


def _read_part(path: Path, fix: str) -> dict[str, Any]:
    return upgraded("replay part", read_safely(path, fix), path)["part"]


def _write(path: Path, state: dict[str, Any]) -> None:
    with replacing(path, binary=True) as file:
        torch.save(state, file)
