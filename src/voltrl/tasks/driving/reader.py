"""Reading the scene files of Nocturne and of GPUDrive.

A file's name ends in .json or .json.gz, and it may hold 64 MB of UTF-8 and 1,024 vehicles. Traffic
lights, pedestrians, cyclists and valid_files.json are ignored.

Headings are in degrees or radians, whichever makes moving vehicles point the way that they go. If
that does not settle it, a heading beyond 4 pi means degrees, and otherwise GPUDrive's key
`scenario_id` or `mark_as_expert` means radians. A file that is still ambiguous, or fits neither, is
refused until it has `"heading_unit": "degrees"` or `"radians"`.
"""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.settings import SetupError
from voltrl.tasks.driving.geometry import KINDS, index_roads
from voltrl.tasks.driving.scene import SAMPLES, Recording, Scene, set_up
from voltrl.utils.reading import as_text

LARGEST_FILE_MB = 64
MOST_VEHICLES = 1024
_LARGEST_NUMBER = 1e7
_ROAD_USERS = ("vehicle", "pedestrian", "cyclist", "other", "unset")
_OTHER_ROADS = ("driveway", "unknown", "unset")
_UNIT_KEY, _UNITS = "heading_unit", ("degrees", "radians")
_POSITIONS = re.compile(rb'"position"\s*:\s*\[[^\]]*\]')
# This skips the -10000 that stands wherever a vehicle is not valid.
_COORDINATE = re.compile(rb'"[xy]"\s*:\s*"?(?!-10000\b)(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)')
_FIRST_COORDINATES, _START_BYTES = 32, 2**15


class BadScene(SetupError):
    """A scene file that cannot be used. The message names the file and the cause."""


class NobodyToControl(BadScene):
    """A valid file without a controllable vehicle, as some of Waymo's are."""


class _Flaw(Exception):
    """What is wrong with a scene. `_blaming` adds the file's name."""


def read_scene(path: Path) -> Scene:
    with _blaming(path):
        limit = LARGEST_FILE_MB * 2**20
        if len(content := _unpacked(path, limit + 1)) > limit:
            raise _Flaw(f"it holds more than {LARGEST_FILE_MB} MB, which is the limit for a scene")
        recording, doubt = _to_recording(_parsed(as_text(content, path)))
        if recording is None or not len((scene := set_up(recording)).controllable):
            raise NobodyToControl(f"{path} cannot be used, because it has no controllable vehicle.")
        if doubt:
            raise _Flaw(doubt)
    return scene


def first_coordinates(path: Path) -> np.ndarray:
    """The sorted coordinates of a file's first few positions, found without parsing it.

    They do not depend on the file's spacing or on the order of its keys. A file that looks damaged
    is refused.
    """
    with _blaming(path):
        for size in (_START_BYTES, LARGEST_FILE_MB * 2**20):
            tracks = _POSITIONS.finditer(_unpacked(path, size))
            found = (float(x[1]) for track in tracks for x in _COORDINATE.finditer(track[0]))
            coordinates = np.sort([*islice(found, _FIRST_COORDINATES)])
            if len(coordinates) == _FIRST_COORDINATES:
                break
        if not (len(coordinates) and (_is_packed(path) or _ends_with_a_brace(path))):
            # Only reading all of it can say what is wrong, if anything is.
            with suppress(NobodyToControl):
                read_scene(path)
    return coordinates


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turn an error in reading a file into a `BadScene` that names it."""
    try:
        yield
    except (_Flaw, EOFError, zlib.error, OSError) as error:
        cause = str(error)
        if isinstance(error, EOFError | zlib.error | gzip.BadGzipFile):
            cause = f"it is cut short or is not gzip ({error})"
        elif isinstance(error, OSError):
            cause = f"it cannot be read ({error.strerror})"
        raise BadScene(f"{path} cannot be used, because {cause}. Mend or remove it.") from error


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _unpacked(path: Path, size: int) -> bytes:
    """Up to `size` bytes from the start of a file, after any decompression."""
    with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
        return file.read(size)


def _ends_with_a_brace(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 16, 0))
        return file.read().rstrip().endswith(b"}")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _Flaw(f"it is cut short or is not JSON ({error})") from error


def _to_recording(tree: Any) -> tuple[Recording | None, str]:
    """A parsed file's recording, or None if it starts empty; and any doubt about its headings."""
    objects, roads = (_entry(tree, key, list, "it") for key in ("objects", "roads"))
    spawned = {
        index: user
        for index, user in enumerate(objects)
        if _is_vehicle(user, f"object {index}") and _valid(user, f"object {index}")[0]
    }
    if not spawned:
        return None, ""
    if len(spawned) > MOST_VEHICLES:
        raise _Flaw(f"it has {len(spawned)} vehicles, and the limit is {MOST_VEHICLES}")
    vehicles = [_vehicle(user, f"object {index}") for index, user in spawned.items()]
    tracks, courses, valid, sizes, goals = map(np.array, zip(*vehicles, strict=True))
    in_radians, doubt = _unit(tree, tracks, courses)
    if not in_radians:
        tracks[..., 2] = np.radians(tracks[..., 2])
    tracks[..., 2] = (tracks[..., 2] + np.pi) % (2 * np.pi) - np.pi

    # Scenes lie kilometres from the origin, where float32 is coarse.
    origin = tracks[:, 0, :2].mean(0)
    tracks[..., :2] -= origin
    polylines = []
    for index, road in enumerate(roads):
        kind = _entry(road, "type", str, f"road {index}").strip().lower()
        if kind not in (known := (*KINDS, *_OTHER_ROADS)):
            raise _Flaw(
                f"road {index} has the type {kind[:20]!r}, and not one of {', '.join(known)}"
            )
        points = _points(_entry(road, "geometry", list, f"road {index}"), f"road {index}")
        _require_sane(points, f"road {index}")
        polylines.append((KINDS.index(kind if kind in KINDS else "other"), points - origin))
    numbers, indexed = np.array(list(spawned)), index_roads(polylines)
    return Recording(tracks, valid, sizes, goals - origin, numbers, indexed, origin), doubt


def _unit(tree: dict[str, Any], tracks: np.ndarray, courses: np.ndarray) -> tuple[bool, str]:
    """Whether headings are in radians, and why that cannot be relied on, if it cannot."""
    ask = f'the file needs a key "{_UNIT_KEY}" that is "degrees" or "radians"'
    if _UNIT_KEY in tree:
        return tree[_UNIT_KEY] == "radians", "" if tree[_UNIT_KEY] in _UNITS else ask
    from_gpudrive = "scenario_id" in tree or any("mark_as_expert" in x for x in tree["objects"])
    found = _are_radians(tracks, courses, from_gpudrive)
    if _fit_neither_unit(tracks, courses):
        return bool(found), (
            "its headings, taken anticlockwise from +x, do not point the way that its vehicles go; "
            f"if they are right, {ask}"
        )
    return bool(found), f"its motion fits headings in either unit, so {ask}" * (found is None)


def _valid(user: dict[str, Any], name: str) -> np.ndarray:
    flags = _numbers(user, "valid", (SAMPLES,), name)
    if not ((flags == 0) | (flags == 1)).all():
        raise _Flaw(f"{name} has something other than true or false under `valid`")
    return flags > 0


def _is_vehicle(user: Any, name: str) -> bool:
    kind = _entry(user, "type", str, name).strip().lower()
    if kind not in _ROAD_USERS:
        raise _Flaw(f"{name} has the type {kind[:20]!r}, and not one of {', '.join(_ROAD_USERS)}")
    return kind == "vehicle"


def _vehicle(user: dict[str, Any], name: str) -> tuple[np.ndarray, ...]:
    """A vehicle's track, the directions of its velocity, its valid flags, its size and its goal."""
    if isinstance(user.get("position"), dict):
        raise _Flaw(
            f"{name} has an old layout, with a list per axis and not an {{x, y}} per sample"
        )
    position, velocity = (
        _points(_entry(user, key, list, name), f"{name}'s {key}")
        for key in ("position", "velocity")
    )
    if not len(position) == len(velocity) == SAMPLES:
        raise _Flaw(f"{name} does not have {SAMPLES} positions and {SAMPLES} velocities")
    heading = _numbers(user, "heading", (SAMPLES,), name)
    valid = _valid(user, name)
    size = np.array([_numbers(user, key, (), name) for key in ("length", "width")])
    (goal,) = _points([_entry(user, "goalPosition", dict, name)], f"{name}'s goalPosition")
    track = np.column_stack([position, heading, np.hypot(*velocity.T)])
    track[~valid] = 0
    _require_sane(np.hstack([track.ravel(), size, goal]), name)
    if size.min() < 0 or size[0] == 0:
        raise _Flaw(f"{name} measures {size[0]:g} by {size[1]:g}")
    return track, np.arctan2(velocity[:, 1], velocity[:, 0]), valid, size, goal


def _entry(node: Any, key: str, kind: type, name: str) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get(key), kind):
        raise _Flaw(f"{name} lacks the `{key}` of a Nocturne or GPUDrive scene")
    return node[key]


def _numbers(node: dict[str, Any], key: str, shape: tuple[int, ...], name: str) -> np.ndarray:
    try:
        return np.array(node[key], float).reshape(shape)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        wanted = f"{shape[0]} values" if shape else "a number"
        raise _Flaw(f"{name} does not have {wanted} under `{key}`") from error


def _points(points: list[Any], name: str) -> np.ndarray:
    try:
        pairs = [(point["x"], point["y"]) for point in points]
        return np.array(pairs, float).reshape(len(points), 2)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise _Flaw(f"{name} has a point that is not {{x, y}} in numbers") from error


def _require_sane(numbers: np.ndarray, name: str) -> None:
    if not (np.abs(numbers) <= _LARGEST_NUMBER).all():
        raise _Flaw(f"{name} has a number that is null, NaN or beyond {_LARGEST_NUMBER:g}")


# Whether headings are in degrees or in radians, which no export says

# In metres a second. The direction of a slower velocity is mostly noise.
_SPEED_WITH_A_COURSE = 1.0
_CLEAR_LEAD, _MOST_RADIANS, _NEGLIGIBLE = 0.02, 4 * np.pi, 0.01
# Real scenes are off by at most 0.15 in their own unit, and chance gives 0.79.
_WORST_FIT, _FEWEST_FOR_A_MISFIT = 0.5, 50


def _are_radians(tracks: np.ndarray, courses: np.ndarray, from_gpudrive: bool) -> bool | None:
    """Whether the headings are in radians, or None if nothing settles it.

    The motion counts before the file's origin, since GPUDrive has written both units.
    """
    verdicts = set()
    for errors in _heading_errors(tracks, courses):
        as_radians, as_degrees = errors.mean(1) if errors.size else (0, 0)
        if abs(as_radians - as_degrees) > max(_CLEAR_LEAD, min(as_radians, as_degrees)):
            verdicts.add(bool(as_radians < as_degrees))
    if len(verdicts) == 1:
        return verdicts.pop()
    largest = np.abs(tracks[..., 2]).max()
    if largest > _MOST_RADIANS:
        return False
    if from_gpudrive:
        return True
    return False if largest < _NEGLIGIBLE else None


def _fit_neither_unit(tracks: np.ndarray, courses: np.ndarray) -> bool:
    """Whether the headings are off in both units, as a compass's clockwise ones would be."""
    _, errors = _heading_errors(tracks, courses)
    return errors.shape[1] >= _FEWEST_FOR_A_MISFIT and errors.mean(1).min() > _WORST_FIT


def _heading_errors(tracks: np.ndarray, courses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The angles [2, moving samples] between heading and course, read as radians and as degrees.

    The second array returned also allows for vehicles that reverse.
    """
    moving = tracks[..., 3] > _SPEED_WITH_A_COURSE
    readings = tracks[..., 2][moving] * np.array([[1], [np.pi / 180]])
    errors = np.abs((readings - courses[moving] + np.pi) % (2 * np.pi) - np.pi)
    return errors, np.minimum(errors, np.pi - errors)
