"""The record of a vehicle, which is a box; and boxes, segments and rays, compiled."""

import math

import numpy as np

from voltrl.utils.compiling import Record, inner

GOAL = ("goal_x", "goal_y", "goal_heading", "goal_speed")
VEHICLE = np.dtype(
    [
        *((name, "f8") for name in ("x", "y", "heading", "cos", "sin", "length", "width")),
        *((name, "f8") for name in ("speed", *GOAL, "first_distance")),
        *((name, "f8") for name in ("acceleration", "steering", "head", "reward")),
        # Its distances from its log: their sum, their number, and the latest.
        *((name, "f8") for name in ("strayed", "compared", "last_strayed")),
        ("collision", "i1"),
        *((name, "?") for name in ("present", "leaving", "at_goal", "arrived", "crashed")),
    ],
    align=True,
)
"""`collision` and `at_goal` are about the latest step, `arrived` and `crashed` about the episode.
A vehicle that is `leaving` was removed by the latest step, whose observations still show it."""


@inner
def wrap(angle: float) -> float:
    return angle - math.tau * math.floor(angle / math.tau + 0.5)


@inner
def norm(x: float, y: float) -> float:
    # Several times faster than `hypot`, which guards against overflow.
    return math.sqrt(x * x + y * y)


@inner
def turned_back(x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    """A vector as (ahead, left) of the direction (cos, sin)."""
    return x * cos + y * sin, y * cos - x * sin


@inner
def seen_from(box: Record, x: float, y: float) -> tuple[float, float]:
    return turned_back(x - box.x, y - box.y, box.cos, box.sin)


@inner
def place(box: Record, x: float, y: float, heading: float) -> None:
    box.x, box.y, box.heading = x, y, heading
    box.cos, box.sin = math.cos(heading), math.sin(heading)


@inner
def reach(box: Record) -> float:
    """No point of the box is further than this from its centre."""
    return (box.length + box.width) / 2


@inner
def boxes_touch(a: Record, b: Record) -> bool:
    if (a.x - b.x) ** 2 + (a.y - b.y) ** 2 > (reach(a) + reach(b)) ** 2:
        return False
    return not (_side_separates(a, b) or _side_separates(b, a))


@inner
def _side_separates(box: Record, other: Record) -> bool:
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
    """How many times (dx, dy) it is from (x, y) to the box: 0 from inside, infinity for a miss."""
    x, y = seen_from(box, x, y)
    dx, dy = turned_back(dx, dy, box.cos, box.sin)
    enters_x, leaves_x = _slab(x, dx, box.length / 2)
    enters_y, leaves_y = _slab(y, dy, box.width / 2)
    enters = max(enters_x, enters_y, 0.0)
    return enters if enters <= min(leaves_x, leaves_y) else math.inf


@inner
def _slab(start: float, step: float, half: float) -> tuple[float, float]:
    per_step = 1 / (step if step != 0 else 1e-30)
    middle, spread = -start * per_step, half * abs(per_step)
    return middle - spread, middle + spread
