"""Fitting a process to the machine that it runs on."""

import ctypes
import math
import os
import platform
import signal
import sys
from functools import cache
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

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


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system.

    Every update frees and asks again for the same large tensors, and faulting their pages back in
    takes about a fifth of a CNN's training time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
