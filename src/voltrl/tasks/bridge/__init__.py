"""Contract bridge's auction, scored from double-dummy tables.

Seats N, E, S, W are 0 to 3, and strains C, D, H, S, NT are 0 to 4. A card is 4 * rank + suit, with
the two as rank 0. Calls are pass, double, redouble, and then the bids from 1C to 7NT.
"""

from voltrl.plugins import Plugin
from voltrl.tasks.bridge.settings import BridgeSettings

_HELP = "deal and solve bridge boards, or show how a policy bids them"
PLUGIN = Plugin(
    envs={"bridge": BridgeSettings}, commands={"bridge": (_HELP, f"{__name__}.commands:main")}
)
