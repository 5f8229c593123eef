"""The settings that a search varies, and their values as Optuna draws them."""

from collections.abc import Mapping
from typing import Any

from voltrl.utils.errors import SetupError, missing_extra
from voltrl.utils.flat import Flat
from voltrl.utils.objects import as_plain

try:
    from optuna.distributions import (
        BaseDistribution,
        CategoricalDistribution,
        FloatDistribution,
        IntDistribution,
    )
except ModuleNotFoundError as error:
    raise missing_extra("A search", "optuna") from error


class Space:
    """Each setting has a list of values, or one of Optuna's ranges.

    Optuna draws a place in a list, so that a stored search holds only numbers. It takes a list that
    has numbers to be in order, and so learns of a value from its neighbours.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not given:
            raise SetupError("There is nothing to search. Give values, as in algo.lr=0.001,0.01.")
        self._given = {key: _checked(key, values) for key, values in given.items()}
        self.distributions = {key: _distribution(values) for key, values in self._given.items()}

    @classmethod
    def around(cls, usual: Mapping[str, list[Any]], start: Flat, fixed: set[str]) -> "Space":
        """An algorithm's own space, with the values to `start` from, and less what is `fixed`."""
        free = (key for key in usual if key in start and key not in fixed)
        return cls({key: _including(usual[key], start[key]) for key in free})

    def settings(self, drawn: Mapping[str, Any]) -> Flat:
        """The settings that Optuna's parameters stand for."""
        each = ((key, self._given[key], drawn[key]) for key in self._given if key in drawn)
        # Three digits are as good as all, and can be typed.
        return {
            key: given[x] if isinstance(given, list) else x if type(x) is int else float(f"{x:.3g}")
            for key, given, x in each
        }

    def drawn(self, settings: Flat) -> dict[str, Any]:
        """Optuna's parameters for those of these settings whose values are in the space."""
        found: dict[str, Any] = {}
        for key, given in self._given.items():
            value = settings.get(key)
            if isinstance(given, list):
                found |= {key: given.index(value)} if value in given else {}
            elif _is_number(value) and given.low <= value <= given.high:
                is_a_step = not (given.step and (value - given.low) % given.step)
                found |= {key: value} if is_a_step else {}
        return found

    def samples(self) -> list[Flat]:
        """Each setting by itself at each of its listed values, or at the ends of its range."""
        ends = {k: x if isinstance(x, list) else [x.low, x.high] for k, x in self._given.items()}
        return [{key: value} for key, values in ends.items() for value in values]

    def described(self) -> dict[str, str]:
        return {key: repr(as_plain(x) if type(x) is list else x) for key, x in self._given.items()}


def _checked(key: str, values: Any) -> Any:
    values = list(values.choices) if isinstance(values, CategoricalDistribution) else values
    if isinstance(values, FloatDistribution | IntDistribution):
        return values
    if isinstance(values, list) and values:
        return sorted(set(values)) if all(map(_is_number, values)) else values
    raise SetupError(
        f"The search cannot try {values!r:.60} for {key}. Give a list of values, or Optuna's "
        "FloatDistribution or IntDistribution."
    )


def _distribution(values: Any) -> BaseDistribution:
    if not isinstance(values, list):
        return values
    if any(map(_is_number, values)):
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))


def _including(values: list[Any], own: Any) -> list[Any]:
    if own in values:
        return values
    above = (n for n, x in enumerate(values) if _is_number(x) and _is_number(own) and x > own)
    place = next(above, len(values) if _is_number(own) else len(values) // 2)
    return [*values[:place], own, *values[place:]]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
