"""Driving scenes small enough to work out by hand, in the two dialects."""

import json
import math
from pathlib import Path

import numpy as np

from voltrl.settings import DrivingSettings
from voltrl.tasks.driving import DrivingEnv

FAR = (5000.0, -3000.0)
"""Added to every coordinate, as real scenes lie far from the origin."""


def point(x, y):
    return {"x": x + FAR[0], "y": y + FAR[1]}


def car(x, y, heading=0.0, speed=0.0, length=4.0, width=2.0, valid=range(91), kind="vehicle"):
    """Drives straight and steadily, and is at (x, y) when control begins. Headings in radians."""
    vx, vy = speed * math.cos(heading), speed * math.sin(heading)
    places = [point(x + vx * (t - 10) / 10, y + vy * (t - 10) / 10) for t in range(91)]
    gone = {"x": -10000, "y": -10000}
    return {
        "type": kind,
        "length": length,
        "width": width,
        "position": [places[t] if t in valid else gone for t in range(91)],
        "velocity": [{"x": vx, "y": vy} if t in valid else gone for t in range(91)],
        "heading": [heading if t in valid else -10000 for t in range(91)],
        "valid": [t in valid for t in range(91)],
        "goalPosition": places[max(valid)],
    }


def road(kind, *points):
    return {"type": kind, "geometry": [point(*each) for each in points]}


def scene(cars, roads=(), dialect="gpudrive"):
    if dialect == "gpudrive":
        return {"scenario_id": "tiny", "objects": list(cars), "roads": list(roads)}
    cars = [{**each, "heading": np.degrees(each["heading"]).tolist()} for each in cars]
    return {"objects": cars, "roads": list(roads), "tl_states": {}}


def write(tree, name="scene.json"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(tree))
    return path


def simulator(cars, roads=(), **settings):
    path = write(scene(cars, roads))
    return DrivingEnv(DrivingSettings(scenes=str(path), **{"max_vehicles": 3, **settings}), [0])
