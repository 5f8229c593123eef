"""A scene's roads, indexed so that a vehicle need not look at every point."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voltrl.tasks.driving.geometry import distance_to_segment, norm, reach, segment_touches
from voltrl.utils.compiling import Record, compiled, inner

KINDS = ("none", "lane", "road_line", "road_edge", "stop_sign", "crosswalk", "speed_bump", "other")
LANE, LINE, EDGE, STOP_SIGN = (KINDS.index(kind) for kind in KINDS[1:5])

POINT = np.dtype([("x", "f8"), ("y", "f8"), ("step", "f4"), ("direction", "f4")])
"""`step` and `direction` lead to the polyline's next point, and are 0 at its end."""

STRETCH = np.dtype(
    [(name, "f8") for name in ("x", "y", "radius", "x0", "y0", "x1", "y1")]
    + [(name, "i4") for name in ("first", "last", "count", "kind")]
)
"""Points `first` to `last` of a polyline, which lie close to the chord from (x0, y0) to (x1, y1)
and inside the circle at (x, y). Neighbours share an end; `count` points are this one's own."""

_CHORD_TOLERANCE = 0.08
_LONGEST_STRETCH = 30.0


class Roads(NamedTuple):
    """Road edges come first in both tables, since most of the work concerns them alone."""

    points: np.ndarray
    stretches: np.ndarray
    edge_points: int
    edge_stretches: int
    stop_signs: np.ndarray
    """[signs, 2]"""


def index_roads(polylines: Sequence[tuple[int, np.ndarray]]) -> Roads:
    """From each polyline's kind and its points [points, 2]."""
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
    # As bytes, since NumPy copies records field by field.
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
