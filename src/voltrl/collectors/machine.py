"""Fitting a process to the machine that it runs on."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@cache
def usable_cores() -> int:
    """The cores that this process may use, which a scheduler or a container may have limited."""
    linux = sys.platform == "linux"
    cores = len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.is_file() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """For acting on small batches, where torch's idle threads would spin on an emulator's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system.

    Every update frees and asks again for the same large tensors, and faulting their pages back in
    takes about a fifth of a CNN's training time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
