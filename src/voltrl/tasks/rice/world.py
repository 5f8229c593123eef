"""The parameters of a world, and synthetic worlds."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MOST_REGIONS = 1000


class Parameter(NamedTuple):
    """One constant of a world."""

    key: str
    """Its name in the competition's files."""
    usual: ArrayLike | None = None
    """Its value in the calibrated world, unless that differs from region to region."""
    positive: bool = False


GLOBAL = {
    "first_year": Parameter("xt_0", 2015),
    "years_per_period": Parameter("xDelta", 5, positive=True),
    "periods": Parameter("xN", 20, positive=True),
    "heat_exchange": Parameter("xPhi_T", [[0.8718, 0.0088], [0.025, 0.975]]),
    "warming_per_forcing": Parameter("xB_T", [0.1005, 0]),
    "carbon_exchange": Parameter(
        "xPhi_M", [[0.88, 0.196, 0], [0.12, 0.797, 0.001465], [0, 0.007, 0.99853488]]
    ),
    "carbon_per_emission": Parameter("xB_M", [1.36388, 0, 0]),
    "forcing_per_doubling": Parameter("xF_2x", 3.6813),
    "preindustrial_carbon": Parameter("xM_AT_1750", 588, positive=True),
    "first_other_forcing": Parameter("xf_0", 0.5),
    "last_other_forcing": Parameter("xf_1", 1),
    "other_forcing_periods": Parameter("xt_f", 20, positive=True),
    "land_emissions": Parameter("xE_L0", 2.6),
    "land_emissions_decay": Parameter("xdelta_EL", 0.001),
    "air_carbon": Parameter("xM_AT_0", 851, positive=True),
    "upper_ocean_carbon": Parameter("xM_UP_0", 460),
    "deep_ocean_carbon": Parameter("xM_LO_0", 1740),
}
REGIONAL = {
    "productivity": Parameter("xA_0", positive=True),
    "productivity_growth": Parameter("xg_A"),
    "productivity_growth_decay": Parameter("xdelta_A"),
    "labor": Parameter("xL_0", positive=True),
    "labor_limit": Parameter("xL_a", positive=True),
    "labor_pace": Parameter("xl_g"),
    "capital": Parameter("xK_0", positive=True),
    "capital_elasticity": Parameter("xgamma", 0.3),
    "capital_decay": Parameter("xdelta_K", 0.1),
    "intensity": Parameter("xsigma_0", positive=True),
    "intensity_fall": Parameter("xg_sigma", 0.0025),
    "intensity_fall_decay": Parameter("xdelta_sigma", 0.1),
    "abatement_exponent": Parameter("xtheta_2", 2.6, positive=True),
    "backstop_price": Parameter("xp_b", 550),
    "backstop_price_decay": Parameter("xdelta_pb", 0.001),
    "linear_damage": Parameter("xa_1", 0),
    "power_damage": Parameter("xa_2", 0.00236),
    "damage_exponent": Parameter("xa_3", 2),
    "utility_curvature": Parameter("xalpha", 1.45),
    "discount_rate": Parameter("xrho", 0.015),
    "air_temperature": Parameter("xT_AT_0", 0.85),
    "ocean_temperature": Parameter("xT_LO_0", 0.0068),
}


@dataclass(frozen=True)
class World:
    """A world's constants, as float64 by the names in `GLOBAL` and, for each region, `REGIONAL`."""

    values: dict[str, np.ndarray]
    synthetic: bool

    @property
    def regions(self) -> int:
        return len(self.values["labor"])

    @property
    def periods(self) -> int:
        return int(self.values["periods"])

    @property
    def label(self) -> str:
        if self.synthetic:
            return f"synthetic world of {self.regions} regions"
        return f"world {zlib.crc32(self.tobytes()):08x} of {self.regions} regions"

    def tobytes(self) -> bytes:
        return b"".join(self.values[name].tobytes() for name in GLOBAL | REGIONAL)


def synthetic_world(regions: int, seed: int) -> World:
    """A random world whose regions have the spread and the totals of the 27 calibrated ones."""
    random = np.random.default_rng(seed)

    def lognormal(mean: ArrayLike, deviation: float) -> np.ndarray:
        return random.lognormal(np.asarray(mean), deviation, regions)

    productivity = lognormal(1.67, 0.88).clip(0.993, 29.9)
    labor = lognormal(5.27, 0.98).clip(28.1, 705)
    per_head = lognormal(1.27 * np.log(productivity) - 0.86, 1.39)
    capital = (labor / 1000 * per_head).clip(0.0436, 17.6)
    labor_ratio = lognormal(0.2, 0.4).clip(0.755, 3.64)
    growth = lognormal(-2.3, 0.45).clip(max=0.462)
    intensity = lognormal(-0.16 - 0.3 * np.log(productivity), 0.53).clip(0.17, 1.67)

    labor *= 7763 / labor.sum()
    capital *= 60 / capital.sum()
    inputs = capital**0.3 * (labor / 1000) ** 0.7
    productivity *= 85.4 / (productivity @ inputs)
    intensity *= 35.8 / (intensity @ (productivity * inputs))
    drawn = {
        "productivity": productivity,
        "productivity_growth": growth,
        "productivity_growth_decay": (growth * lognormal(0.2, 0.5)).clip(0.005, 1.84),
        "labor": labor,
        "labor_limit": labor * labor_ratio,
        "labor_pace": np.sign(np.log(labor_ratio)) * random.uniform(0.01, 0.06, regions),
        "capital": capital,
        "intensity": intensity,
    }
    values = {name: np.array(parameter.usual, float) for name, parameter in GLOBAL.items()}
    for name, parameter in REGIONAL.items():
        values[name] = np.full(regions, drawn.get(name, parameter.usual), float)
    return World(values, synthetic=True)
