"""Duplicate scoring, compiled."""

import numpy as np

from voltrl.tasks.bridge.notation import NO_TRUMP
from voltrl.tasks.compiling import inner

WORST_SCORE, MOST_IMPS = 7600, 24

_IMP_STEPS = np.array(
    [
        *(20, 50, 90, 130, 170, 220, 270, 320, 370, 430, 500, 600),
        *(750, 900, 1100, 1300, 1500, 1750, 2000, 2250, 2500, 3000, 3500, 4000),
    ]
)


@inner
def contract_score(level: int, strain: int, doubled: int, vulnerable: int, tricks: int) -> int:
    """For declarer's side. `doubled` is 0, 1 or 2, and `vulnerable` is 0 or 1."""
    over = tricks - 6 - level
    if over < 0:
        return -_penalty(-over, doubled, vulnerable)
    per_trick = 20 if strain < 2 else 30
    points = (level * per_trick + 10 * (strain == NO_TRUMP)) << doubled
    bonus = (300, 500)[vulnerable] if points >= 100 else 50
    if level == 6:
        bonus += (500, 750)[vulnerable]
    elif level == 7:
        bonus += (1000, 1500)[vulnerable]
    per_overtrick = (100, 200)[vulnerable] * doubled if doubled else per_trick
    return points + bonus + 50 * doubled + over * per_overtrick


@inner
def _penalty(down: int, doubled: int, vulnerable: int) -> int:
    if not doubled:
        return (50, 100)[vulnerable] * down
    if vulnerable:
        return doubled * (200 + 300 * (down - 1))
    return doubled * (100 + 200 * (down - 1) + 100 * max(down - 3, 0))


@inner
def imps(difference: int) -> int:
    steps = 0
    while steps < MOST_IMPS and _IMP_STEPS[steps] <= abs(difference):
        steps += 1
    return steps if difference > 0 else -steps
