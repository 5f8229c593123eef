"""Choosing the folder that a command trains in, and keeping other commands out of it."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from voltrl.runs.stored import read_run
from voltrl.settings import SetupError

HOME = Path("lightning_logs")
_FOLDERS_VARIABLE = "VOLTRL_RUN_FOLDERS"

_folders: list[str] = []
"""The folders of this process's runs so far, one for each call of `train`."""


class Place(NamedTuple):
    path: Path
    found_again: bool
    """Whether the program is being run once more, as a further rank or in a requeued job."""
    slurm_job: dict[str, Any] | None
    """What a requeued job recognises its run by."""


def place_run(config: dict[str, Any], rank: int, has_settings: Callable[[Path], bool]) -> Place:
    """`run_dir`, or else a new numbered folder. A rank that cannot know it yet gets its parent."""
    job, home = _slurm_job(), HOME / (config["name"] or "run")
    requeued = job is not None and int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    path = _launchers_folder()
    found_again = requeued or path is not None
    if path is None and config["run_dir"]:
        path = Path(config["run_dir"]).expanduser()
    if path is None and requeued:
        path = next((x for x in _runs_of(job, home) if has_settings(x)), None)
    path = path or (home if rank else new_version(home))
    _folders.append(str(path))
    return Place(path, found_again, job)


def tell_launched_ranks() -> None:
    """Pass the folders on to the ranks that Lightning starts by running the program again."""
    os.environ[_FOLDERS_VARIABLE] = json.dumps(_folders)


def _launchers_folder() -> Path | None:
    launched = os.environ.get("LOCAL_RANK", "0") != "0"
    folders = json.loads(os.environ.get(_FOLDERS_VARIABLE, "[]")) if launched else []
    return Path(folders[len(_folders)]) if len(_folders) < len(folders) else None


def _slurm_job() -> dict[str, Any] | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return {"id": os.environ["SLURM_JOB_ID"], "arguments": sys.argv, "call": len(_folders)}


def _runs_of(job: dict[str, Any] | None, home: Path) -> Iterator[Path]:
    for number in sorted(_versions(home), reverse=True):
        # Another job's folder may be damaged, or be a newer voltrl's.
        with suppress(SetupError):
            if read_run(folder := home / f"version_{number}").summary.get("slurm_job") == job:
                yield folder


def _versions(home: Path) -> list[int]:
    names = (re.fullmatch(r"version_([0-9]+)", folder.name) for folder in home.glob("version_*"))
    return [int(name[1]) for name in names if name]


def new_version(home: Path) -> Path:
    """Make the next numbered folder. Making it claims the number, so commands may race."""
    numbers = count(max(_versions(home), default=-1) + 1)
    while True:
        try:
            (folder := home / f"version_{next(numbers)}").mkdir(parents=True)
        except FileExistsError:
            if home.is_dir():
                continue
            raise SetupError(f"{home} is not a folder. Move it, or give a run_dir.") from None
        except OSError as error:
            raise SetupError(
                f"Cannot write to {home}: {error.strerror}. Give a run_dir, or another name."
            ) from error
        return folder


@contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Keep other commands out of a run folder. The system ends the claim if this one is killed."""
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise SetupError(
            f"Another command is training in {path}. Stop it, or give another run_dir."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot write to {path}: {error.strerror}. Choose another run_dir."
        ) from error
    try:
        yield
    finally:
        if [entry.name for entry in path.iterdir()] == [".lock"]:
            # Windows deletes no open file, and there releasing the lock does it.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def leaving_no_empty_folders(path: Path, made: bool) -> Iterator[None]:
    """Remove the folders that a refused command has made. `made`: the run's own exists already."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in (path, path.parent) if made else new:
                folder.rmdir()
