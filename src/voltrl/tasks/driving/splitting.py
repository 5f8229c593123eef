"""Which scene files are for training, and which for evaluation.

Scenes are told apart by what they hold, so a copy is the same scene under any name or packing.
"""

import hashlib
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TypeVar

import numpy as np

from voltrl.tasks.driving.folders import scene_files
from voltrl.tasks.driving.reader import NobodyToControl, first_coordinates, read_scene
from voltrl.tasks.driving.settings import DrivingSettings
from voltrl.utils.errors import SetupError, unreadable

HELD_OUT_SHARE = 0.1
_GZIP_RATIO = 6
# Some file systems keep times no finer, so a younger file could change and keep its stamp.
_SETTLED_SECONDS = 2

Fact = TypeVar("Fact")


def training_files(settings: DrivingSettings) -> list[str]:
    """Those of `scenes` that evaluation does not have."""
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
    """One for each scene that has a vehicle to control, in an order that no name affects."""
    assert settings.scenes
    files = scene_files(Path(settings.scenes))
    if _same_path(settings.trained_on, settings.scenes) and not (files := sorted(_held_out(files))):
        raise SetupError(
            f"{settings.scenes} has too few different scenes to hold any out for evaluation. "
            "Name others in env.eval_scenes, or evaluate on training's with env.hold_out=false."
        )
    scenes: dict[float, str] = {}
    for file in sorted(files, key=_opening):
        if (content := _content(file)) is not None:
            scenes.setdefault(content, file)
        if len(scenes) == settings.max_eval_scenes:
            break
    if not scenes:
        raise nobody_to_control(settings.scenes, "evaluation")
    return list(scenes.values())


def check_files(files: list[str], megabytes: int) -> None:
    """Refuse a damaged file. Once that much has been read whole, only the ends are looked at."""
    left = megabytes * 2**20
    for file in files:
        _opening(file)
        if left > 0:
            _content(file)
            left -= Path(file).stat().st_size * (_GZIP_RATIO if file.lower().endswith(".gz") else 1)


def nobody_to_control(path: str | None, purpose: str) -> SetupError:
    return SetupError(
        f"{path} cannot be used, because what it has for {purpose} has no controllable vehicle: "
        "each is parked, off the road, or has gone, crashed or arrived within the first second. "
        "Name other scenes."
    )


def _held_out(files: list[str]) -> set[str]:
    """A share that is chosen scene by scene, so that added files never bring a trained one into it.

    It has at least one scene, unless that would leave none for training.
    """
    draws = {file: _opening(file) for file in files}
    if len(files) > 1 and len(set(draws.values())) == 1:
        draws = {file: _content(file) or 1.0 for file in files}
    highest = max(HELD_OUT_SHARE, min(draws.values()))
    chosen = {file for file, draw in draws.items() if draw <= highest}
    return chosen if len(chosen) < len(files) else set()


def _twins(files: list[str], others: list[str]) -> set[str]:
    """The files whose scenes the others have too. Only those that begin alike are read whole."""
    ours, theirs = ({file: _opening(file) for file in each} for each in (files, others))
    shared = set(ours.values()) & set(theirs.values())
    contents = {_content(file) for file in others if theirs[file] in shared}
    return {file for file in files if ours[file] in shared and _content(file) in contents}


def _same_path(one: str | None, other: str) -> bool:
    return one is not None and Path(one).resolve() == Path(other).resolve()


def _kept_until_changed(find: Callable[[str], Fact]) -> Callable[[str], Fact]:
    """A run makes several environments in one process, and each asks about the same files."""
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


@_kept_until_changed
def _opening(file: str) -> float:
    """A digest of how the scene begins, which is quick to read."""
    return _digest(first_coordinates(Path(file)))


@_kept_until_changed
def _content(file: str) -> float | None:
    """A digest of the whole scene, or None if it has no vehicle to control."""
    try:
        found = read_scene(Path(file)).recording
    except NobodyToControl:
        return None
    # Not the headings, whose last digits depend on the file's unit.
    places = (found.origin, found.tracks[..., :2], found.roads.points["x"], found.roads.points["y"])
    return _digest(*places, found.sizes, found.goal_positions)


def _digest(*arrays: np.ndarray) -> float:
    """As a number from 0 to 1, which also serves as the scene's random draw."""
    content = b"".join(array.astype("<f8").tobytes() for array in arrays)
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) / 2**64
