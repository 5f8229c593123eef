"""Contract bridge's auction, scored from double-dummy tables.

Seats N, E, S, W are 0 to 3, and strains C, D, H, S, NT are 0 to 4. A card is 4 * rank + suit, with
the two as rank 0. Calls are pass, double, redouble, and then the bids from 1C to 7NT.
"""

from importlib.util import find_spec

from voltrl.settings.checks import missing_extra

if find_spec("numba") is None:
    raise missing_extra("Bridge", "bridge")
