"""The figures of finished episodes, each a mean over their controlled vehicles."""

import numpy as np

from voltrl.envs.layout import WEIGHT
from voltrl.settings import DrivingSettings

IDLE = "idle_"
"""Marks a figure of the baseline that does nothing."""


def metric_names(settings: DrivingSettings) -> tuple[str, ...]:
    names = ["goal_rate", "collision_rate"]
    if not (settings.remove_at_goal or settings.remove_on_collision):
        names += ["ade", "fde"]
    if settings.baseline:
        names += [IDLE + name for name in names]
    # Weighted so that every vehicle counts the same, however many share its scene.
    return ("vehicles", *names, *(name + WEIGHT for name in names))


def episode_figures(vehicles: np.ndarray, prefix: str = "") -> dict[str, float]:
    each = {
        "goal_rate": vehicles["arrived"],
        "collision_rate": vehicles["crashed"],
        "ade": vehicles["strayed"] / np.maximum(vehicles["compared"], 1),
        "fde": vehicles["last_strayed"],
    }
    count = len(vehicles)
    figures = {prefix + name: float(column.sum()) / count for name, column in each.items()}
    return {"vehicles": count, **figures, **{name + WEIGHT: count for name in figures}}
