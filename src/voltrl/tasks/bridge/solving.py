"""New deals, solved by endplay's build of DDS."""

import numpy as np

from voltrl.tasks.bridge.notation import Deals, format_deal
from voltrl.utils.errors import missing_extra

try:
    from endplay.dds import calc_all_tables
    from endplay.types import Deal, Denom, Player
except ModuleNotFoundError as error:
    raise missing_extra("Solving deals", "solver") from error

MOST_AT_ONCE = 32

_STRAINS = (Denom.clubs, Denom.diamonds, Denom.hearts, Denom.spades, Denom.nt)
_SEATS = (Player.north, Player.east, Player.south, Player.west)


def new_deals(seed: int, numbers: range) -> Deals:
    """A deal depends only on the seed and its number, however the work is split up."""
    owners = np.array([np.random.default_rng([seed, n]).permutation(52) % 4 for n in numbers])
    return Deals(owners.astype(np.int8), solve(owners))


def solve(owners: np.ndarray) -> np.ndarray:
    tables = calc_all_tables([Deal(format_deal(deal)) for deal in owners])
    tricks = [[[table[strain, seat] for seat in _SEATS] for strain in _STRAINS] for table in tables]
    return np.array(tricks, np.int8)
