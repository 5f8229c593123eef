"""The numbers that a setting takes, declared on its field."""

import math
import weakref
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from inspect import get_annotations
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, cast, get_args

from voltrl.utils.errors import SetupError
from voltrl.utils.flat import default_of

# The fields that each object was given, by its id. Its own `vars` must hold only its fields.
_PASSED: dict[int, set[str]] = {}
_CHOSEN: dict[int, list[str]] = {}


@dataclass(frozen=True)
class Range:
    """The numbers that a setting takes, as in `lr: Annotated[float, Range(above=0)] = 0.1`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def require(self, name: str, value: object) -> None:
        """Refuse a number that is outside the range, NaN or infinite."""
        if isinstance(value, int | float) and not (
            math.isfinite(value)
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
        ):
            limits = (f"{word} {x}" for word, x in vars(self).items() if x is not None)
            wanted = " and ".join(limits).replace("_", " ")
            raise SetupError(f"{name}={value} is out of range. Use a number {wanted}.")


PositiveInt = Annotated[int, Range(at_least=1)]
NonNegativeInt = Annotated[int, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]


@dataclass
class Settings:
    """A dataclass whose fields are held to the `Range` that it, or any base, gives them."""

    _prefix: ClassVar[str]

    def __init_subclass__(cls, prefix: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._prefix = prefix or getattr(cls, "_prefix", "")

    def __new__(cls, *values: Any, **named: Any) -> Self:
        new = super().__new__(cls)
        in_order = (each.name for each in fields(cls) if not each.kw_only)
        _PASSED[id(new)] = {*islice(in_order, len(values)), *named}
        weakref.finalize(new, _PASSED.pop, id(new), None)
        return new

    def given_fields(self) -> list[str]:
        """The fields that were passed or changed, which tuned values must not replace."""
        if id(self) in _CHOSEN:
            return _CHOSEN[id(self)]
        passed = _PASSED.get(id(self), ())
        return [
            each.name
            for each in fields(self)
            if each.name in passed or repr(getattr(self, each.name)) != repr(default_of(each))
        ]

    def set_given_fields(self, names: list[str]) -> None:
        """Say which fields the user chose, for settings that were built with every field."""
        _CHOSEN[id(self)] = names
        weakref.finalize(self, _CHOSEN.pop, id(self), None)

    def __post_init__(self) -> None:
        for name, limits in _ranges(cast(Any, type(self))).items():
            limits.require(self._prefix + name, getattr(self, name))


@cache
def _ranges(cls: Any) -> dict[str, Range]:
    found = {}
    for base in reversed(cls.__mro__):
        # A user's postponed annotation may name something that only a type checker imports.
        with suppress(NameError):
            for name, hint in get_annotations(base, eval_str=True).items():
                for part in (x for each in (hint, *get_args(hint)) for x in get_args(each)):
                    if isinstance(part, Range):
                        found[name] = part
    return found
