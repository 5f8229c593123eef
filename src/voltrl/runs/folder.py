"""The folder that holds a run."""

import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from filelock import FileLock, Timeout

from voltrl.evaluation.metrics import without_nan
from voltrl.migrations import current_format
from voltrl.policies.stored import LAST_CHECKPOINT
from voltrl.runs.files import replacing
from voltrl.settings.checks import SetupError
from voltrl.settings.defaults import Defaults, Flat, flatten, scalars
from voltrl.settings.importing import DIGEST
from voltrl.settings.reading import read_json, read_yaml, upgraded
from voltrl.settings.run import BUDGETS

DEFAULTS_FILE = "defaults.json"

# These say how long, where and how visibly to train, and not what, so a run may go on with others.
_MAY_CHANGE = (
    *("run_dir", "name", *BUDGETS),
    *("threads", "workers", "backend", "worker", "trainer", "compile", "env.device"),
    *("logger", "checkpoint", "registry", "eval", "replay.memmap_dir"),
)
_LIBRARIES = ("voltrl", "torch", "torchrl", "tensordict", "lightning", "gymnasium")

_log = logging.getLogger(__name__)


class RunRecord(NamedTuple):
    """The files in which a folder describes its run. A missing one is an empty dict."""

    summary: dict[str, Any]
    config: dict[str, Any]
    defaults: dict[str, Any]


class RunFolder:
    """Where a run lives. `config` is for its `config.yaml`, and it began with these `defaults`."""

    def __init__(self, path: Path, config: dict[str, Any], defaults: Defaults) -> None:
        self.path, self.config, self._defaults = path, config, defaults
        self.last_checkpoint = path / LAST_CHECKPOINT
        self._config_file = path / "config.yaml"
        self._summary_file = path / "summary.json"
        self.summary: dict[str, Any] = {}
        """As it was when it was opened; empty for a new run."""
        self.given: list[str] = []
        """The keys that the command set, by name or by choosing a group."""
        self.settings_before: Flat = {}
        self.origins: dict[str, str] = {}
        """Digests of what shapes the run and is in no setting, by the words for it."""
        self.run_id = uuid.uuid4().hex[:12]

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
        self.settings_before = stored_settings(self.path)
        found = changes(self.settings_before, flatten(self.config), self._defaults.plain).items()
        # An environment that has been mended is to go on, as it does when it is in a file.
        mended = [key for key, (a, b) in found if _without_digests(a) == _without_digests(b)]
        for key in mended:
            if self.summary.get("status") == "finished":
                raise SetupError(
                    f"{self.path} is finished, and the code or state of its {key} has changed "
                    "since. Choose another run_dir, with init_from to keep the weights."
                )
            _log.warning("Warning: the code or state of %s has changed since this run began.", key)
        changed = [
            f"{key}={now} (it was {was})"
            for key, (was, now) in found
            # The optimiser's state is of a kind that suits the precision.
            if {key, key.partition(".")[0]}.isdisjoint(_MAY_CHANGE) or key == "trainer.precision"
            if key not in mended
        ]
        if changed:
            raise SetupError(
                f"{self.path} holds a run with other settings: {', '.join(changed[:5])}.\n"
                "Choose another run_dir, or go back to those settings to continue it."
            )

    def warn_of_changes(self, origins: dict[str, str]) -> None:
        """Or a user who has edited some code would take the old run for a new experiment."""
        self.origins, before = origins, self.summary.get("origins", {})
        if holds_work(self.path) and (
            changed := [k for k in origins if before.get(k, origins[k]) != origins[k]]
        ):
            _log.warning(
                "Warning: %s is not trained anew, although its %s changed. For a new experiment, "
                "give another name, seed or run_dir.",
                self.path,
                " and its ".join(changed),
            )

    def require_nothing_lost(self) -> None:
        """Refuse to start again over the results of a run that cannot be continued."""
        if _has_results(self.path) and not self.last_checkpoint.exists():
            raise SetupError(
                f"{self.path} holds a run's results, but no {LAST_CHECKPOINT} to go on from. "
                "Copy another of its checkpoints to that name, or choose another run_dir."
            )

    def write_config(self) -> None:
        # First, since a folder that has settings and no defaults is taken for the first release's.
        with replacing(self.path / DEFAULTS_FILE) as file:
            json.dump({"format": current_format("run"), **asdict(self._defaults)}, file, indent=2)
        with replacing(self._config_file) as file:
            yaml.safe_dump(self.config, file, sort_keys=False)

    def write_summary(self, status: str, **metrics: Any) -> None:
        summary = {
            "format": current_format("run"),
            "run_id": self.run_id,
            "status": status,
            **without_nan(metrics),
            "origins": self.origins,
            "versions": library_versions(),
        }
        with replacing(self._summary_file) as file:
            print(json.dumps(summary, indent=2), file=file)

    def remove_drafts(self) -> None:
        """Those that a killed command left."""
        for draft in self.last_checkpoint.parent.glob(".*.partial"):
            draft.unlink()


def _without_digests(value: Any) -> list[Any]:
    return [DIGEST.sub("", x) if isinstance(x, str) else x for x in scalars(value)]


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


def read_run(path: Path) -> RunRecord:
    """What a folder says of its run, in the current format."""
    names = {"summary": "summary.json", "config": "config.yaml", "defaults": DEFAULTS_FILE}
    run: dict[str, Any] = {key: read_record(path / name) for key, name in names.items()}
    upgraded("run", run := run | {"format": run["summary"].get("format", 1)}, path)
    return RunRecord(*(run[key] for key in names))


def read_record(path: Path) -> dict[str, Any]:
    """One of a run's YAML or JSON files, or nothing if there is none."""
    if not path.is_file():
        return {}
    record = read_json(path) if path.suffix == ".json" else read_yaml(path)
    if not isinstance(record, dict):
        raise SetupError(
            f"{path} is damaged. Restore it, or start in another run_dir with "
            f"init_from={path.parent}."
        )
    return record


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
            # Windows deletes no open file, and there releasing the lock does it.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):
            for folder in new:
                folder.rmdir()


def _has_results(path: Path) -> bool:
    summary = read_record(path / "summary.json")
    # A failed run's steps alone were never saved, and its settings are what the user is mending.
    saved = summary.get("env_steps") and summary.get("status") != "failed"
    scored = summary.get("eval_score") is not None
    return bool(saved or scored or any((path / LAST_CHECKPOINT.parent).glob("best-*.ckpt")))
