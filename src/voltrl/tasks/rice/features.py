"""What the regions see, in the competition's order and scales."""

from functools import cache

import torch
from torch import Tensor

from voltrl.tasks.rice.economy import State

_PUBLIC = {
    "temperature": 10,
    "carbon_mass": 1e4,
    "exogenous_emissions": 1,
    "land_emissions": 1,
    "timestep": 100,
    "stage": 1,
    "capital": 1e4,
    "capital_depreciation": 1,
    "labor": 1e4,
    "gross_output": 1e3,
    "investment": 1e3,
    "consumption": 1e3,
    "savings": 1,
    "mitigation_rate": 1,
    "max_export_limit": 1,
    "current_balance": 1e3,
    "tariffs": 100,
}
_PRIVATE = {
    "production_factor": 100,
    "intensity": 0.1,
    "mitigation_cost": 1,
    "damages": 1,
    "abatement_cost": 1,
    "production": 1e3,
    "utility": 1,
    "social_welfare": 1,
    "reward": 1,
}


def shared(state: State, negotiating: bool) -> Tensor:
    """[worlds, features]: what every region sees alike."""
    names = [name for name in _PUBLIC if negotiating or name != "stage"]
    return torch.cat([state[name].flatten(1) / _PUBLIC[name] for name in names], 1)


def private(state: State) -> Tensor:
    """[worlds, regions, features]: each region's own economy."""
    values = torch.stack([state[name] for name in _PRIVATE], 1)
    return values.div_(_private_scales(values.device)).mT


@cache
def _private_scales(device: torch.device) -> Tensor:
    return torch.tensor([*_PRIVATE.values()], dtype=torch.float32, device=device)[:, None]


def own(private: Tensor, negotiated: list[Tensor]) -> Tensor:
    """[worlds, regions, features]: who a region is, its economy, and what the protocol shows it."""
    worlds, regions, _ = private.shape
    identity = torch.eye(regions, device=private.device).expand(worlds, -1, -1)
    shown = (part.reshape(worlds, regions, -1).float() for part in negotiated)
    return torch.cat([identity, private, *shown], 2)
