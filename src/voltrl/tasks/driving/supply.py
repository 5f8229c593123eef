"""Which scene comes next."""

import logging
import os
from collections import deque
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.random import Generator

from voltrl.settings import SetupError
from voltrl.tasks.driving.generator import generate_scene
from voltrl.tasks.driving.reader import BadScene, read_scene
from voltrl.tasks.driving.scene import Scene
from voltrl.tasks.driving.settings import DrivingSettings

SceneKey = int | str
"""The seed of a generated scene, or the path of a file."""

_SUFFIXES = (".json", ".json.gz")
_NOCTURNES_INDEX = "valid_files.json"
_SCENES_KEPT = 64

_log = logging.getLogger(__name__)


class SceneSupply:
    """Deals files like cards, so that each comes once before any comes again.

    A file is read when it is dealt, and only the pool's and the latest few are kept.
    """

    def __init__(self, settings: DrivingSettings, random: Generator) -> None:
        self._random = random
        self._path = settings.scenes
        self._generated_share = settings.generated_share if settings.scenes else 1.0
        self._files = scene_files(Path(settings.scenes)) if settings.scenes else []
        self._deck: list[int] = []
        self._unusable: set[int] = set()
        self._pool: deque[SceneKey] = deque(maxlen=settings.scene_pool)
        self._episodes_per_scene, self._episodes = settings.episodes_per_scene, 0
        self.load = lru_cache(settings.scene_pool + _SCENES_KEPT)(_load)

    def draw(self) -> tuple[SceneKey, Scene]:
        """A new scene; or with a pool, any of its scenes."""
        if not self._pool.maxlen:
            return self._deal()
        # It is filled at once, or the first few scenes would be learned by heart.
        if len(self._pool) < self._pool.maxlen or self._episodes % self._episodes_per_scene == 0:
            self._pool.append(self._deal()[0])
            key = self._pool[-1]
        else:
            key = self._pool[self._random.integers(len(self._pool))]
        self._episodes += 1
        return key, self.load(key)

    def state_dict(self) -> dict[str, Any]:
        dealing = {"deck": list(self._deck), "files": len(self._files)}
        return dealing | {"pool": list(self._pool), "episodes": self._episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._deck = list(state["deck"]) if state["files"] == len(self._files) else []
        files = set(self._files)
        self._pool.clear()
        self._pool.extend(x for x in state.get("pool", ()) if isinstance(x, int) or x in files)
        self._episodes = state["episodes"] if self._pool else 0

    def _deal(self) -> tuple[SceneKey, Scene]:
        if self._random.random() < self._generated_share:
            seed = int(self._random.integers(2**62))
            return seed, self.load(seed)
        while True:
            self._deck = self._deck or self._random.permutation(len(self._files)).tolist()
            number = self._deck.pop()
            if number not in self._unusable:
                try:
                    return self._files[number], self.load(self._files[number])
                except BadScene as error:
                    self._set_aside(number, error)

    def _set_aside(self, number: int, error: BadScene) -> None:
        self._unusable.add(number)
        if len(self._files) == 1:
            raise SetupError(f"{error} Fetch it again, or name another scene.") from error
        if len(self._unusable) == len(self._files):
            raise SetupError(
                f"No scene in {self._path} can be used. Name another. {error}"
            ) from error
        _log.warning("Warning: %s It is skipped.", error)


def _load(key: SceneKey) -> Scene:
    return generate_scene(key) if isinstance(key, int) else read_scene(Path(key))


def scene_files(path: Path) -> list[str]:
    """The file itself, or the scene files that lie directly in the folder."""
    if path.is_file():
        return [str(path)]
    try:
        entries = [entry for entry in os.scandir(path) if not entry.is_dir()]
    except OSError as error:
        raise SetupError(
            f"Cannot open the scenes at {path}: {error.strerror}. "
            "Set env.scenes or env.eval_scenes to a scene file, or to a folder of them."
        ) from error
    files = sorted(
        entry.path
        for entry in entries
        if (name := entry.name.lower()).endswith(_SUFFIXES)
        and not name.startswith((".", _NOCTURNES_INDEX))
    )
    if not files:
        raise SetupError(
            f"{path} has no .json or .json.gz file. Name the folder that directly holds the scenes."
        )
    return files
