"""Setting attributes of environments and calling their methods, as a curriculum does."""

import inspect
import logging
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import count, islice
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv

from voltrl.envs.saving import from_stored, to_stored
from voltrl.settings import SetupError
from voltrl.settings.checks import suggest

# Where the libraries' wrappers keep what they wrap.
_INNER = ("env", "aec_env", "base_env", "_env")
_MOST_LAYERS = 64

_log = logging.getLogger(__name__)


class EnvCall(NamedTuple):
    number: int
    name: str
    arguments: tuple
    keywords: dict[str, Any] | None
    """None if the attribute is to be set to the only argument."""
    evaluation: bool
    """Whether evaluation's environments get it too."""


class CallLog:
    """All the calls of a run, which bring a new environment to where the others are."""

    def __init__(self) -> None:
        self.calls: list[EnvCall] = []
        self._numbers = count()
        self._stored: dict[int, Any] = {}
        self._unsaved: set[str] = set()

    def add(self, name: str, arguments: tuple, keywords: Any, evaluation: bool) -> EnvCall:
        if not name.isidentifier() or name.startswith("__"):
            raise SetupError(f"{name!r} is not the name of an attribute or a method. Give one.")
        call = EnvCall(next(self._numbers), name, *deepcopy((arguments, keywords)), evaluation)
        if keywords is None:
            self._drop_overwritten(call)
        self.calls.append(call)
        try:
            self._stored[call.number] = to_stored(call[1:])
        except SetupError:
            if name not in self._unsaved:
                text = "Warning: %s is given an object that a checkpoint cannot hold. %s"
                _log.warning(text, name, "If the run is continued, give it again.")
            self._unsaved.add(name)
        return call

    def for_evaluation(self) -> list[EnvCall]:
        return [call for call in self.calls if call.evaluation]

    def state_dict(self) -> list[Any]:
        return [self._stored[call.number] for call in self.calls if call.number in self._stored]

    def load_state_dict(self, state: list[Any]) -> None:
        """What a program has set before it continues a run yields to what the run set later."""
        saved, before = [from_stored(each) for each in state], self.calls
        self.calls, self._stored, names = [], {}, {name for name, *_ in saved}
        for call in [*saved, *(each[1:] for each in before if each.name not in names)]:
            self.add(*call)

    def _drop_overwritten(self, new: EnvCall) -> None:
        for place in reversed(range(len(self.calls))):
            old = self.calls[place]
            if old.keywords is not None:
                # That method may have read the value.
                return
            if old.name == new.name and old.evaluation <= new.evaluation:
                self._stored.pop(self.calls.pop(place).number, None)


class AppliedCalls:
    """Makes each call once in a batch of environments, however often it is passed."""

    def __init__(self) -> None:
        self._made: set[int] = set()
        self._assigned: set[int] = set()
        self._before: dict[str, list[tuple[_Attribute, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._made or self._assigned)

    def apply(self, env: Any, calls: Iterable[EnvCall]) -> bool:
        """Returns whether any was new."""
        new = [
            call
            for call in calls
            if not (call.number in self._made or call.number in self._assigned)
        ]
        for call in new:
            attributes = [_find(each, call.name) for each in env.simulators()]
            if call.keywords is None and call.name not in self._before:
                self._before[call.name] = [(each, each.get()) for each in attributes]
            for attribute in attributes:
                # A copy for each, since an environment may change what it is given.
                arguments, keywords = deepcopy((call.arguments, call.keywords))
                if keywords is None:
                    attribute.set(*arguments)
                else:
                    attribute.call(arguments, keywords)
            (self._assigned if call.keywords is None else self._made).add(call.number)
        return bool(new)

    def undo_assignments(self) -> None:
        for attribute, value in (pair for pairs in self._before.values() for pair in pairs):
            attribute.restore(value)
        self._before, self._assigned = {}, set()


class _Attribute:
    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    def get(self) -> Any:
        return getattr(self.owner, self.name)

    def set(self, value: Any) -> None:
        setattr(self.owner, self.name, value)

    restore = set

    def call(self, arguments: tuple, keywords: dict[str, Any]) -> None:
        if not callable(method := self.get()):
            raise SetupError(f"The environment's {self.name} is not a method. Use set_attr.")
        method(*arguments, **keywords)


class _InSubprocesses(_Attribute):
    def get(self) -> Any:
        return self.owner.get_attr(self.name)

    def set(self, value: Any) -> None:
        self.restore([value] * self.owner.num_envs)

    def restore(self, value: Any) -> None:
        self.owner.set_attr(self.name, value)

    def call(self, arguments: tuple, keywords: dict[str, Any]) -> None:
        self.owner.call(self.name, *arguments, **keywords)


def _find(env: Any, name: str) -> _Attribute:
    """On the layer that has it. Set on a wrapper, it would never reach the environment."""
    layers = list(islice(_layers(env), _MOST_LAYERS))
    for layer in layers:
        if name in dir(layer) or inspect.getattr_static(layer, name, env) is not env:
            return _Attribute(layer, name)
        if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
            return _InSubprocesses(layer, name)
    known = {each for each in dir(layers[-1]) if not each.startswith("_")}
    raise SetupError(
        f"{type(layers[-1]).__name__} has no attribute {name}. {suggest(name, known)} "
        "To add one, set it in the constructor."
    )


def _layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {}) | getattr(env, "__dict__", {}).get("_modules", {})
        env = next((own[key] for key in _INNER if key in own), None)
