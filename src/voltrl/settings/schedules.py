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


def describe_new_budget(
    schedules: dict[str, Schedule], env_steps: int, before: int | None, now: int | None
) -> str:
    """What a change of `total_steps` does to the schedules of a run that has come so far."""
    linear = [name for name, schedule in schedules.items() if schedule == "linear"]
    effect = "No schedule depends on it"
    if linear and before and now:
        was, becomes = (schedule_factor("linear", env_steps, total) for total in (before, now))
        effect = (
            f"The factor of {' and '.join(linear)} goes from {was:.2g} to {becomes:.2g}, and "
            "falls to 0 at the new end"
        )
    return f"total_steps={now} (it was {before}). {effect}."
