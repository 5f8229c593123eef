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


def cores_of_a_rank(ranks_here: int) -> int:
    """Each rank's share of this machine. SLURM gives each of several tasks cores of its own."""
    of_a_task = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    if of_a_task and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        # torchrun may start several ranks within one task.
        in_the_task = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(1, min(usable_cores(), of_a_task) // in_the_task)
    return max(1, usable_cores() // max(1, ranks_here))


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Limit torch to one thread, since its idle threads would spin on an emulator's cores."""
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
