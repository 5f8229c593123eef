"""A curriculum's `set_attr` and `call`: making them on environments, and logging them for later.

A DataModule adds each call to a `CallLog`, which goes into checkpoints. A new environment, as in a
replaced worker or a continued run, is given the log's calls. Its `AppliedCalls` makes those that it
has not had yet, on the `Attribute` that each one names.

A call takes effect before the next rollout that is requested, so with workers up to
`rollout.max_lag` more use the old value. Episodes that are under way go on.

The log drops assignments that were overwritten, and counts a call that is repeated unchanged. Past
64 kB, a method that was called more than eight times keeps only its latest call. That is enough for
a setter: a method that only assigns its arguments, or one that its class names in `setter_methods`.
After any other, the run cannot continue or replace a worker. So if calls add up, keep their total
in the callback and pass it to `set_attr`.

A checkpoint holds numbers, text, arrays, and lists and dicts of those. Any other object must be
given again in a callback's `on_fit_start`. Without trust, a continued run restores only plain
attributes, and repeats a call or sets a property only if a callback has used that name in `setup`
or `on_fit_start`.
"""

import ast
import inspect
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from textwrap import dedent
from types import MemberDescriptorType
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv

from voltrl.envs.layers import layers
from voltrl.envs.saving import from_stored, to_stored
from voltrl.settings import SetupError
from voltrl.utils.errors import suggest

TRUST_ADVICE = "If you trust the run's author, pass --trust (in Python, trust=True)."

Series = tuple[str, bool, bool]
"""A kind of call: its name, whether that is a method, and whether evaluation gets it too."""


SETTERS = "setter_methods"
"""The attribute in which an environment lists the methods of which only the latest call matters."""
# Packages whose `__setattr__` only stores the value.
_STORE_PLAINLY = ("builtins", "torch", "torchrl")

# A method keeps all its calls until it has more than this many, and the log is this large.
_FEW_CALLS, _FEW_BYTES = 8, 64 << 10
_MOST_BYTES_AWAITING_EVALUATION = 32 << 20


class Attribute:
    """An attribute or a method of one environment or wrapper."""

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

    def is_plain_data(self) -> bool:
        """Whether a checkpoint can hold the value, and setting it runs none of the user's code."""
        if _runs_code_when_set(self.owner, self.name):
            return False
        try:
            to_stored(self.get())
        except SetupError:
            return False
        return True

    def is_setter(self) -> bool:
        """Whether a call of this method is known to overwrite all effects of the earlier calls."""
        return self.name in getattr(self.owner, SETTERS, ()) or _only_assigns(self.get())


class _InSubprocesses(Attribute):
    """An attribute of the copies in an `AsyncVectorEnv`, whose code cannot be inspected."""

    def get(self) -> Any:
        return self.owner.get_attr(self.name)

    def set(self, value: Any) -> None:
        self.restore([value] * self.owner.num_envs)

    def restore(self, value: Any) -> None:
        self.owner.set_attr(self.name, value)

    def call(self, arguments: tuple, keywords: dict[str, Any]) -> None:
        self.owner.call(self.name, *arguments, **keywords)

    def is_plain_data(self) -> bool:
        return False

    def is_setter(self) -> bool:
        declared = all(self.owner.call("has_wrapper_attr", SETTERS))
        return declared and all(self.name in names for names in self.owner.get_attr(SETTERS))


def _find_attributes(env: Any, name: str) -> list[Attribute]:
    """An attribute, on the outermost layers that have it. Set on a wrapper, it would be ignored."""

    def has_it(layer: Any) -> bool:
        return name in dir(layer) or inspect.getattr_static(layer, name, env) is not env

    found: list[Attribute] = []
    for layer in (searched := layers(env, stop_at=has_it)):
        if has_it(layer):
            found.append(Attribute(layer, name))
        elif isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
            found.append(_InSubprocesses(layer, name))
    if not found:
        known = {each for each in dir(searched[-1]) if not each.startswith("_")}
        raise SetupError(
            f"{type(searched[-1]).__name__} has no attribute {name}. {suggest(name, known)} "
            "To add one, set it in the constructor."
        )
    return found


def _runs_code_when_set(owner: Any, name: str) -> bool:
    """Whether an assignment would go through a property or the user's own `__setattr__`."""
    declared = inspect.getattr_static(type(owner), name, None)
    if inspect.isdatadescriptor(declared) and not isinstance(declared, MemberDescriptorType):
        return True
    storing = next(each for each in type(owner).__mro__ if "__setattr__" in vars(each))
    return storing.__module__.partition(".")[0] not in _STORE_PLAINLY


def _only_assigns(method: Any) -> bool:
    """Whether each statement of a method is `self.name = value`, and no value reads `self`."""
    if not inspect.ismethod(method):
        return False
    try:
        definition = ast.parse(dedent(inspect.getsource(method))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return False
    own = next(iter(method.__code__.co_varnames), None)
    for statement in definition.body[ast.get_docstring(definition) is not None :]:
        match statement:
            case ast.Assign([ast.Attribute(ast.Name(owner), name)], value) if owner == own:
                read = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
                if read & {own, "super"} or _runs_code_when_set(method.__self__, name):
                    return False
            case _:
                return False
    return True


class EnvCall(NamedTuple):
    """One `set_attr` or `call`, or several equal calls in a row."""

    name: str
    arguments: tuple
    keywords: dict[str, Any] | None
    """A method's keyword arguments; None for an assignment, whose value is the only argument."""
    evaluation: bool
    """Whether evaluation's environments get the call too."""
    earlier: int = 0
    """How many calls of this method came before, which shows an environment if it missed any."""
    times: int = 1
    """How often the call was made in a row."""
    number: int = 0
    """The call's place among all calls. Each repetition takes a number, and this is the first."""
    trusted: bool = True
    """False if the call comes from a checkpoint that the user has not said to trust."""

    @property
    def is_method(self) -> bool:
        return self.keywords is not None

    @property
    def series(self) -> Series:
        return self.name, self.is_method, self.evaluation

    @property
    def given(self) -> tuple[tuple, dict[str, Any] | None]:
        return self.arguments, self.keywords


class AppliedCalls:
    """The calls that one `BatchedEnv` has had, so that one sent twice is made only once."""

    def __init__(self) -> None:
        self._times_made: dict[Series, int] = {}
        """How many calls of each method the environments have had."""
        self._assigned: dict[str, int] = {}
        """The number of each attribute's latest assignment."""
        self._originals: dict[str, list[tuple[Attribute, Any]]] = {}
        """The values that the assigned attributes had at first."""

    def __bool__(self) -> bool:
        return bool(self._times_made or self._assigned)

    def apply(self, env: Any, calls: Iterable[EnvCall]) -> bool:
        """Make the calls that are new to the environment, and return whether there were any."""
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
        for attribute, value in (pair for pairs in self._originals.values() for pair in pairs):
            attribute.restore(value)
        self._originals, self._assigned = {}, {}

    def _times_owed(self, call: EnvCall) -> int:
        """How many of a call's repetitions the environments have not had yet."""
        if not call.is_method:
            return call.number > self._assigned.get(call.name, -1)
        return min(call.times, call.earlier + call.times - self._times_made.get(call.series, 0))

    def _assign(self, attributes: list[Attribute], call: EnvCall) -> None:
        if call.name not in self._originals:
            self._originals[call.name] = [(each, each.get()) for each in attributes]
        for attribute in attributes:
            # A copy for each, since an environment may change what it is given.
            attribute.set(*deepcopy(call.arguments))
        self._assigned[call.name] = call.number

    def _call(self, attributes: list[Attribute], call: EnvCall) -> None:
        missed = call.earlier > self._times_made.get(call.series, 0)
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
        self._times_made[call.series] = call.earlier + call.times


def _attributes(env: Any, call: EnvCall) -> list[Attribute]:
    """The attribute that a call names, in each of a `BatchedEnv`'s simulators."""
    return [found for each in env.simulators() for found in _find_attributes(each, call.name)]


class _Entry(NamedTuple):
    call: EnvCall
    size: int
    """The bytes that the call takes."""
    is_storable: bool
    """Whether a checkpoint can hold the call's arguments."""
    is_missing: bool = False
    """Whether the call was loaded without its arguments, so that the program must give them again.
    """


class CallLog:
    """The calls that a new environment needs to catch up with the others, in a bounded space.

    A method that is called too often keeps only its latest call. An environment that has missed the
    others takes that call if the method is known to be a setter, and refuses it otherwise.

    Args:
        send: passes a call to the training environments, and returns False if there are none now.
    """

    def __init__(self, send: Callable[[EnvCall], bool]) -> None:
        self._send = send
        self._entries: list[_Entry] = []
        self._counts: Counter[Series] = Counter()
        """How often each method has been called, including the calls that were dropped."""
        self._next_number = 0
        self._evaluated = 0
        """The number of the first call that evaluation has not been given."""
        self._shortened: set[Series] = set()
        """The methods that keep only their latest call."""
        self._awaiting_evaluation: list[_Entry] = []
        """Calls that were dropped since the last evaluation, whose environments still need them."""
        self._latest_own: dict[Series, EnvCall] = {}
        """The latest call of each series that this program made, as opposed to a checkpoint."""

    @property
    def is_whole(self) -> bool:
        """Whether no method's call has been dropped, so that any new environment can catch up."""
        kept = sum(entry.call.times for entry in self._entries if entry.call.is_method)
        return kept == self._counts.total()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    @property
    def has_methods(self) -> bool:
        """Whether any method has been called. Unlike an assignment, that cannot be undone."""
        return bool(self._counts.total())

    def add(self, name: str, arguments: tuple, keywords: Any, evaluation: bool) -> None:
        """Send a call to the training environments, and log it. An assignment has no `keywords`."""
        call = EnvCall(_checked_name(name), *deepcopy((arguments, keywords)), evaluation)
        for place, old in enumerate(self._entries):
            if old.is_missing and old.call.series == call.series:
                # The program is giving again what the checkpoint could not hold.
                call = old.call._replace(arguments=call.arguments, keywords=call.keywords)
                self._send(call := call._replace(trusted=True))
                self._entries[place], self._latest_own[call.series] = _entry(call), call
                return
        call = call._replace(earlier=self._counts[call.series], number=self._next_number)
        # The call is sent first, so that one which raises is not logged.
        was_sent = self._send(call)
        self._latest_own[call.series] = call
        self._append(_entry(call))
        if was_sent or not self._shortened:
            self._drop_overwritten()
        while was_sent and (series := self._next_to_shorten()):
            self._shortened.add(series)
            self._drop_overwritten()

    def for_training(self) -> list[EnvCall]:
        """The calls that a new training environment needs."""
        return self._replayable(self._entries)

    def for_evaluation(self) -> list[EnvCall]:
        """The calls for an evaluation that is about to start. It then counts as having them."""
        self.require_given_again()
        entries = sorted(self._entries + self._awaiting_evaluation, key=lambda x: x.call.number)
        self._evaluated, self._awaiting_evaluation = self._next_number, []
        return [call for call in self._replayable(entries) if call.evaluation]

    def already_evaluated(self) -> list[EnvCall]:
        """The calls that evaluation has had, and whose effects its saved environments contain."""
        return [
            call._replace(times=times)
            for call in self.for_training()
            if call.evaluation and (times := call.times - self._times_unevaluated(call))
        ]

    def require_given_again(self) -> None:
        """Refuse to go on until the program has given each object that the checkpoint lacks."""
        missing = {entry.call.series: entry.call for entry in self._entries if entry.is_missing}
        for series, call in missing.items():
            if series not in self._latest_own:
                raise _not_given(call, 1)
        if missing:
            self._entries = [entry for entry in self._entries if not entry.is_missing]
        for series in missing:
            # The program gave fewer objects than the run had. This leaves a gap in the count, which
            # only a setter passes.
            call = self._latest_own[series]
            self._counts[series] += call.is_method
            self.add(call.name, *call.given, call.evaluation)

    def state_dict(self) -> list[Any]:
        state = []
        for call, _, is_storable, _ in self._entries:
            given = call.given if is_storable else (None, {} if call.is_method else None)
            counts = (call.earlier, call.times, self._times_unevaluated(call))
            state.append(to_stored((call.name, *given, call.evaluation, *counts)))
        return state

    def load_state_dict(self, state: list[Any], trust: bool) -> None:
        """Replace the log with a checkpoint's.

        The program's calls so far are kept only for names that the checkpoint does not have, or
        whose arguments it lacks. Otherwise the start of a curriculum would undo its progress.
        """
        before = [entry.call for entry in self._entries if entry.call.series in self._latest_own]
        self._entries, self._counts, self._evaluated = [], Counter(), self._next_number
        self._awaiting_evaluation = []
        for stored in state:
            self._restore(trust, *from_stored(stored))
        missing = Counter(entry.call.series for entry in self._entries if entry.is_missing)
        names = {entry.call.name for entry in self._entries}
        for call in before:
            if missing[call.series] > 0 or call.name not in names:
                missing[call.series] -= 1
                for _ in range(call.times):
                    self.add(call.name, *call.given, call.evaluation)

    def _restore(
        self,
        trust: bool,
        name: str,
        arguments: tuple | None,
        keywords: dict[str, Any] | None,
        evaluation: bool,
        earlier: int = 0,
        times: int = 1,
        unevaluated: int = 0,
    ) -> None:
        """Append a call from a checkpoint. Its `arguments` are None if they could not be stored."""
        call = EnvCall(_checked_name(name), arguments or (), keywords, evaluation, times=times)
        earlier = max(earlier, self._counts[call.series])
        call = call._replace(earlier=earlier, number=self._next_number, trusted=trust)
        missing = _Entry(call, 0, is_storable=False, is_missing=True)
        self._append(missing if arguments is None else _entry(call))
        if unevaluated < times:
            self._evaluated = self._next_number - unevaluated

    def _append(self, entry: _Entry) -> None:
        """Add an entry, or count it in the last one if it repeats that."""
        call = entry.call
        if call.is_method:
            self._counts[call.series] = call.earlier + call.times
        self._next_number += call.times
        if self._entries and _repeats(entry, last := self._entries[-1]):
            call = self._entries.pop().call._replace(times=last.call.times + call.times)
        self._entries.append(entry._replace(call=call))

    def _replayable(self, entries: list[_Entry]) -> list[EnvCall]:
        """The entries' calls, for repeating. An untrusted call of a method is refused."""
        calls: list[EnvCall] = []
        missing: list[EnvCall] = []
        own = {series[:2] for series in self._latest_own}
        for call, _, _, is_missing in entries:
            if is_missing:
                missing.append(call)
                continue
            call = call._replace(trusted=call.trusted or call.series[:2] in own)
            if call.is_method and not call.trusted:
                raise SetupError(
                    f"The checkpoint calls the environment's method {call.name}, as a curriculum "
                    f"did before. {TRUST_ADVICE}"
                )
            if call.is_method and missing:
                # The method may read the missing object, so that must be given first.
                times = sum(x.is_missing and x.call.series == missing[0].series for x in entries)
                raise _not_given(missing[0], times)
            calls.append(call)
        return calls

    def _times_unevaluated(self, call: EnvCall) -> int:
        """How many of a call's repetitions evaluation has not been given."""
        return min(max(call.number + call.times - self._evaluated, 0), call.times)

    def _next_to_shorten(self) -> Series | None:
        """The method that is to keep only its latest call, or None if the log is small enough."""
        latest = {entry.call.series: entry.size for entry in self._entries}
        if sum(entry.size for entry in self._entries) - sum(latest.values()) <= _FEW_BYTES:
            return None
        counts = Counter(entry.call.series for entry in self._entries if entry.call.is_method)
        many = [x for x, count in counts.most_common() if count > _FEW_CALLS]
        return next((series for series in many if series not in self._shortened), None)

    def _drop_overwritten(self) -> None:
        """Drop assignments that nothing can have read, and the older calls of shortened methods."""
        kept: list[_Entry] = []
        overwritten: set[Series] = set()
        seen: set[Series] = set()
        for entry in reversed(self._entries):
            call, series = entry.call, entry.call.series
            if series in overwritten:
                if self._shortened and call.evaluation and self._times_unevaluated(call):
                    self._awaiting_evaluation.append(entry)
                continue
            if call.is_method and not (series in self._shortened and series in seen):
                # The method may have read what was set before it.
                overwritten = set()
            if not call.is_method:
                overwritten |= {series, (call.name, False, False)}
            elif series in self._shortened:
                overwritten.add(series)
            seen.add(series)
            kept.append(entry)
        self._entries = kept[::-1]
        if sum(entry.size for entry in self._awaiting_evaluation) > _MOST_BYTES_AWAITING_EVALUATION:
            self._awaiting_evaluation = []


def _checked_name(name: str) -> str:
    if not name.isidentifier() or name.startswith("__"):
        raise SetupError(f"{name!r} is not the name of an attribute or a method. Give one.")
    return name


def _entry(call: EnvCall) -> _Entry:
    try:
        to_stored(call.given)
    except SetupError:
        # The size of such an object is unknown, so it counts as large.
        return _Entry(call, _FEW_BYTES, is_storable=False)
    return _Entry(call, len(pickle.dumps(call)), is_storable=True)


def _repeats(new: _Entry, old: _Entry) -> bool:
    """Whether a call is the same as the one just before, as `level_up()` called twice is."""
    then, now = old.call, new.call
    follows = (then.earlier + then.times, then.number + then.times) == (now.earlier, now.number)
    if not (follows and now.series == then.series and new.is_storable and old.is_storable):
        return False
    return now.is_method and pickle.dumps(now.given) == pickle.dumps(then.given)


def _not_given(call: EnvCall, times: int) -> SetupError:
    how = f"call({call.name!r}, ..." if call.is_method else f"set_attr({call.name!r}, ..."
    return SetupError(
        f"The run gave its environments' {call.name} an object that a checkpoint cannot hold. To "
        f"continue, give it again in a callback's on_fit_start: trainer.datamodule.{how}"
        f"{', evaluation=True' if call.evaluation else ''})."
        + (f" Do so for each of the {times} objects, in their order." if times > 1 else "")
    )
