"""Classes and functions that are named by import path."""

import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from voltrl.utils.errors import SetupError
from voltrl.utils.exports import public_path

# Given `list[Any]`, jsonargparse would build any class that an entry names.
Entries = list
"""A list of which each entry is an import path, or {path: IMPORT_PATH, ARGUMENT: VALUE, ...}."""

GIVEN: dict[str, Any] = {}
"""The program's own objects, under the names that `objects.name_of` has given them."""
_TAG = re.compile(r"#([0-9a-f]{8}|object)(?=>?$)")

_FIX = "Write it as module.Name, and run from a folder where that module can be imported."


def class_path(cls: type) -> str:
    return public_path(f"{cls.__module__}.{cls.__qualname__}")


def import_object(path: str, what: str = "", fix: Callable[[], str] = lambda: _FIX) -> Any:
    """What lies at `my_module.Name` or `my_module:Name`. An error puts `what` before the path."""
    if path in GIVEN:
        return GIVEN[path]
    if is_object(path):
        # A notebook that has been restarted may have defined it again.
        module, _, name = untagged(path).partition(":")
        if module == "__main__" and hasattr(sys.modules[module], name):
            return getattr(sys.modules[module], name)
        raise SetupError(
            f"{what}{path} was an object in the Python program that trained this run. Give an "
            "import path in its place, or pass it to voltrl.evaluate in Python."
        )
    try:
        return pkgutil.resolve_name(path)
    except SetupError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"Cannot import {what}{path}: {error}. {fix()}") from error


def is_object(path: str) -> bool:
    """Whether it is the name of a program's object, which another program cannot import."""
    return _TAG.search(path) is not None


def untagged(name: str) -> str:
    """An object's name as it is shown to the user. Other text stays as it is."""
    return _TAG.sub("", name)


def as_recorded(value: Any) -> Any:
    """Settings as a run folder records them, where an object's tag would mean nothing."""
    if isinstance(value, dict):
        return {key: as_recorded(part) for key, part in value.items()}
    if isinstance(value, list):
        return [as_recorded(part) for part in value]
    return _TAG.sub("#object", value) if isinstance(value, str) and value in GIVEN else value


def find_object(path: str) -> Any:
    """As `import_object`, but None if there is nothing."""
    with suppress(SetupError):
        return import_object(path)


def given_object(value: Any) -> Any:
    """The program's object that a name stands for. Any other value is returned as it is."""
    return GIVEN.get(value, value) if isinstance(value, str) and is_object(value) else value


def import_class(path: str, base: type) -> Any:
    found = import_object(path)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SetupError(f"{path} is not a subclass of {class_path(base)}. Name one that is.")
    return found


def lazy_attributes(module: str, names: Collection[str]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports the module when one of those names is first used."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module.rpartition('.')[0]!r} has no attribute {name!r}")
        return import_object(f"{module}:{name}")

    return find


@contextmanager
def checking_arguments(name: str, fix: str) -> Iterator[None]:
    """Explain a call of the user's code with the wrong arguments. Other errors pass as they are."""
    try:
        yield
    except TypeError as error:
        if "argument" not in str(error):
            raise
        # Gymnasium adds all the arguments to the text.
        raise SetupError(f"{name}: {str(error).partition(' was raised from')[0]}. {fix}") from error


def read_entries(setting: str, given: Entries) -> list[tuple[str, dict[str, Any]]]:
    """Each entry's import path and arguments."""
    found = []
    for entry in given:
        arguments = dict(entry) if isinstance(entry, dict) else {"path": entry}
        if not isinstance(path := arguments.pop("path", None), str):
            raise SetupError(
                f"{setting} has {entry}, which names no class. Write my_module.MyClass, or "
                "{path:my_module.MyClass,size:4} with arguments."
            )
        found.append((path, arguments))
    return found


def entry_paths(setting: str, given: Entries) -> list[str]:
    return [path for path, _ in read_entries(setting, given)]


def factories(setting: str, given: Entries, base: type | None = None) -> list[Callable[..., Any]]:
    """For each entry, a function that calls what it names with its arguments after any others."""

    def make(path: str, arguments: dict[str, Any], *first: Any) -> Any:
        found = import_class(path, base) if base else import_object(path, f"{setting}=")
        with checking_arguments(path, f"Write it as {{path:{path},NAME:VALUE}}."):
            return found(*first, **arguments)

    return [partial(make, *entry) for entry in read_entries(setting, given)]
