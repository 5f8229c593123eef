"""The record that holds all there is to know about a vehicle."""

import numpy as np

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
