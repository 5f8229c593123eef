"""The folder that holds a run."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from voltrl.evaluation.metrics import without_nan
from voltrl.migrations import current_format
from voltrl.policies.stored import LAST_CHECKPOINT
from voltrl.runs.files import replacing
from voltrl.runs.keys import may_change
from voltrl.runs.resolver import Defaults
from voltrl.runs.stored import DEFAULTS_FILE, read_record, read_run
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat, flatten
from voltrl.utils.imports import untagged

_LIBRARIES = ("voltrl", "torch", "torchrl", "tensordict", "lightning", "gymnasium")


class RunFolder:
    """Where a run lives.

    Args:
        path: the folder.
        config: the command's settings, for `config.yaml`.
        defaults: those that the run began with, for `defaults.json`.
    """

    def __init__(self, path: Path, config: dict[str, Any], defaults: Defaults) -> None:
        self.path, self.config, self._defaults = path, config, defaults
        self.keeps_defaults = False
        """Whether to leave `defaults.json` alone, as a command must that knows no tuned ones."""
        self.slurm_job: dict[str, Any] | None = None
        self.summary: dict[str, Any] = {}
        """As it was when it was opened; empty for a new run."""
        self.settings_before: Flat = {}
        self.origins: dict[str, str] = {}
        """What shapes the run and is in no setting; see `runs.origins`."""
        self.run_id = uuid.uuid4().hex[:12]

    @property
    def last_checkpoint(self) -> Path:
        return self.path / LAST_CHECKPOINT

    def open(self) -> None:
        """Read what it holds. Refuse another run's work, or anyone else's files."""
        self.summary = read_run(self.path).summary
        self.run_id = self.summary.get("run_id", self.run_id)
        if not self.summary:
            names = ("config.yaml", "metrics.csv", "checkpoints")
            if taken := [name for name in names if (self.path / name).exists()]:
                raise SetupError(
                    f"run_dir={self.path} has a {taken[0]} but is not a voltrl run. "
                    "Choose another run_dir."
                )
        if not holds_work(self.path):
            return
        self.settings_before, self.origins = (
            stored_settings(self.path),
            self.summary.get("origins", {}),
        )
        if changed := forbidden_changes(self.settings_before, self.config, self._defaults):
            raise SetupError(
                f"{self.path} holds a run with other settings: {', '.join(changed[:5])}.\n"
                "Choose another run_dir, or go back to those settings to continue it."
            )

    def changed_settings(self) -> list[str]:
        """The keys whose values differ from those of the command before."""
        return [*changes(self.settings_before, flatten(self.config), self._defaults.plain)]

    def add_contents(self, digests: dict[str, str]) -> None:
        """Record the digests of the run's input files. Refuse one that differs from before."""
        for key, digest in digests.items():
            if self.origins.setdefault(key, digest) != digest:
                raise SetupError(
                    f"{self.path} began with another {key}. Restore what it had, or start in "
                    f"another run_dir with init_from={self.path}."
                )

    def add_origins(self, now: dict[str, str], callbacks: str) -> None:
        """Record these. A run that goes on with others records both, unless it was finished.

        `callbacks` is the key of those that may be added or dropped, and change their arguments.
        """
        if not holds_work(self.path):
            self.origins |= now
            return
        for key in {callbacks} | (now.keys() & self.origins):
            before, after = self.origins.get(key, "none"), now.get(key, "none")
            latest = before.rpartition(", then ")[2]
            if _names_in(latest) == _names_in(after) if key == callbacks else latest == after:
                continue
            if key != callbacks and self.summary.get("status") == "finished":
                raise SetupError(
                    f"{self.path} is finished, and its {key} was {latest:.100}, not {after:.100}. "
                    f"Choose another run_dir, with init_from={self.path} to keep the weights."
                )
            self.origins[key] = f"{before}, then {after}"

    def require_nothing_lost(self) -> None:
        """Refuse to start again over the results of a run that cannot be continued."""
        if _has_results(self.path) and not self.last_checkpoint.exists():
            raise SetupError(
                f"{self.path} holds a run's results, but no {LAST_CHECKPOINT} to go on from. "
                "Copy another of its checkpoints to that name, or choose another run_dir."
            )

    def write_config(self) -> None:
        if not self.keeps_defaults:
            with replacing(self.path / DEFAULTS_FILE) as file:
                record = {"format": current_format("run"), **asdict(self._defaults)}
                json.dump(record, file, indent=2)
        with replacing(self.path / "config.yaml") as file:
            yaml.safe_dump(self.config, file, sort_keys=False)

    def write_summary(self, status: str, **metrics: Any) -> None:
        summary = {
            "format": current_format("run"),
            "run_id": self.run_id,
            "status": status,
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            **without_nan(metrics),
            "origins": self.origins,
            **({"slurm_job": self.slurm_job} if self.slurm_job else {}),
            "versions": library_versions(),
        }
        with replacing(self.path / "summary.json") as file:
            print(json.dumps(summary, indent=2), file=file)

    def ended_at(self) -> datetime:
        """When the summary was last written, in the local time zone."""
        with suppress(KeyError, TypeError, ValueError):
            return datetime.fromisoformat(self.summary["written"]).astimezone()
        return datetime.fromtimestamp((self.path / "summary.json").stat().st_mtime).astimezone()

    def remove_drafts(self) -> None:
        """Those that a killed command left."""
        for draft in self.last_checkpoint.parent.glob(".*.partial"):
            draft.unlink()


def _names_in(description: str) -> list[str]:
    """Without the arguments, which an object may change by itself as it runs."""
    return re.findall(r"(\w+)\(", description)


def forbidden_changes(stored: Flat, config: dict[str, Any], defaults: Defaults) -> list[str]:
    """Each setting with which a stored run cannot go on, and the value that it had."""
    return [
        untagged(f"{key}={now}") + f" (it was {untagged(str(was))})"
        for key, (was, now) in changes(stored, flatten(config), defaults.plain).items()
        if not may_change(key)
    ]


def holds_work(path: Path) -> bool:
    """If not, as after a failure at the very start, the folder is free for other settings."""
    return (path / "summary.json").is_file() and (
        _has_results(path) or any((path / LAST_CHECKPOINT.parent).glob("*.ckpt"))
    )


def stored_settings(path: Path) -> Flat:
    """Of a folder that holds work."""
    if settings := flatten(read_run(path).config):
        return settings
    raise SetupError(
        f"{path} holds a run, but not the config.yaml that says which. Restore it, or "
        f"start in another run_dir with init_from={path}."
    )


def recorded_defaults(path: Path) -> Defaults | None:
    match record := read_run(path).defaults:
        case {"classes": list(), "plain": dict(), "tuned": dict(), "groups": dict(groups)}:
            if all(type(x) is dict for x in groups.values()):
                return Defaults(**{each.name: record[each.name] for each in fields(Defaults)})
    if record:
        raise SetupError(f"{path / DEFAULTS_FILE} is damaged. Restore it.")
    return None


def changes(old: Flat, new: Flat, defaults: Flat) -> dict[str, tuple[Any, Any]]:
    """Each differing setting's two values. One that only a later voltrl has was at its default."""

    def value(settings: Flat, key: str) -> Any:
        # An argument that is not passed has its own default, which need not be None.
        return settings.get(key, "unset" if "kwargs." in key else None)

    was = {key: value(defaults, key) for key in new} | old
    pairs = {key: (then, value(new, key)) for key, then in was.items()}
    # NaN is not equal to itself.
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}


@cache
def library_versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        # A checkout that is only on PYTHONPATH has no version.
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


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
    """For a command that is refused. `made` is whether the folder was made for it already."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in (path, path.parent) if made else new:
                folder.rmdir()


def _has_results(path: Path) -> bool:
    summary = read_record(path / "summary.json")
    # A failed run's steps alone were never saved, and its settings are what the user is mending.
    saved = summary.get("env_steps") and summary.get("status") != "failed"
    scored = summary.get("eval_score") is not None
    return bool(saved or scored or any((path / LAST_CHECKPOINT.parent).glob("best-*.ckpt")))
