"""Whether one player, or one set of settings, is better than another."""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# The 97.5% points of Student's t for few degrees of freedom, where the series below is poor.
_FEW_DEGREES = {1: 12.706, 2: 4.303, 3: 3.182}
_Z = 1.96
# Fewer pairs than this often differ all alike by luck, as when a score is a success or a failure.
_FEWEST_ALIKE = 5

Verdict = Literal["better", "worse", "within noise"]


class Difference(NamedTuple):
    mean: float
    sem: float
    """The standard error, which is NaN for a single pair."""
    margin: float
    """Half the width of the 95% interval."""

    @property
    def verdict(self) -> Verdict:
        if not abs(self.mean) > self.margin:
            return "within noise"
        return "better" if self.mean > 0 else "worse"

    def __str__(self) -> str:
        return f"{self.mean:+.4g} ± {self.sem:.2g}" if self.sem >= 0 else f"{self.mean:+.4g}"


def paired_difference(scores: ArrayLike, baseline: ArrayLike) -> Difference:
    """The mean difference of scores that were made on the same seeds. NaN leaves a pair out."""
    differences = np.subtract(scores, baseline, dtype=float)
    count = len(differences := differences[~np.isnan(differences)])
    if count < 2:
        return Difference(float(differences.sum()), math.nan, math.inf)
    sem, degrees = float(differences.std(ddof=1)) / math.sqrt(count), count - 1
    if count < _FEWEST_ALIKE and np.allclose(differences, differences[0], rtol=1e-9, atol=0):
        return Difference(float(differences.mean()), sem, math.inf)
    # Abramowitz and Stegun, 26.7.5.
    series = (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
    return Difference(float(differences.mean()), sem, _FEW_DEGREES.get(degrees, _Z + series) * sem)
