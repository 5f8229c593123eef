"""Which folder a command trains in, when the user has named none."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from voltrl.runs.stored import read_run
from voltrl.settings import SetupError

HOME = Path("lightning_logs")
_FOLDERS_VARIABLE = "VOLTRL_RUN_FOLDERS"

_folders: list[str] = []
"""Those of this process's runs so far, one for each call of `train`."""


class Place(NamedTuple):
    path: Path
    found_again: bool
    """The program is being run once more, as a further rank or in a requeued job."""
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
    path = path or (home if rank else _new_version(home))
    _folders.append(str(path))
    return Place(path, found_again, job)


def tell_launched_ranks() -> None:
    """Lightning starts the other ranks by running the program again, with these variables."""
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


def _new_version(home: Path) -> Path:
    """Making the folder is what claims its number, so commands may start at the same moment."""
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
