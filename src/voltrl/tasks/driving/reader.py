"""Reading the scene files of Nocturne and of GPUDrive."""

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
from voltrl.tasks.driving import headings
from voltrl.tasks.driving.roads import KINDS, index_roads
from voltrl.tasks.driving.scene import SAMPLES, Recording, Scene, set_up
from voltrl.utils.reading import as_text

LARGEST_FILE_MB = 64
MOST_VEHICLES = 1024
_LARGEST_NUMBER = 1e7
_ROAD_USERS = ("vehicle", "pedestrian", "cyclist", "other", "unset")
_OTHER_ROADS = ("driveway", "unknown", "unset")
_UNIT_KEY, _UNITS = "heading_unit", ("degrees", "radians")
_POSITIONS = re.compile(rb'"position"\s*:\s*\[[^\]]*\]')
# Without the -10000 that stands wherever a vehicle is not valid.
_COORDINATE = re.compile(rb'"[xy]"\s*:\s*"?(?!-10000\b)(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)')
_FIRST_COORDINATES, _START_BYTES = 32, 2**15


class BadScene(SetupError):
    """A file that cannot be driven in. The text names it, and the cause."""


class NobodyToControl(BadScene):
    """A sound file that makes no episode, as some of Waymo's are."""


class _Flaw(Exception):
    """The cause alone."""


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
    """Those of the first few positions, sorted, and without parsing the file.

    They do not depend on its spacing or on the order of its keys. A file that looks damaged is
    refused.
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
    """None if no vehicle is there at the start; and what is in doubt about its headings."""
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
    found = headings.in_radians(tracks, courses, from_gpudrive)
    if headings.fit_neither_unit(tracks, courses):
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
