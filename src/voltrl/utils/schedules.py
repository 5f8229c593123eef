"""Schedules: factors on a setting that change as training goes on."""

from itertools import pairwise
from typing import Literal

import numpy as np

from voltrl.utils.errors import SetupError

Schedule = Literal["constant", "linear", "auto"] | list[list[float]]
"""`linear` falls from 1 to 0 at `total_steps`, and so does `auto` if there is such a limit. A list
holds [env_steps, factor] points.
"""


def check_schedule(name: str, schedule: Schedule) -> None:
    if schedule in ("constant", "linear", "auto"):
        return
    if (
        isinstance(schedule, str)
        or not schedule
        or not all(len(point) == 2 and 0 <= point[1] < np.inf for point in schedule)
        or any(earlier[0] >= later[0] for earlier, later in pairwise(schedule))
    ):
        raise SetupError(
            f"{name}={schedule} is not a schedule. Use constant, linear, auto, or [env_steps, "
            "factor] points with rising steps and no negative factor, as in [[0,1],[1000000,0.1]]."
        )


def schedule_factor(schedule: Schedule, env_steps: int, total_steps: int | None) -> float:
    """The factor at a step. It is linear between points, and constant outside them."""
    if schedule == "constant" or (schedule == "auto" and total_steps is None):
        return 1.0
    if schedule == "linear" or schedule == "auto":
        assert total_steps is not None
        return max(0.0, 1 - env_steps / total_steps)
    steps, factors = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, factors))


def describe_new_budget(
    schedules: dict[str, Schedule], env_steps: int, before: int | None, now: int | None
) -> str:
    """What a change of `total_steps` does to the schedules of a run that is at `env_steps`."""
    linear = [name for name, schedule in schedules.items() if schedule in ("linear", "auto")]
    effect = "No schedule depends on it"
    if linear and before and now:
        was, becomes = (schedule_factor("linear", env_steps, total) for total in (before, now))
        effect = (
            f"The factor of {' and '.join(linear)} goes from {was:.2g} to {becomes:.2g}, and "
            "falls to 0 at the new end"
        )
    return f"total_steps={now} (it was {before}). {effect}."
