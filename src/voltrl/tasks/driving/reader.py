"""Reading the scene files of Nocturne and of GPUDrive."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.settings import SetupError
from voltrl.tasks.driving.roads import KINDS, index_roads
from voltrl.tasks.driving.scene import SAMPLES, Recording, Scene, set_up

LARGEST_FILE_MB = 64
MOST_VEHICLES = 1024
_LARGEST_NUMBER = 1e7
# In metres a second. The direction of a slower velocity is mostly noise.
_SPEED_WITH_A_COURSE = 1.0
_CLEAR_LEAD, _MOST_RADIANS = 0.02, 4 * np.pi
_ROAD_USERS = ("vehicle", "pedestrian", "cyclist", "other", "unset")


class BadScene(SetupError):
    """A file that cannot be driven in. The text names it, and the cause."""


class _Flaw(Exception):
    """The cause alone."""


def read_scene(path: Path) -> Scene:
    try:
        scene = set_up(_to_recording(_parse(path)))
        if not len(scene.controllable):
            raise _Flaw(
                "it has no controllable vehicle: each is parked, off the road, or has gone, "
                "crashed or arrived within the first second"
            )
    except _Flaw as flaw:
        raise BadScene(f"{path} cannot be used, because {flaw}.") from flaw
    return scene


def _parse(path: Path) -> Any:
    limit = LARGEST_FILE_MB * 2**20
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise _Flaw(f"it holds more than {LARGEST_FILE_MB} MB, which is the limit for a scene")
        return json.loads(content)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _Flaw(f"it is cut short or is not gzip ({error})") from error
    except OSError as error:
        raise _Flaw(f"it cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise _Flaw(
            "it is not UTF-8 text; save it as UTF-8, or end a gzip's name in .gz"
        ) from error
    except (ValueError, RecursionError) as error:
        raise _Flaw(f"it is cut short or is not JSON ({error})") from error


def _to_recording(tree: Any) -> Recording:
    objects, roads = (_entry(tree, key, list, "it") for key in ("objects", "roads"))
    spawned = {
        index: user
        for index, user in enumerate(objects)
        if _is_vehicle(user, f"object {index}")
        and _numbers(user, "valid", (SAMPLES,), f"object {index}")[0]
    }
    if not spawned:
        raise _Flaw("it has no controllable vehicle: there is none at its first sample")
    if len(spawned) > MOST_VEHICLES:
        raise _Flaw(f"it has {len(spawned)} vehicles, and the limit is {MOST_VEHICLES}")
    vehicles = [_vehicle(user, f"object {index}") for index, user in spawned.items()]
    tracks, courses, valid, sizes, goals = map(np.array, zip(*vehicles, strict=True))
    from_gpudrive = "scenario_id" in tree or any("mark_as_expert" in user for user in objects)
    if not _in_radians(tracks, courses, usually=from_gpudrive):
        tracks[..., 2] = np.radians(tracks[..., 2])
    tracks[..., 2] = (tracks[..., 2] + np.pi) % (2 * np.pi) - np.pi

    # Scenes lie kilometres from the origin, where float32 is coarse.
    origin = tracks[:, 0, :2].mean(0)
    tracks[..., :2] -= origin
    polylines = []
    for index, road in enumerate(roads):
        kind = _entry(road, "type", str, f"road {index}").strip().lower()
        points = _points(_entry(road, "geometry", list, f"road {index}"), f"road {index}")
        _require_sane(points, f"road {index}")
        polylines.append((KINDS.index(kind if kind in KINDS else "other"), points - origin))
    numbers = np.array(list(spawned))
    return Recording(tracks, valid, sizes, goals - origin, numbers, index_roads(polylines), origin)


def _in_radians(tracks: np.ndarray, courses: np.ndarray, usually: bool) -> bool:
    """Whether moving vehicles then point the way that they go. GPUDrive has written both units."""
    heading, moving = tracks[..., 2], tracks[..., 3] > _SPEED_WITH_A_COURSE
    usually = usually and np.abs(heading).max() < _MOST_RADIANS
    if not moving.any():
        return usually
    readings = (heading, np.radians(heading))
    as_radians, as_degrees = (np.cos(each - courses)[moving] for each in readings)
    # Vehicles also reverse; and along the x axis, both units fit.
    lead = (np.abs(as_radians) if usually else as_radians).mean() - as_degrees.mean()
    return lead > 0 if abs(lead) > _CLEAR_LEAD else usually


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
    valid = _numbers(user, "valid", (SAMPLES,), name) > 0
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
