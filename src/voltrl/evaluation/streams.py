"""Keeping an evaluation's random draws apart from those of training and of the caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import seed_global_streams
from voltrl.envs.streams import shared_generators_apart


@contextmanager
def own_streams(*key: int) -> Iterator[None]:
    """Put back the global streams and those that environments share. `key` seeds them first."""
    before = GlobalStreams().state_dict()
    try:
        if key:
            seed_global_streams(int(np.random.SeedSequence(key).generate_state(1)[0]))
        with shared_generators_apart(*key):
            yield
    finally:
        GlobalStreams().load_state_dict(before)
