"""Refusing settings that cannot fit in memory.

Every size is a lower bound in bytes, so that a run that fits is never refused.
"""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from voltrl.utils.errors import SetupError
from voltrl.utils.flat import default_of

Blame = dict[str, float]
"""For each `setting=value` that a size grows with, how many times its default the value is."""
Place = Literal["learner", "worker", "device", "reserved"]
"""Memory that is `reserved` and not yet written to counts only against `ulimit -v`."""

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Stands for the growth of a setting that is not a number.
_CHANGED = 10
_USUAL = "env.num_envs, rollout.steps, workers, a batch or buffer size, or the policy's widths"
_ALLOCATOR = re.compile(r"DefaultCPUAllocator|bad_alloc|OutOfMemoryError|Could not allocate memory")


class Need(NamedTuple):
    """Some bytes, the settings that they grow with, and where they are held."""

    size: int
    blame: Blame
    place: Place = "learner"
    advice: str = ""
    """A further sentence for the error, if this need is the largest."""


def blame(prefix: str, settings: Any, *names: str) -> Blame:
    """How far each named setting is above its default. Names that it lacks are skipped."""
    found: Blame = {}
    for setting in (setting for setting in fields(settings) if setting.name in names):
        value, default = getattr(settings, setting.name), default_of(setting)
        shown = f"{value:,}" if type(value) is int else str(value).replace(", ", ",")
        key = f"{prefix}{setting.name}={shown.lower() if type(value) is bool else shown}"
        if type(value) in (int, list):
            found[key] = _total(value) // max(_total(default), 1)
        elif value != default:
            found[key] = _CHANGED
    return found


def require_memory(*needs: Need, ranks: int = 1, workers: int = 0, gpu: int | None = None) -> None:
    """Refuse needs that cannot be met at the same time.

    Args:
        needs: one rank's needs. A `worker` need counts once for each worker.
        ranks: how many ranks share this machine.
        workers: how many workers each rank has on this machine.
        gpu: the GPU's free bytes, if the learner's device is a GPU.
    """
    own = ["learner", "device"] if gpu is None else ["learner"]
    addresses = _free_addresses()
    limits = [
        (free_memory(), dict.fromkeys(own, ranks) | {"worker": ranks * workers}, ranks, ""),
        (addresses, dict.fromkeys([*own, "reserved"], 1), 1, " under ulimit -v"),
        (addresses, {"worker": min(workers, 1)}, 1, " under ulimit -v"),
        (math.inf if gpu is None else gpu, {"device": 1}, 1, " on the GPU"),
    ]
    for available, copies, sharing, where in sorted(limits, key=itemgetter(0)):
        sizes = [need.size * copies.get(need.place, 0) for need in needs]
        if sum(sizes) > available:
            devices = {f"devices={ranks:,}": ranks} if sharing > 1 else {}
            largest = needs[sizes.index(max(sizes))]
            names = _most_to_blame(largest.blame | devices)
            raise SetupError(
                f"{' with '.join(names)} needs at least {amount(sum(sizes))}, and "
                f"{amount(available)} is available{where}. "
                f"Lower {'one of them' if names[1:] else 'it'}. {largest.advice}".rstrip()
            )


def _most_to_blame(suspects: Blame) -> list[str]:
    """The setting furthest above its default, and up to two that are half as far in log."""
    worst, *others = sorted(suspects, key=suspects.__getitem__, reverse=True) or ["The environment"]
    return [worst, *(name for name in others[:2] if suspects[name] ** 2 >= suspects[worst])]


def within_memory(seeds: Sequence[int], settings: Any) -> Iterator[int]:
    """Yield a seed for each simulator, and fail once the first ones show that all cannot fit."""
    process, seen = psutil.Process(), []
    for made, seed in enumerate(seeds):
        if made.bit_count() == 1:
            seen.append(process.memory_info()[:2])
            if made >= 8:
                rss, vms = (
                    _growth(*sizes) * (len(seeds) - made) // made
                    for sizes in zip(*seen[-3:], strict=True)
                )
                suspects = blame("env.", settings, "num_envs", "kwargs")
                require_memory(Need(rss, suspects), Need(vms - rss, suspects, "reserved"))
        yield seed


def _growth(quarter: int, half: int, whole: int) -> int:
    """The bytes of all simulators so far, by the cheaper doubling: imports are paid only once."""
    least = min(4 * (half - quarter), 2 * (whole - half))
    # Less than this may be only the steps in which the heap grows.
    return least if least > 2**23 else 0


def out_of_memory(error: BaseException | None, settings: str = _USUAL) -> SetupError | None:
    """A short error in place of this one, if it or a cause of it is an allocator's failure."""
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        # By name and text: this module does without torch, whose CPU allocator has no error class.
        if isinstance(error, MemoryError) or _ALLOCATOR.search(repr(error)):
            size = re.search(r"allocate ([\d.]+) (bytes|[KMGTPE]iB)", str(error))
            asked = size and (amount(int(size[1])) if size[2] == "bytes" else size.expand(r"\1 \2"))
            when = f" when asking for {asked} more" if asked else ""
            return SetupError(f"Out of memory{when}. Lower {settings}.")
        error = error.__cause__ or error.__context__
    return None


def total_memory() -> int:
    return psutil.virtual_memory().total + _free_swap()


def _free_swap() -> int:
    # Windows cannot tell if its performance counters are turned off.
    with suppress(RuntimeError, OSError):
        return psutil.swap_memory().free
    return 0


def free_memory() -> int:
    machine = psutil.virtual_memory()
    # macOS makes room by compressing memory, and by adding swap.
    free = machine.total if sys.platform == "darwin" else machine.available
    own = psutil.Process().memory_info()
    used = own.rss - getattr(own, "shared", 0)
    return max(0, min(free, min(_cgroup_limits(), default=free + used) - used)) + _free_swap()


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's control group and its parents, in either version."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            name, own = "memory.limit_in_bytes" if controller else "memory.max", Path(path[1:])
            for group in (own, *own.parents) if controller in ("", "memory") else ():
                with suppress(OSError, ValueError):
                    yield int((_CGROUPS / controller / group / name).read_text())


def _free_addresses() -> float:
    if sys.platform != "linux":
        return math.inf
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return math.inf if limit == psutil.RLIM_INFINITY else max(0, limit - process.memory_info().vms)


def _total(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_total, value))
    return value if isinstance(value, int) else 1


def amount(size: float) -> str:
    # A float could overflow.
    gigabytes = Decimal(size) / 10**9
    return f"{gigabytes:{',.0f' if 10 <= gigabytes < 10**9 else '.2g'}} GB"
