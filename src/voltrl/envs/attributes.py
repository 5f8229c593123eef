"""An environment's attributes and methods, on whichever of its wrappers has them."""

import ast
import inspect
from collections.abc import Iterator
from itertools import islice
from textwrap import dedent
from types import MemberDescriptorType
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from voltrl.envs.saving import to_stored
from voltrl.settings import SetupError
from voltrl.utils.errors import suggest

SETTERS = "setter_methods"
"""The attribute in which an environment names the methods of which only the latest call matters."""
# Where the libraries' wrappers keep what they wrap.
_INNER = ("env", "aec_env", "base_env", "_env")
_MOST_LAYERS = 64
# The packages whose `__setattr__` only stores the value.
_STORE_PLAINLY = ("builtins", "torch", "torchrl")


class Attribute:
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
        """Whether it holds what a checkpoint can, and setting it runs no environment's code."""
        if _runs_code_when_set(self.owner, self.name):
            return False
        try:
            to_stored(self.get())
        except SetupError:
            return False
        return True

    def is_setter(self) -> bool:
        """Whether a call of this method is known to leave no trace of the calls before it."""
        return self.name in getattr(self.owner, SETTERS, ()) or _only_assigns(self.get())


class _InSubprocesses(Attribute):
    """Its code cannot be inspected from this process."""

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


def find_attribute(env: Any, name: str) -> Attribute:
    """On the layer that has it. Set on a wrapper, it would never reach the environment."""
    layers = list(islice(_layers(env), _MOST_LAYERS))
    for layer in layers:
        if name in dir(layer) or inspect.getattr_static(layer, name, env) is not env:
            return Attribute(layer, name)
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


def _runs_code_when_set(owner: Any, name: str) -> bool:
    declared = inspect.getattr_static(type(owner), name, None)
    if inspect.isdatadescriptor(declared) and not isinstance(declared, MemberDescriptorType):
        return True
    storing = next(each for each in type(owner).__mro__ if "__setattr__" in vars(each))
    return storing.__module__.partition(".")[0] not in _STORE_PLAINLY


def _only_assigns(method: Any) -> bool:
    """Whether each statement is `self.name = value`, and no value reads the environment."""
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
