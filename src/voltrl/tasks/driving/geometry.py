"""The geometry of vehicles, which are boxes, and of roads, which are polylines."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voltrl.utils.compiling import Record, compiled, inner

GOAL = ("goal_x", "goal_y", "goal_heading", "goal_speed")
VEHICLE = np.dtype(
    [
        *((name, "f8") for name in ("x", "y", "heading", "cos", "sin", "length", "width")),
        *((name, "f8") for name in ("speed", *GOAL, "first_distance")),
        *((name, "f8") for name in ("acceleration", "steering", "head", "reward")),
        # The distances from the logged track: their sum, their number, and the latest.
        *((name, "f8") for name in ("strayed", "compared", "last_strayed")),
        ("collision", "i1"),
        *((name, "?") for name in ("present", "leaving", "at_goal", "arrived", "crashed")),
    ],
    align=True,
)
"""One vehicle.

`collision` and `at_goal` are about the latest step, and `arrived` and `crashed` about the episode.
A vehicle that is `leaving` was removed by the latest step, whose observations still show it.
"""


@inner
def wrap(angle: float) -> float:
    """An angle brought into the range from -pi to pi."""
    return angle - math.tau * math.floor(angle / math.tau + 0.5)


@inner
def norm(x: float, y: float) -> float:
    # Several times faster than `hypot`, which guards against overflow.
    return math.sqrt(x * x + y * y)


@inner
def turned_back(x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    """A vector's components (ahead, left) relative to the direction (cos, sin)."""
    return x * cos + y * sin, y * cos - x * sin


@inner
def seen_from(box: Record, x: float, y: float) -> tuple[float, float]:
    """A point's position (ahead, left) relative to a box."""
    return turned_back(x - box.x, y - box.y, box.cos, box.sin)


@inner
def place(box: Record, x: float, y: float, heading: float) -> None:
    box.x, box.y, box.heading = x, y, heading
    box.cos, box.sin = math.cos(heading), math.sin(heading)


@inner
def reach(box: Record) -> float:
    """An upper bound on the distance from a box's centre to any point of it."""
    return (box.length + box.width) / 2


@inner
def boxes_touch(a: Record, b: Record) -> bool:
    if (a.x - b.x) ** 2 + (a.y - b.y) ** 2 > (reach(a) + reach(b)) ** 2:
        return False
    return not (_side_separates(a, b) or _side_separates(b, a))


@inner
def _side_separates(box: Record, other: Record) -> bool:
    """Whether the line through a side of `box` has all of `other` beyond it."""
    ahead, left = seen_from(box, other.x, other.y)
    cos, sin = turned_back(other.cos, other.sin, box.cos, box.sin)
    along = box.length + abs(cos) * other.length + abs(sin) * other.width
    across = box.width + abs(sin) * other.length + abs(cos) * other.width
    return 2 * abs(ahead) > along or 2 * abs(left) > across


@inner
def segment_touches(box: Record, x0: float, y0: float, x1: float, y1: float) -> bool:
    x0, y0 = seen_from(box, x0, y0)
    x1, y1 = seen_from(box, x1, y1)
    dx, dy = abs(x1 - x0), abs(y1 - y0)
    return (
        abs(x0 + x1) <= box.length + dx
        and abs(y0 + y1) <= box.width + dy
        and 2 * abs(x0 * y1 - x1 * y0) <= box.length * dy + box.width * dx
    )


@inner
def distance_to_segment(x: float, y: float, x0: float, y0: float, x1: float, y1: float) -> float:
    x, y, dx, dy = x - x0, y - y0, x1 - x0, y1 - y0
    share = min(max((x * dx + y * dy) / max(dx * dx + dy * dy, 1e-18), 0.0), 1.0)
    return norm(x - share * dx, y - share * dy)


@inner
def ray_to_box(box: Record, x: float, y: float, dx: float, dy: float) -> float:
    """The distance from (x, y) to a box in units of (dx, dy): 0 inside, infinity for a miss."""
    x, y = seen_from(box, x, y)
    dx, dy = turned_back(dx, dy, box.cos, box.sin)
    enters_x, leaves_x = _slab(x, dx, box.length / 2)
    enters_y, leaves_y = _slab(y, dy, box.width / 2)
    enters = max(enters_x, enters_y, 0.0)
    return enters if enters <= min(leaves_x, leaves_y) else math.inf


@inner
def _slab(start: float, step: float, half: float) -> tuple[float, float]:
    """When a ray along one axis enters and leaves the range from -half to half."""
    per_step = 1 / (step if step != 0 else 1e-30)
    middle, spread = -start * per_step, half * abs(per_step)
    return middle - spread, middle + spread


# Roads, indexed so that a vehicle need not look at every point

KINDS = ("none", "lane", "road_line", "road_edge", "stop_sign", "crosswalk", "speed_bump", "other")
LANE, LINE, EDGE, STOP_SIGN = (KINDS.index(kind) for kind in KINDS[1:5])

POINT = np.dtype([("x", "f8"), ("y", "f8"), ("step", "f4"), ("direction", "f4")])
"""A point of a polyline. `step` and `direction` lead to the next one, and are 0 at the end."""

STRETCH = np.dtype(
    [(name, "f8") for name in ("x", "y", "radius", "x0", "y0", "x1", "y1")]
    + [(name, "i4") for name in ("first", "last", "count", "kind")]
)
"""A nearly straight run of a polyline's points, from `first` to `last`.

They lie close to the chord from (x0, y0) to (x1, y1), and inside the circle at (x, y). Neighbouring
stretches share an end point, so `count` says how many points are this one's own.
"""

_CHORD_TOLERANCE = 0.08
_LONGEST_STRETCH = 30.0


class Roads(NamedTuple):
    """A scene's roads. Edges come first in both tables, since most of the work is on them alone."""

    points: np.ndarray
    stretches: np.ndarray
    edge_points: int
    edge_stretches: int
    stop_signs: np.ndarray
    """[signs, 2]"""


def index_roads(polylines: Sequence[tuple[int, np.ndarray]]) -> Roads:
    """Index polylines, each given as its kind and its points [points, 2]."""
    signs = np.array([line[0] for kind, line in polylines if kind == STOP_SIGN and len(line)])
    lines = [(kind, line) for kind, line in polylines if kind != STOP_SIGN and len(line)]
    lines.sort(key=lambda pair: pair[0] != EDGE)
    kinds = np.array([kind for kind, _ in lines], int)
    ends = np.cumsum([len(line) for _, line in lines], dtype=int)
    flat = np.concatenate([np.empty((0, 2)), *(line for _, line in lines)])
    step = np.roll(flat, -1, 0) - flat
    step[ends - 1] = 0
    points = np.empty(len(flat), POINT)
    points["x"], points["y"] = flat.T
    points["step"], points["direction"] = np.hypot(*step.T), np.arctan2(step[:, 1], step[:, 0])
    stretches = _cut(points, ends, kinds)
    edges = stretches[stretches["kind"] == EDGE]
    return Roads(points, stretches, int(edges["count"].sum()), len(edges), signs.reshape(-1, 2))


def mirrored_roads(roads: Roads) -> Roads:
    # The tables are copied as bytes, since NumPy copies records field by field.
    points, stretches = (x.view("u1").copy().view(x.dtype) for x in (roads.points, roads.stretches))
    for column in (points["y"], points["direction"], *(stretches[n] for n in ("y", "y0", "y1"))):
        column *= -1
    return roads._replace(points=points, stretches=stretches, stop_signs=roads.stop_signs * [1, -1])


@inner
def touches_edge(box: Record, edges: np.ndarray, points: np.ndarray) -> bool:
    for edge in edges:
        if (edge.x - box.x) ** 2 + (edge.y - box.y) ** 2 > (edge.radius + reach(box)) ** 2:
            continue
        gap = distance_to_segment(box.x, box.y, edge.x0, edge.y0, edge.x1, edge.y1)
        if gap > norm(box.length, box.width) / 2 + _CHORD_TOLERANCE:
            continue
        for index in range(edge.first, edge.last):
            start, end = points[index], points[index + 1]
            if segment_touches(box, start.x, start.y, end.x, end.y):
                return True
    return False


@compiled
def _cut(points: np.ndarray, ends: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Cut each polyline into stretches that are as long as they can be."""
    stretches, count, first = np.empty(len(points), STRETCH), 0, 0
    for line, end in enumerate(ends):
        while first < end:
            last = min(first + 1, end - 1)
            for stride in (32, 16, 8, 4, 2, 1):
                while last + stride < end and _is_straight(points, first, last + stride):
                    last += stride
            stretch, start, stop = stretches[count], points[first], points[last]
            stretch.x0, stretch.y0, stretch.x1, stretch.y1 = start.x, start.y, stop.x, stop.y
            stretch.x, stretch.y = (start.x + stop.x) / 2, (start.y + stop.y) / 2
            stretch.radius = norm(stop.x - start.x, stop.y - start.y) / 2 + _CHORD_TOLERANCE
            stretch.first, stretch.last, stretch.kind = first, last, kinds[line]
            stretch.count = last - first + (last == end - 1)
            count, first = count + 1, first + stretch.count
    return stretches[:count].copy()


@inner
def _is_straight(points: np.ndarray, first: int, last: int) -> bool:
    start, stop = points[first], points[last]
    if norm(stop.x - start.x, stop.y - start.y) > _LONGEST_STRETCH:
        return False
    for point in points[first + 1 : last]:
        gap = distance_to_segment(point.x, point.y, start.x, start.y, stop.x, stop.y)
        if gap > _CHORD_TOLERANCE:
            return False
    return True
