"""Reinforcement learning on PyTorch Lightning and TorchRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voltrl.algorithms.a2c import A2C
    from voltrl.algorithms.a2c_per import A2CPER
    from voltrl.algorithms.appo import APPO
    from voltrl.algorithms.bc import BC
    from voltrl.algorithms.es import ES
    from voltrl.algorithms.mappo import MAPPO
    from voltrl.data.demonstrations import DemonstrationDataModule
    from voltrl.data.population import PopulationDataModule
    from voltrl.data.replay import ReplayDataModule
    from voltrl.data.rollouts import RolloutDataModule
    from voltrl.policies.policy import Policy
    from voltrl.policies.stored import load
    from voltrl.runs.budget import Budget

__all__ = [
    "A2C",
    "A2CPER",
    "APPO",
    "BC",
    "ES",
    "MAPPO",
    "Budget",
    "DemonstrationDataModule",
    "Policy",
    "PopulationDataModule",
    "ReplayDataModule",
    "RolloutDataModule",
    "load",
]

# Imported on first use, so that workers, `load` and `--help` do not pay for Lightning.
_HOMES = {
    "A2C": "algorithms.a2c",
    "A2CPER": "algorithms.a2c_per",
    "APPO": "algorithms.appo",
    "BC": "algorithms.bc",
    "DemonstrationDataModule": "data.demonstrations",
    "Budget": "runs.budget",
    "ES": "algorithms.es",
    "MAPPO": "algorithms.mappo",
    "Policy": "policies.policy",
    "PopulationDataModule": "data.population",
    "ReplayDataModule": "data.replay",
    "RolloutDataModule": "data.rollouts",
    "load": "policies.stored",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'voltrl' has no attribute {name!r}")
    return getattr(import_module(f"voltrl.{_HOMES[name]}"), name)
