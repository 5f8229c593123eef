"""The folder that holds a search."""

import json
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from voltrl.migrations import current_format
from voltrl.runs.files import replacing
from voltrl.runs.keys import BUDGETS, may_change
from voltrl.runs.stored import read_record
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat
from voltrl.utils.imports import untagged
from voltrl.utils.reading import upgraded

_FILE = "search.json"


def open_search(folder: Path, settings: Flat, space: dict[str, str]) -> None:
    """Record what is searched. Refuse a folder that holds another search, or anything else."""
    # The budgets and the evaluations make a trial's score, so they may not change either.
    fixed = (k for k in settings if not may_change(k) or k in BUDGETS or k.startswith("eval."))
    now = {key: untagged(str(settings[key])) for key in fixed}
    now |= {f"the values of {key}": untagged(values) for key, values in space.items()}
    if not (file := folder / _FILE).exists():
        if any(entry.name[0] != "." for entry in folder.iterdir()):
            raise SetupError(f"run_dir={folder} has files, and is no search. Choose another.")
        write_record(file, {"task": now})
        return
    before = upgraded("search", read_record(file), file).get("task")
    if not isinstance(before, dict):
        raise SetupError(f"{file} is damaged. Restore it, or choose another run_dir.")
    # A setting that a later voltrl has added is no difference.
    keys = [*before, *(f"the values of {key}" for key in space)]
    if changed := [key for key in dict.fromkeys(keys) if before.get(key) != now.get(key)]:
        raise SetupError(
            f"{folder} holds a search that differs in {', '.join(changed[:5])}. Choose another "
            "run_dir, or go back to those settings to continue it."
        )


def write_record(file: Path, record: dict[str, Any]) -> None:
    with replacing(file) as opened:
        print(json.dumps({"format": current_format("search"), **record}, indent=2), file=opened)


def keep_result(folder: Path, stem: str, result: dict[str, Any]) -> Path:
    """Write a result unless it is there already, and never over another. Returns its file."""
    files = (folder / f"{stem}{f'-{n}' * (n > 1)}.json" for n in count(1))
    file = next(x for x in files if read_record(x).get("scores") in (None, result["scores"]))
    if not file.exists():
        write_record(file, result)
    return file


def has_finished(run: Path) -> bool:
    return read_record(run / "summary.json").get("status") == "finished"


def score_in(run: Path) -> float | None:
    """The score of a run, if it has finished with one."""
    score = read_record(run / "summary.json").get("eval_score")
    return float(score) if has_finished(run) and isinstance(score, int | float) else None


def clear(folder: Path) -> None:
    """Remove what a search has made before it was refused."""
    shutil.rmtree(folder / "trials", ignore_errors=True)
    for name in (_FILE, "journal.log"):
        (folder / name).unlink(missing_ok=True)
