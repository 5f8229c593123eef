"""Multi-agent driving under the rules of Nocturne (Vinitsky et al. 2022, arXiv:2206.09889).

Units are metres, seconds and radians, and angles grow anticlockwise from +x.
"""

from typing import TYPE_CHECKING

from voltrl.plugins import Plugin
from voltrl.settings.importing import lazy_attributes
from voltrl.tasks.driving.settings import DrivingSettings, NocturneSettings

if TYPE_CHECKING:
    from voltrl.tasks.driving.env import DrivingEnv

__all__ = ["DrivingEnv"]
__getattr__ = lazy_attributes(f"{__name__}.env", __all__)

PLUGIN = Plugin(envs={"driving": DrivingSettings, "nocturne": NocturneSettings})
