"""Which code a stored run may import. A run that was received must not choose that by itself."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from voltrl.utils.errors import SetupError
from voltrl.utils.imports import find_object
from voltrl.utils.references import MODEL_FILE, locate

Trust = bool | Collection[str]
"""What may be imported: everything, nothing, or just these import paths."""

_ENV_CLASSES = {("gymnasium", "Env"), ("pettingzoo", "ParallelEnv"), ("pettingzoo", "AECEnv")}
_FILES_OF_A_RUN = ("summary.json", "config.yaml", "metrics.csv")


def require_trust(
    path: str, trust: Trust, fix: str = "pass --trust (in Python, trust=True)"
) -> None:
    if not (trust if isinstance(trust, bool) else path in trust):
        raise SetupError(
            f"This run needs {path}, and importing that runs its code. If you trust the run, {fix}."
        )


def received_with(run: str | os.PathLike[str]) -> Path:
    """The folder that is taken to have come from wherever a run came from."""
    path = Path(os.path.abspath(locate(run)))  # noqa: PTH100, since links are not to be followed
    if path.is_dir():
        return path
    if path.name == MODEL_FILE and path.parent.name.isdigit():
        return path.parents[2]
    for folder in path.parents[: 1 + (path.parent.name == "checkpoints")]:
        if any((folder / name).exists() for name in _FILES_OF_A_RUN):
            return folder
    # A lone file that was put among the user's own brings nothing with it.
    return path if is_inside(Path.cwd(), path.parent) else path.parent


def lies_with(name: str, received: Path) -> bool:
    """Whether importing the name would run a file in `received`. Nothing is imported.

    What is named through a folder above it counts too, as `a.module` does for the run `a/seed0`.
    """
    above = Path.cwd() / re.split("[.:]", name)[0]
    folder = above if is_inside(received, above) else received
    return any(is_inside(file, folder) for file in _files(name))


def unless_an_environment(env_id: str) -> list[str]:
    """The id in a list if it needs trust, as anything does that is called and is no environment.

    This imports its module, as making the environment would.
    """
    if "__main__" in env_id:
        # Importing a package's program would run it.
        return [env_id]
    if (found := find_object(env_id)) is None:
        return []
    if isinstance(found, ModuleType):
        harmless = hasattr(found, "parallel_env") or hasattr(found, "raw_env")
    else:
        bases = ((c.__module__.split(".")[0], c.__name__) for c in getattr(found, "__mro__", ()))
        harmless = not _ENV_CLASSES.isdisjoint(bases)
    return [] if harmless else [env_id]


def is_run_folder(folder: Path) -> bool:
    """Whether it has a file that only voltrl writes there, and another of a run's beside it."""
    names = (*_FILES_OF_A_RUN, "defaults.json", "checkpoints")
    found = {name for name in names if (folder / name).exists()}
    own = found & {"summary.json", "defaults.json"}
    return bool(own) and ("checkpoints" in found or len(found) > 2)


def run_folder_of(path: Path) -> Path | None:
    """The run folder that a path is or lies in. Beside a `config.yaml`, any trace of one counts."""
    traces = ("summary.json", "defaults.json", "metrics.csv", "checkpoints/last.ckpt")
    for place in (path.absolute(), path.resolve()):
        if place.name == "config.yaml" and any((place.parent / name).exists() for name in traces):
            return place.parent
        if folder := next(filter(is_run_folder, (place, *place.parents)), None):
            return folder
    return None


def import_from_here(received: bool, named: Iterable[str]) -> None:
    """Let `env.id=my_module:MyEnv` find a module in the current folder.

    If that folder was `received`, it is kept off the path, and a module in it that the user has
    `named` is refused. Libraries would import any file there that has an optional package's name.
    """
    if not received:
        sys.path.append(str(Path.cwd()))
        return
    for name in named:
        require_trust(name, not lies_with(name, Path.cwd()))
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
    # Otherwise the interpreters that start the workers would look here first.
    os.environ["PYTHONSAFEPATH"] = "1"


def is_inside(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) or path.resolve().is_relative_to(folder.resolve())


def _files(name: str) -> Iterator[Path]:
    """The files that importing a name would run: the module's own, and its packages'."""
    folders = [*sys.path, str(Path.cwd())]
    for part in name.partition(":")[0].split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin:
            yield Path(spec.origin).absolute()
        folders = list(spec.submodule_search_locations or ())
