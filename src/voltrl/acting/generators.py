"""Restoring a random generator on whichever device a run continues."""

import zlib

import torch
from torch import Tensor


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Another kind of device has another algorithm, so its state can serve only as a seed."""
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        # The run's own seed would repeat the draws that it began with.
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))
