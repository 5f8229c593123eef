"""Telling a simulator, as it is made, which device `env.device` means."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

from voltrl.settings import EnvSettings
from voltrl.utils.devices import CPU

# Not an argument, since users write adapters too, and theirs take only settings and seeds.
_WANTED: ContextVar[torch.device | None] = ContextVar("wanted_device", default=None)


@contextmanager
def placing(settings: EnvSettings, learner: torch.device) -> Iterator[None]:
    token = _WANTED.set({"auto": None, "cpu": CPU, "learner": learner}[settings.device])
    try:
        yield
    finally:
        _WANTED.reset(token)


def wanted_device() -> torch.device | None:
    """That of the environment which is being made, or None if it is left to the simulator."""
    return _WANTED.get()


def device_argument(maker: Any) -> dict[str, str]:
    """What tells this class or function the wanted device, if it can be told."""
    device = wanted_device()
    return {"device": str(device)} if device is not None and takes(maker, "device") else {}


def takes(maker: Any, name: str) -> bool:
    # TorchRL's metaclass hides the signature of a class.
    called = getattr(maker, "__init__") if isinstance(maker, type) else maker  # noqa: B009
    with suppress(ValueError):
        return name in inspect.signature(called).parameters
    return False
