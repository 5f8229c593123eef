"""RICE-N, the game of climate and trade between regions (Zhang et al., arXiv:2208.07004)."""

from typing import TYPE_CHECKING

from voltrl.plugins import Plugin
from voltrl.tasks.rice.settings import RiceSettings
from voltrl.utils.imports import lazy_attributes

if TYPE_CHECKING:
    from voltrl.tasks.rice.protocol import Choice, Protocol

__all__ = ["Choice", "Protocol"]
__getattr__ = lazy_attributes(f"{__name__}.protocol", __all__)

_HELP = "report on runs of the climate game, or pack one as a submission"
PLUGIN = Plugin(
    envs={"rice": RiceSettings}, commands={"rice": (_HELP, f"{__name__}.commands:main")}
)
