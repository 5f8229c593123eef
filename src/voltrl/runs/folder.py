"""The folder that holds a run."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from voltrl.evaluation.figures import without_nan
from voltrl.policies.stored import LAST_CHECKPOINT
from voltrl.runs.files import replacing
from voltrl.runs.naming import path_of
from voltrl.settings import SetupError
from voltrl.settings.keys import flatten
from voltrl.settings.run import BUDGETS

FOLDER_FORMAT = 1

# These say how long, where and how visibly to train, and not what, so a run may go on with others.
_MAY_CHANGE = (
    *("run_dir", "name", *BUDGETS),
    *("threads", "workers", "backend", "worker", "trainer"),
    *("logger", "checkpoint", "registry", "eval"),
)
_LIBRARIES = ("voltrl", "torch", "torchrl", "tensordict", "lightning", "gymnasium")


class RunFolder:
    """Where the run that `config` describes lives. `config` is what `config.yaml` holds."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.path = path_of(config)
        self.last_checkpoint = self.path / LAST_CHECKPOINT
        self._config_file = self.path / "config.yaml"
        self._summary_file = self.path / "summary.json"
        self.summary = read_record(self._summary_file)
        """As it was when this command began; empty for a new run."""
        if self.summary.get("format", FOLDER_FORMAT) > FOLDER_FORMAT:
            raise SetupError(f"{self.path} was written by a newer voltrl. Upgrade voltrl.")
        self.settings_before = flatten(read_record(self._config_file)) if self.summary else {}
        self.run_id: str = self.summary.get("run_id", uuid.uuid4().hex[:12])

    def require_same_run(self) -> None:
        """Refuse a folder that holds another run's work, or anyone else's files."""
        if not self.summary:
            names = ("config.yaml", "metrics.csv", "checkpoints")
            if taken := [name for name in names if (self.path / name).exists()]:
                raise SetupError(
                    f"run_dir={self.path} has a {taken[0]} but is not a voltrl run. "
                    "Choose another run_dir."
                )
        if not self.last_checkpoint.exists():
            return
        old, new = self.settings_before, flatten(self.config)
        # A setting that only a later voltrl has is no change, but a new argument is.
        keys = [*old, *(key for key in new if key not in old and "kwargs." in key)]
        changed = [
            f"{key}={new.get(key)} (it was {old.get(key)})"
            for key in keys
            if _differ(old.get(key), new.get(key)) and not _may_change(key)
        ]
        if changed:
            raise SetupError(
                f"{self.path} holds a run with other settings: {', '.join(changed[:5])}.\n"
                "Choose another run_dir, or go back to those settings to continue it."
            )

    def write_config(self) -> None:
        with replacing(self._config_file) as file:
            yaml.safe_dump(self.config, file, sort_keys=False)

    def write_summary(self, status: str, **figures: Any) -> None:
        summary = {
            "format": FOLDER_FORMAT,
            "run_id": self.run_id,
            "status": status,
            **without_nan(figures),
            "versions": library_versions(),
        }
        with replacing(self._summary_file) as file:
            print(json.dumps(summary, indent=2), file=file)

    def remove_drafts(self) -> None:
        """Those that a killed command left."""
        for draft in self.last_checkpoint.parent.glob(".*.partial"):
            draft.unlink()


def read_record(path: Path) -> dict[str, Any]:
    """A run's `config.yaml` or `summary.json`, or nothing if there is none."""
    if not path.is_file():
        return {}
    parse = json.loads if path.suffix == ".json" else yaml.safe_load
    try:
        return dict(parse(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise SetupError(
            f"{path} is damaged. Restore it, or start in another run_dir with "
            f"init_from={path.parent}."
        ) from error


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


@contextmanager
def claiming(path: Path) -> Iterator[None]:
    """Keep other commands out of a run folder. The system ends the claim if this one is killed."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise SetupError(
            f"Another command is training in {path}. Stop it, or give another seed or run_dir."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot write to {path}: {error.strerror}. Choose another run_dir."
        ) from error
    try:
        yield
    finally:
        # A command that was refused leaves nothing behind.
        if new and [entry.name for entry in path.iterdir()] == [".lock"]:
            Path(lock.lock_file).unlink()
            with suppress(OSError):
                for folder in new:
                    folder.rmdir()
        lock.release()


def _differ(old: Any, new: Any) -> bool:
    # NaN is not equal to itself.
    return old != new and repr(old) != repr(new)


def _may_change(key: str) -> bool:
    # The optimiser's state is of a kind that suits the precision.
    return key.partition(".")[0] in _MAY_CHANGE and key != "trainer.precision"
