"""Which code a stored run may import. A run that was received must not choose that by itself."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from voltrl.utils.errors import SetupError
from voltrl.utils.references import MODEL_FILE, locate

Trust = bool | Collection[str]
"""In everything, in nothing, or in just these import paths."""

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
    """Whether importing it would run a file in that folder. Nothing is imported to find out.

    What is named through a folder above it counts too, as `a.module` does for the run `a/seed0`.
    """
    above = Path.cwd() / re.split("[.:]", name)[0]
    folder = above if is_inside(received, above) else received
    return any(is_inside(file, folder) for file in _files(name))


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

    Not if that was `received`, even for a module that the user has `named`: libraries would also
    import whatever they find there under the names of their optional packages.
    """
    if not received:
        sys.path.append(str(Path.cwd()))
        return
    for name in named:
        require_trust(name, not lies_with(name, Path.cwd()))
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
    # Or the interpreters that start the workers would look here first.
    os.environ["PYTHONSAFEPATH"] = "1"


def is_inside(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) or path.resolve().is_relative_to(folder.resolve())


def _files(name: str) -> Iterator[Path]:
    """Those that importing it would run: the module's own, and its packages'."""
    folders = [*sys.path, str(Path.cwd())]
    for part in name.partition(":")[0].split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin:
            yield Path(spec.origin).absolute()
        folders = list(spec.submodule_search_locations or ())
