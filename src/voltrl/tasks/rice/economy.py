"""Climate, production and trade in a batch of worlds, and the indices that score an episode."""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from voltrl.settings import SetupError
from voltrl.tasks.rice.world import World

State = dict[str, Tensor]
"""Float32 tensors [worlds, ...]. Between regions, [w, i, j] is what i gets from or does to j."""

_INTEREST = 0.1
_DEBT_SCALE = 10
_PRODUCTIVITY_TREND = math.exp(0.0033)
_HOME_GOODS_WEIGHT = 0.5
_PER_REGION = (
    *("capital_depreciation", "savings", "mitigation_rate", "max_export_limit", "mitigation_cost"),
    *("damages", "abatement_cost", "utility", "social_welfare", "reward", "consumption"),
    *("current_balance", "gross_output", "investment", "production"),
)
_PER_PAIR = ("tariffs", "desired_imports", "scaled_imports", "tariffed_imports")


class Economy:
    """The rules of one world, for a batch of its episodes. No state is changed in place."""

    def __init__(self, world: World, device: torch.device | str = "cpu") -> None:
        exact = {name: torch.tensor(value) for name, value in world.values.items()}
        self._given = SimpleNamespace(**{k: v.float().to(device) for k, v in exact.items()})
        self._trends = [
            {name: value.float().to(device) for name, value in period.items()}
            for period in _trends(SimpleNamespace(**exact))
        ]
        self._foreign = 1 - torch.eye(world.regions, device=device)

    def start(self, worlds: int) -> State:
        """The first state of this many copies of the world."""
        given, nothing = self._given, torch.zeros_like(self._foreign)
        carbon = (given.air_carbon, given.upper_ocean_carbon, given.deep_ocean_carbon)
        state = {
            "temperature": torch.stack([given.air_temperature[0], given.ocean_temperature[0]]),
            "carbon_mass": torch.stack(carbon),
            "capital": given.capital,
            **self._trends[0],
            **dict.fromkeys(("exogenous_emissions", "land_emissions"), nothing[0, :1]),
            **dict.fromkeys(_PER_REGION, nothing[0]),
            **dict.fromkeys(_PER_PAIR, nothing),
        }
        return _in_each(worlds, state)

    def play(self, period: int, before: State, chosen: State) -> State:
        """The state after a period, of which the first is 1.

        `chosen` has fractions: `savings`, `mitigation_rate`, `max_export_limit`, `tariffs` and
        `desired_imports`.
        """
        now = before | chosen | _in_each(len(before["capital"]), self._trends[period])
        now |= self._produce(before, now)
        now |= self._trade(before, now)
        return now | self._consume(period, before, now) | self._warm(before, now)

    def _produce(self, before: State, now: State) -> State:
        given, air = self._given, before["temperature"][:, :1]
        harm = given.linear_damage * air + given.power_damage * air**given.damage_exponent
        abatement = now["mitigation_cost"] * now["mitigation_rate"] ** given.abatement_exponent
        people = before["labor"] / 1000
        per_person = (before["capital"] / people) ** given.capital_elasticity
        production = before["production_factor"] * people * per_person
        output = production * (1 - abatement) / (1 + harm)
        investment = now["savings"] * output
        capital = before["capital"] * now["capital_depreciation"]
        return {
            "damages": 1 / (1 + harm),
            "abatement_cost": abatement,
            "production": production,
            "gross_output": output,
            "investment": investment,
            "capital": capital + given.years_per_period * investment,
        }

    def _trade(self, before: State, now: State) -> State:
        given, output = self._given, now["gross_output"]
        balance = (1 + _INTEREST) * before["current_balance"]
        credit = 1 + (_DEBT_SCALE * balance / given.capital).clamp(-1, 0)
        flows = now["desired_imports"] * self._foreign
        flows *= (output * credit / flows.sum(2).clamp(min=1))[:, :, None]
        limit = torch.minimum(now["max_export_limit"] * output, output - now["investment"])
        demand = flows.sum(1)
        flows *= torch.where(demand > limit, limit / demand, 1)[:, None, :]
        return {
            "scaled_imports": flows,
            # Tariffs act a period late, and only destroy goods.
            "tariffed_imports": torch.addcmul(flows, flows, before["tariffs"], value=-1),
            "current_balance": balance + given.years_per_period * (flows.sum(1) - flows.sum(2)),
        }

    def _consume(self, period: int, before: State, now: State) -> State:
        given, people = self._given, before["labor"] / 1000
        home = (now["gross_output"] - now["investment"] - now["scaled_imports"].sum(1)).clamp(min=0)
        # The tiny term avoids the slow path that the square root takes for an exact 0.
        abroad = (now["tariffed_imports"] + 1e-30).sqrt_().sum(2) / (len(self._foreign) - 1)
        consumption = torch.lerp(abroad, home.sqrt(), _HOME_GOODS_WEIGHT).square()
        power = 1 - given.utility_curvature
        utility = people * ((consumption / people + 1) ** power - 1) / power
        welfare = utility / (1 + given.discount_rate) ** (given.years_per_period * period)
        return {
            "consumption": consumption,
            "utility": utility,
            "reward": utility,
            "social_welfare": welfare,
        }

    def _warm(self, before: State, now: State) -> State:
        given, carbon = self._given, before["carbon_mass"]
        doublings = (carbon[:, :1] / given.preindustrial_carbon).log2()
        forcing = given.forcing_per_doubling * doublings + now["exogenous_emissions"]
        industry = before["intensity"] * (1 - now["mitigation_rate"]) * now["production"]
        emissions = (industry + now["land_emissions"]).sum(1, keepdim=True)
        temperature = _mixed(given.heat_exchange, before["temperature"])
        return {
            "temperature": temperature + given.warming_per_forcing * forcing,
            "carbon_mass": _mixed(given.carbon_exchange, carbon)
            + given.carbon_per_emission * emissions,
        }


def _trends(given: SimpleNamespace) -> list[State]:
    """The series that no action affects, at the start and after each period."""
    labor, productivity, intensity = given.labor, given.productivity, given.intensity
    trends = [{"labor": labor, "production_factor": productivity, "intensity": intensity}]
    for past in range(int(given.periods)):
        years = given.years_per_period * past
        price = given.backstop_price * (1 - given.backstop_price_decay) ** past
        cost = price * intensity / (1000 * given.abatement_exponent)
        rise = given.last_other_forcing - given.first_other_forcing
        forcing = given.first_other_forcing + rise.minimum(
            rise * past / given.other_forcing_periods
        )
        land = given.land_emissions * (1 - given.land_emissions_decay) ** past / len(labor)
        growth = given.productivity_growth * (-given.productivity_growth_decay * years).exp()
        fall = given.intensity_fall * (1 - given.intensity_fall_decay) ** years

        labor = labor * ((1 + given.labor_limit) / (1 + labor)) ** given.labor_pace
        productivity = productivity * (_PRODUCTIVITY_TREND + growth)
        intensity = intensity * (-fall * given.years_per_period).exp()
        trends.append(
            {
                "labor": labor,
                "production_factor": productivity,
                "intensity": intensity,
                "mitigation_cost": cost,
                "capital_depreciation": (1 - given.capital_decay) ** given.years_per_period,
                "exogenous_emissions": forcing[None],
                "land_emissions": land[None],
            }
        )
    return trends


def _in_each(worlds: int, state: State) -> State:
    return {name: value.expand(worlds, *value.shape) for name, value in state.items()}


def _mixed(matrix: Tensor, amounts: Tensor) -> Tensor:
    """`matrix @ amounts` for each world, written so that mixed precision does not round it."""
    return (matrix * amounts[:, None, :]).sum(2)


# The climate and economic indices, and the area that points on their plane dominate


class Anchors(NamedTuple):
    """The temperature rises and gross outputs at which the indices are 0 and 1."""

    hottest: float
    coolest: float
    poorest: float
    richest: float

    def climate_index(self, temperature_rise: torch.Tensor) -> torch.Tensor:
        return (temperature_rise - self.hottest) / (self.coolest - self.hottest)

    def economic_index(self, gross_output: torch.Tensor) -> torch.Tensor:
        return (gross_output - self.poorest) / (self.richest - self.poorest)


def anchors_of(world: World) -> Anchors:
    """A world's anchors, from two episodes without trade.

    In one, all output is saved and nothing is mitigated. The other is the reverse.
    """
    economy, output = Economy(world), torch.zeros(2)
    state = start = economy.start(2)
    savings = torch.tensor([[1.0], [0.0]]).expand(2, world.regions)
    for period in range(1, world.periods + 1):
        state = economy.play(period, state, {"savings": savings, "mitigation_rate": 1 - savings})
        output += state["gross_output"].sum(1)
        if faulty := [name for name, value in state.items() if not value.isfinite().all()]:
            raise SetupError(
                f"In this world, {faulty[0]} is NaN or infinite by period {period}. "
                "Check the numbers in the files of env.regions; xalpha, for one, cannot be 1."
            )
    hottest, coolest = (state["temperature"] - start["temperature"])[:, 0].tolist()
    richest, poorest = output.tolist()
    if hottest == coolest or richest == poorest:
        raise SetupError("In this world no choice changes the outcome. Give it more periods in xN.")
    return Anchors(hottest, coolest, poorest, richest)


def front(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The (climate, economic) points above 0 that no other beats on both, best climate first."""
    kept: list[tuple[float, float]] = []
    for climate, economic in sorted(points, reverse=True):
        if climate > 0 and economic > (kept[-1][1] if kept else 0):
            kept.append((climate, economic))
    return kept


def hypervolume(points: Iterable[tuple[float, float]]) -> float:
    """The area that (climate, economic) points dominate, measured from the origin."""
    area = covered = 0.0
    for climate, economic in front(points):
        area, covered = area + climate * (economic - covered), economic
    return area
