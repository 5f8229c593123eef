"""Which scene comes next."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.random import Generator

from voltrl.tasks.driving import splitting
from voltrl.tasks.driving.generator import generate_scene
from voltrl.tasks.driving.reader import NobodyToControl, read_scene
from voltrl.tasks.driving.scene import Scene
from voltrl.tasks.driving.settings import DrivingSettings

SceneKey = int | str
"""The seed of a generated scene, or the path of a file."""

_SCENES_KEPT = 64


class SceneSupply:
    """Training deals files like cards, so that each comes once before any comes again.

    Evaluation goes through its files in order, as `BatchedEnv.rewind` says for these `seeds`.
    A file is read when its turn comes, and only the pool's and the latest few are kept.
    """

    def __init__(
        self, settings: DrivingSettings, random: Generator, seeds: Sequence[int] = (0,)
    ) -> None:
        self._random, self._seeds = random, seeds
        self._path = settings.scenes
        self._generated_share = settings.generated_share if settings.scenes else 1.0
        listed = splitting.evaluation_files if settings.evaluating else splitting.training_files
        self.files = listed(settings) if settings.scenes else []
        self.in_order = settings.evaluating and bool(self.files)
        self._deck: list[int] = []
        self._empty: set[int] = set()
        """The files that have turned out to have no vehicle to control."""
        self._pool: deque[SceneKey] = deque(maxlen=settings.scene_pool)
        self._episodes_per_scene, self._episodes = settings.episodes_per_scene, 0
        self.load = lru_cache(settings.scene_pool + _SCENES_KEPT)(_load)
        self.rewind(len(seeds))

    def rewind(self, total_envs: int) -> None:
        self._next, self._stride = list(self._seeds), total_envs

    def draw(self, env: int = 0) -> tuple[SceneKey, Scene]:
        """A new scene for the environment with that number; or with a pool, any of its scenes."""
        if self.in_order:
            file = self.files[self._next[env] % len(self.files)]
            self._next[env] += self._stride
            return file, self.load(file)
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
        dealing = {"deck": list(self._deck), "files": len(self.files)}
        return dealing | {"pool": list(self._pool), "episodes": self._episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._deck = list(state["deck"]) if state["files"] == len(self.files) else []
        files = set(self.files)
        self._pool.clear()
        self._pool.extend(x for x in state.get("pool", ()) if isinstance(x, int) or x in files)
        self._episodes = state["episodes"] if self._pool else 0

    def _deal(self) -> tuple[SceneKey, Scene]:
        if self._random.random() < self._generated_share:
            seed = int(self._random.integers(2**62))
            return seed, self.load(seed)
        while len(self._empty) < len(self.files):
            self._deck = self._deck or self._random.permutation(len(self.files)).tolist()
            number = self._deck.pop()
            if number not in self._empty:
                try:
                    return self.files[number], self.load(self.files[number])
                except NobodyToControl:
                    self._empty.add(number)
        raise splitting.nobody_to_control(self._path, "training")


def _load(key: SceneKey) -> Scene:
    return generate_scene(key) if isinstance(key, int) else read_scene(Path(key))
