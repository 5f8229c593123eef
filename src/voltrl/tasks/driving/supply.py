"""Which scene comes next, and which scene files are for training and which for evaluation.

Scenes are told apart by their contents, so a copy is the same scene under any name or compression.

Whether a scene is held out depends on its content too, so renaming or adding files never moves a
trained one into that share. A single scene is refused, since nothing can be held out. The same path
in both settings, or `hold_out=false`, trains on all.

Training uses every file once before it uses any again. A worker keeps its pool and 64 more. An
evaluation plays no scene twice. A run's own evaluations play one half of the scenes, the other half
scores what they chose, and `voltrl eval` plays both.
"""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from voltrl.tasks.driving.folders import scene_files
from voltrl.tasks.driving.generator import generate_scene
from voltrl.tasks.driving.reader import NobodyToControl, first_coordinates, read_scene
from voltrl.tasks.driving.scene import Scene
from voltrl.tasks.driving.settings import DrivingSettings
from voltrl.utils.errors import SetupError, unreadable

SceneKey = int | str
"""The seed of a generated scene, or the path of a file."""

_SCENES_KEPT = 64


class SceneSupply:
    """Chooses each environment's next scene.

    Training shuffles its files, and plays each once before any comes again. Evaluation goes through
    its files in order, as `BatchedEnv.rewind` describes. A file is read when its turn comes, and
    only the scenes of the pool and the latest few are kept in memory.
    """

    def __init__(
        self, settings: DrivingSettings, random: Generator, seeds: Sequence[int] = (0,)
    ) -> None:
        self._random, self._seeds = random, seeds
        self._path = settings.scenes
        self._generated_share = settings.generated_share if settings.scenes else 1.0
        listed = evaluation_files if settings.evaluating else training_files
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
        """The next scene for one environment. With `env.scene_pool`, it is one of the pool's."""
        if self.in_order:
            file = self.files[self._next[env] % len(self.files)]
            self._next[env] += self._stride
            return file, self.load(file)
        if not self._pool.maxlen:
            return self._deal()
        # The pool is filled first, or its first few scenes would be learned by heart.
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
        """A generated scene, or the next shuffled file that has a vehicle to control."""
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
        raise nobody_to_control(self._path, "training")


def _load(key: SceneKey) -> Scene:
    return generate_scene(key) if isinstance(key, int) else read_scene(Path(key))


# Splitting the files between training and evaluation

HELD_OUT_SHARE = 0.1
_GZIP_RATIO = 6
# Some file systems keep times only to this step, so a younger file could change unnoticed.
_SETTLED_SECONDS = 2

Fact = TypeVar("Fact")


def training_files(settings: DrivingSettings) -> list[str]:
    """The files of `env.scenes` that evaluation does not play."""
    assert settings.scenes
    files, others = scene_files(Path(settings.scenes)), settings.eval_scenes
    if not settings.hold_out or _same_path(others, settings.scenes):
        return files
    held_out = _twins(files, scene_files(Path(others))) if others else _held_out(files)
    if len(held_out) == len(files):
        raise SetupError(
            f"Every scene of {settings.scenes} is also in {others}, which leaves none to train on. "
            "Name other env.eval_scenes, or evaluate on training's with env.hold_out=false."
        )
    return [file for file in files if file not in held_out]


def evaluation_files(settings: DrivingSettings) -> list[str]:
    """One file for each of evaluation's usable scenes, in an order that no name affects."""
    assert settings.scenes
    files = scene_files(Path(settings.scenes))
    if _same_path(settings.trained_on, settings.scenes) and not (files := sorted(_held_out(files))):
        raise SetupError(
            f"{settings.scenes} has too few different scenes to hold any out for evaluation. "
            "Name others in env.eval_scenes, or evaluate on training's with env.hold_out=false."
        )
    scenes: dict[float, str] = {}
    for file in sorted(files, key=_opening_digest):
        if (content := _content_digest(file)) is not None:
            scenes.setdefault(content, file)
        if len(scenes) == settings.max_eval_scenes:
            break
    if not scenes:
        raise nobody_to_control(settings.scenes, "evaluation")
    return list(scenes.values())


def check_files(files: list[str], megabytes: int) -> None:
    """Refuse a damaged file. The first `megabytes` are read whole, and then only files' ends."""
    left = megabytes * 2**20
    for file in files:
        _opening_digest(file)
        if left > 0:
            _content_digest(file)
            left -= Path(file).stat().st_size * (_GZIP_RATIO if file.lower().endswith(".gz") else 1)


def nobody_to_control(path: str | None, purpose: str) -> SetupError:
    return SetupError(
        f"{path} cannot be used, because what it has for {purpose} has no controllable vehicle: "
        "each is parked, off the road, or has gone, crashed or arrived within the first second. "
        "Name other scenes."
    )


def _held_out(files: list[str]) -> set[str]:
    """The files that are set aside for evaluation.

    Each scene's own digest decides, so adding files never moves a trained scene into evaluation. At
    least one is chosen, unless that would leave none for training.
    """
    draws = {file: _opening_digest(file) for file in files}
    if len(files) > 1 and len(set(draws.values())) == 1:
        draws = {file: _content_digest(file) or 1.0 for file in files}
    highest = max(HELD_OUT_SHARE, min(draws.values()))
    chosen = {file for file, draw in draws.items() if draw <= highest}
    return chosen if len(chosen) < len(files) else set()


def _twins(files: list[str], others: list[str]) -> set[str]:
    """The files whose scenes are also among the others. Only those that begin alike are parsed."""
    ours, theirs = ({file: _opening_digest(file) for file in each} for each in (files, others))
    shared = set(ours.values()) & set(theirs.values())
    contents = {_content_digest(file) for file in others if theirs[file] in shared}
    return {file for file in files if ours[file] in shared and _content_digest(file) in contents}


def _same_path(one: str | None, other: str) -> bool:
    return one is not None and Path(one).resolve() == Path(other).resolve()


def _cached_until_changed(find: Callable[[str], Fact]) -> Callable[[str], Fact]:
    """Cache a function of a file until the file changes, since each environment asks anew."""
    known: dict[tuple[object, ...], Fact] = {}

    @wraps(find)
    def kept(file: str) -> Fact:
        try:
            now = Path(file).stat()
        except OSError as error:
            raise unreadable(file, error) from error
        stamp = (now.st_dev, now.st_ino or file, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
        if abs(time.time() - now.st_mtime) < _SETTLED_SECONDS:
            return find(file)
        if stamp not in known:
            known[stamp] = find(file)
        return known[stamp]

    return kept


@_cached_until_changed
def _opening_digest(file: str) -> float:
    """A digest of how the scene begins, which is quick to read."""
    return _digest(first_coordinates(Path(file)))


@_cached_until_changed
def _content_digest(file: str) -> float | None:
    """A digest of the whole scene, or None if it has no vehicle to control."""
    try:
        found = read_scene(Path(file)).recording
    except NobodyToControl:
        return None
    # The headings are left out, since their last digits depend on the file's unit.
    places = (found.origin, found.tracks[..., :2], found.roads.points["x"], found.roads.points["y"])
    return _digest(*places, found.sizes, found.goal_positions)


def _digest(*arrays: np.ndarray) -> float:
    """A hash of arrays as a number from 0 to 1, which also serves as a scene's random draw."""
    content = b"".join(array.astype("<f8").tobytes() for array in arrays)
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) / 2**64
