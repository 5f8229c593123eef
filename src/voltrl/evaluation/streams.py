"""Keeping an evaluation's random draws apart from those of training and of the caller."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import seed_global_streams


@contextmanager
def own_streams(*key: int) -> Iterator[None]:
    """Put the global random streams back afterwards. Numbers in `key` seed them meanwhile."""
    before = GlobalStreams().state_dict()
    try:
        if key:
            seed_global_streams(int(np.random.SeedSequence(key).generate_state(1)[0]))
        yield
    finally:
        GlobalStreams().load_state_dict(before)
