"""Finding a negotiation protocol by its name, in a module, a file or a submission."""

import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from voltrl.settings import SetupError
from voltrl.tasks.rice.bilateral import Bilateral
from voltrl.tasks.rice.club import Club
from voltrl.tasks.rice.files import read_source
from voltrl.tasks.rice.protocol import Protocol
from voltrl.utils.imports import import_class

_SHIPPED = {"none": Protocol, "bilateral": Bilateral, "club": Club}


class LoadedProtocol(NamedTuple):
    cls: type[Protocol]
    source: str
    """The source of the whole module that defines the class, for a submission."""


def load_protocol(name: str) -> LoadedProtocol:
    """Load a built-in protocol, or run `module:Class`, `file.py:Class` or `archive.zip:Class`."""
    place, _, class_name = name.rpartition(":")
    if Path(place).suffix.lower() not in (".py", ".zip"):
        cls = _SHIPPED.get(name) or import_class(name, Protocol)
        return LoadedProtocol(cls, inspect.getsource(sys.modules[place or cls.__module__]))
    source = read_source(Path(place))
    return LoadedProtocol(run_source(source, place, class_name), source)


def run_source(source: str, place: str, class_name: str) -> type[Protocol]:
    """Run a protocol's source as a module of its own, and return the class."""
    module = sys.modules["voltrl_protocol"] = ModuleType("voltrl_protocol")
    try:
        exec(compile(source, place, "exec"), vars(module))
    except (SyntaxError, ImportError) as error:
        raise SetupError(
            f"Cannot run the protocol in {place}: {error}. It must be a file that works alone."
        ) from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, Protocol)):
        raise SetupError(f"{place} has no Protocol called {class_name}. Name one that it has.")
    return found
