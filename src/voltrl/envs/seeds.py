"""Environment seeds that cannot collide."""

import random
from enum import IntEnum

import numpy as np
import torch

# Emulators take signed 32-bit seeds. That leaves 29 bits once two have named the purpose.
_SPAN = 2**29
# The span over the golden ratio, made odd: its multiples keep as far apart as multiples can.
_STRIDE = 331_804_471


class Purpose(IntEnum):
    """Seeds of different purposes never meet, whatever the runs' own seeds are."""

    TRAINING = 0
    VALIDATION = 1
    TEST = 2
    PROBE = 3


def env_seeds(seed: int, purpose: Purpose, first: int, count: int) -> list[int]:
    """Seeds for the environments numbered from `first` in a run.

    Take two runs whose own seeds differ by less than 1,000. Among the first 200,000 environments
    of each, no two get the same seed.
    """
    numbers = range(first, first + count)
    return [purpose * _SPAN + (seed * _STRIDE + number) % _SPAN for number in numbers]


def purpose_of(env_seed: int) -> Purpose:
    """For an environment that keeps some of its data for each purpose."""
    return Purpose(env_seed // _SPAN)


def seed_global_streams(seed: int) -> None:
    """For environments that draw from these instead of from a generator of their own."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
