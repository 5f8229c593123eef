"""Factors that change with the number of environment steps."""

from itertools import pairwise
from typing import Literal

import numpy as np

from voltrl.settings.checks import SetupError

Schedule = Literal["constant", "linear"] | list[list[float]]
"""`linear` falls from 1 to 0 at `total_steps`; a list holds [env_steps, factor] corners."""


def check_schedule(name: str, schedule: Schedule) -> None:
    if schedule in ("constant", "linear"):
        return
    if (
        isinstance(schedule, str)
        or not schedule
        or not all(len(corner) == 2 and 0 <= corner[1] < np.inf for corner in schedule)
        or any(earlier[0] >= later[0] for earlier, later in pairwise(schedule))
    ):
        raise SetupError(
            f"{name}={schedule} is not a schedule. Use constant, linear, or [env_steps, factor] "
            "corners with rising steps and no negative factor, as in [[0,1],[1000000,0.1]]."
        )


def schedule_factor(schedule: Schedule, env_steps: int, total_steps: int | None) -> float:
    """The factor now: linear between corners, and level before the first and after the last."""
    if schedule == "constant":
        return 1.0
    if schedule == "linear":
        assert total_steps is not None
        return max(0.0, 1 - env_steps / total_steps)
    steps, factors = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, factors))
