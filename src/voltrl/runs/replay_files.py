"""The files beside `last.ckpt` that hold each rank's replay buffers."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from voltrl.learning.algorithm import Algorithm
from voltrl.migrations import current_format
from voltrl.objectives.ranks import gather
from voltrl.policies.stored import read_safely
from voltrl.runs.files import replacing
from voltrl.settings import SetupError
from voltrl.utils.reading import upgraded

_log = logging.getLogger(__name__)


class ReplayFiles:
    """A rank's `replay-<env_steps>-rank<N>.pt` may list parts: `replay-part-<name>.pt`."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.parent
        self._saved_at: int | None = None
        self._current: set[str] = set()

    def save(self, trainer: Trainer, algorithm: Algorithm) -> None:
        env_steps, data = algorithm.progress.env_steps, algorithm.data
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
        if algorithm.data.replay_state() is None:
            return
        rank, ranks, env_steps = (
            trainer.global_rank,
            trainer.world_size,
            algorithm.progress.env_steps,
        )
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
            algorithm.data.load_replay_state(state, share)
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
