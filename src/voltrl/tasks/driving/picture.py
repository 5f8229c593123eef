"""Drawing a scene from above."""

import numpy as np
from PIL import Image, ImageDraw

from voltrl.tasks.driving import sight
from voltrl.tasks.driving.geometry import EDGE, LANE
from voltrl.tasks.driving.scene import WARM_UP, Scene
from voltrl.utils.compiling import Record

_WIDTH, _HEIGHT = 720, 480
_OVERSAMPLING = 2
_MARGIN = 14.0

_PAPER, _LANE, _MARKING, _EDGE, _SIGN = "#f7f6f2", "#dddbd3", "#c4c1b6", "#33322f", "#c22f2f"
_CONTROLLED, _WATCHED, _OTHER = "#2a6fc9", "#ee8a12", "#9b9a96"
_CRASHED, _ARRIVED = "#d6231e", "#1d9a4c"
_CONE = (238, 138, 18, 40)


class Camera:
    """A fixed view of one episode, turned so that the controlled vehicles' routes fill the frame.

    The first controlled vehicle that is still driving shows its view cone, and the vehicles that it
    sees are outlined.
    """

    def __init__(self, scene: Scene, controlled: np.ndarray) -> None:
        recording = scene.recording
        ways = recording.tracks[controlled, WARM_UP:][recording.valid[controlled, WARM_UP:]]
        points = ways[:, 0] + 1j * ways[:, 1]
        self._turn = np.exp(-0.5j * np.angle(((points - points.mean()) ** 2).sum()))
        turned = np.column_stack([(points * self._turn).real, (points * self._turn).imag])
        low, high = turned.min(0) - _MARGIN, turned.max(0) + _MARGIN
        self._centre = complex(*(low + high) / 2)
        self._scale = _OVERSAMPLING * ((_WIDTH, _HEIGHT) / (high - low)).min()
        self._controlled = len(controlled)
        self._map = self._draw_map(scene)

    def draw(self, vehicles: np.ndarray) -> np.ndarray:
        image = self._map.copy()
        pen = ImageDraw.Draw(image, "RGBA")
        driving = np.flatnonzero(vehicles["present"][: self._controlled])
        watched = int(driving[0]) if len(driving) else -1
        seen = self._draw_cone(pen, vehicles, watched) if len(driving) else set()
        for index, car in enumerate(vehicles[: self._controlled]):
            goal = complex(car["goal_x"], car["goal_y"])
            colour = _colour(car, _WATCHED if index == watched else _CONTROLLED)
            radius = max(self._scale, 3 * _OVERSAMPLING)
            fill = colour if car["arrived"] else None
            pen.circle(self._pixels(np.array([goal]))[0], radius, fill, colour, _OVERSAMPLING)
        for index in np.flatnonzero(vehicles["present"] | vehicles["crashed"]).tolist():
            car = vehicles[index]
            colour = _OTHER
            if index < self._controlled:
                colour = _colour(car, _WATCHED if index == watched else _CONTROLLED)
            # The nose shows which way it faces.
            outline = np.array([-1 - 1j, 0.6 - 1j, 1 - 0.4j, 1 + 0.4j, 0.6 + 1j, -1 + 1j]) / 2
            outline = outline.real * car["length"] + 1j * outline.imag * car["width"]
            corners = self._pixels(
                complex(car["x"], car["y"]) + outline * np.exp(1j * car["heading"])
            )
            if car["present"]:
                pen.polygon(corners, colour, "black" if index in seen else None, _OVERSAMPLING)
            else:
                pen.polygon(corners, None, colour, _OVERSAMPLING)
        return np.asarray(image.reduce(_OVERSAMPLING))

    def _draw_map(self, scene: Scene) -> Image.Image:
        image = Image.new("RGB", (_OVERSAMPLING * _WIDTH, _OVERSAMPLING * _HEIGHT), _PAPER)
        pen, roads = ImageDraw.Draw(image), scene.recording.roads
        for stretch in roads.stretches[::-1]:
            ends = np.array([complex(stretch[f"x{end}"], stretch[f"y{end}"]) for end in "01"])
            colour = {EDGE: _EDGE, LANE: _LANE}.get(stretch["kind"], _MARKING)
            pen.line(self._pixels(ends), colour, _OVERSAMPLING + (stretch["kind"] == EDGE))
        for centre in self._pixels(roads.stop_signs @ [1, 1j]):
            pen.regular_polygon((centre, 4 * _OVERSAMPLING), 8, fill=_SIGN)
        return image

    def _draw_cone(self, pen: ImageDraw.ImageDraw, vehicles: np.ndarray, own: int) -> set[int]:
        """Draw a vehicle's view cone, and return the indices of the vehicles that it sees."""
        car = vehicles[own]
        angles = car["heading"] + car["head"] + sight.HALF_OPENING * np.linspace(-1, 1, 40)
        outline = np.hstack([0, sight.RADIUS * np.exp(1j * angles)])
        pen.polygon(self._pixels(complex(car["x"], car["y"]) + outline), _CONE)
        eye, shadows = sight.eye_of(car), np.empty(len(vehicles), sight.SHADOW)
        shadows = shadows[: sight.cast_shadows(eye, vehicles, own, shadows)]
        rows = [n for n in range(len(shadows)) if sight.sees_vehicle(eye, vehicles, shadows, n)]
        return set(shadows["vehicle"][rows])

    def _pixels(self, points: np.ndarray) -> list[tuple[float, float]]:
        middle = _OVERSAMPLING * complex(_WIDTH, _HEIGHT) / 2
        pixels = middle + self._scale * (points * self._turn - self._centre).conj()
        return list(zip(pixels.real.tolist(), pixels.imag.tolist(), strict=True))


def _colour(car: Record, otherwise: str) -> str:
    return _CRASHED if car["crashed"] else _ARRIVED if car["arrived"] else otherwise
