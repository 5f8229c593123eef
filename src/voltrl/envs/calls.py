"""Setting attributes of environments and calling their methods, as a curriculum does."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NamedTuple

from voltrl.envs.attributes import SETTERS, Attribute, find_attribute
from voltrl.settings import SetupError

TRUST_ADVICE = "If you trust the run's author, pass --trust (in Python, trust=True)."

Series = tuple[str, bool, bool]
"""A name, whether it is a method's, and whether evaluation's environments get the calls too."""


class EnvCall(NamedTuple):
    name: str
    arguments: tuple
    keywords: dict[str, Any] | None
    """None if the attribute is to be set to the only argument."""
    evaluation: bool
    """Whether evaluation's environments get it too."""
    earlier: int = 0
    """How many calls of a method's series came before it, which shows whether any were missed."""
    times: int = 1
    """How often it was made in a row."""
    number: int = 0
    """Its place among all calls. Each of its `times` takes a number, and this is the first."""
    trusted: bool = True

    @property
    def is_method(self) -> bool:
        return self.keywords is not None

    @property
    def series(self) -> Series:
        return self.name, self.is_method, self.evaluation


class AppliedCalls:
    """Makes each call once in a batch of environments, however often it is passed."""

    def __init__(self) -> None:
        self._made: dict[Series, int] = {}
        """How many calls of each method's series the environments have had."""
        self._assigned: dict[str, int] = {}
        """The number of each attribute's latest assignment."""
        self._before: dict[str, list[tuple[Attribute, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._made or self._assigned)

    def apply(self, env: Any, calls: Iterable[EnvCall]) -> bool:
        """Returns whether any was new."""
        new = [call for call in calls if self._times_owed(call) > 0]
        for call in (call for call in new if not call.trusted):
            if not all(each.is_plain_data() for each in _attributes(env, call)):
                raise SetupError(
                    f"The checkpoint sets the environment's {call.name}, which is not known to be "
                    f"plain data, so that could run the environment's code. {TRUST_ADVICE}"
                )
        for call in new:
            attributes = _attributes(env, call)
            if call.keywords is None:
                self._assign(attributes, call)
            else:
                self._call(attributes, call)
        return bool(new)

    def undo_assignments(self) -> None:
        for attribute, value in (pair for pairs in self._before.values() for pair in pairs):
            attribute.restore(value)
        self._before, self._assigned = {}, {}

    def _times_owed(self, call: EnvCall) -> int:
        if not call.is_method:
            return call.number > self._assigned.get(call.name, -1)
        return min(call.times, call.earlier + call.times - self._made.get(call.series, 0))

    def _assign(self, attributes: list[Attribute], call: EnvCall) -> None:
        if call.name not in self._before:
            self._before[call.name] = [(each, each.get()) for each in attributes]
        for attribute in attributes:
            # A copy for each, since an environment may change what it is given.
            attribute.set(*deepcopy(call.arguments))
        self._assigned[call.name] = call.number

    def _call(self, attributes: list[Attribute], call: EnvCall) -> None:
        missed = call.earlier > self._made.get(call.series, 0)
        if missed and not all(each.is_setter() for each in attributes):
            raise SetupError(
                f"These environments need the run's earlier calls of {call.name}, which were too "
                "many or could not be stored. If only its latest call matters, give the class "
                f'that has it the attribute {SETTERS} = ["{call.name}"], and continue the run. If '
                "its calls add up, pass their total to set_attr instead, in a new run that has "
                "this one as init_from."
            )
        for attribute in attributes:
            for _ in range(self._times_owed(call)):
                attribute.call(*deepcopy((call.arguments, call.keywords or {})))
        self._made[call.series] = call.earlier + call.times


def _attributes(env: Any, call: EnvCall) -> list[Attribute]:
    return [find_attribute(each, call.name) for each in env.simulators()]
