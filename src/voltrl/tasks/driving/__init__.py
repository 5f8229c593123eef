"""Multi-agent driving under the rules of Nocturne (Vinitsky et al. 2022, arXiv:2206.09889).

Units are metres, seconds and radians, and angles grow anticlockwise from +x.
"""

from typing import TYPE_CHECKING

from voltrl.plugins import Plugin
from voltrl.tasks.driving.settings import DrivingSettings, NocturneSettings, NocturneSummarySettings
from voltrl.utils.imports import lazy_attributes

if TYPE_CHECKING:
    from voltrl.tasks.driving.env import DrivingEnv

__all__ = ["DrivingEnv"]
__getattr__ = lazy_attributes(f"{__name__}.env", __all__)

_SETTINGS = (DrivingSettings, NocturneSettings, NocturneSummarySettings)
PLUGIN = Plugin(envs={cls.family: cls for cls in _SETTINGS})
