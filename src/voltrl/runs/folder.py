"""The folder that holds a run.

`summary.json` has the `format`, `status`, `run_id`, `env_steps`, `episodes`, `wall_seconds`,
`eval_score` with its `eval_env_steps`, `random_score`, `surveys`, `stopped_by`, `device`,
`precision`, any `label` of the environment, the libraries' `versions`, and when it was `written`.
Its `origins` describe what shaped the run and is in no setting. `status` is `finished`, `failed` or
`interrupted`, and reads `interrupted` while the run is going, so that it is right after a kill.

`last.ckpt` is written before and after each evaluation, every `checkpoint.every_seconds`, and on a
signal. It has its format under `["voltrl"]["format"]`. A best checkpoint's name gains its score
when the run ends, measured on new episodes if other checkpoints were discarded.

Replay is saved only beside `last.ckpt`, as `replay-<env_steps>-rank<N>.pt`. That file is written
first, so whichever checkpoint survives a crash has its buffer. Without it, a continued run fills
the buffer again. For transitions it holds the priorities and lists the files
`replay-part-<name>.pt`, of which each save writes only the new ones. If a part is missing, the run
is not continued until the list is deleted.
"""

import json
import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from voltrl.evaluation.metrics import without_nan
from voltrl.migrations import current_format
from voltrl.policies.stored import LAST_CHECKPOINT
from voltrl.runs.files import replacing
from voltrl.runs.keys import may_change
from voltrl.runs.resolver import Defaults
from voltrl.runs.stored import DEFAULTS_FILE, read_record, read_run, surveys_in
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat, flatten
from voltrl.utils.imports import untagged

_LIBRARIES = ("voltrl", "torch", "torchrl", "tensordict", "lightning", "gymnasium")


@dataclass
class RunFolder:
    """A run's folder, and the records in it: `config.yaml`, `defaults.json` and `summary.json`."""

    path: Path
    config: dict[str, Any]
    """The command's settings, for `config.yaml`."""
    defaults: Defaults
    """The defaults that the run began with, for `defaults.json`."""
    keeps_defaults: bool
    """Whether to leave `defaults.json` as it is, because the command knows no tuned values."""
    slurm_job: dict[str, Any] | None
    """What a requeued job recognises the folder by."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The summary as `open` found it. It is empty for a new run."""
    settings_before: Flat = field(default_factory=dict)
    """The settings of the command that last trained here."""
    origins: dict[str, str] = field(default_factory=dict)
    """What shapes the run and is in no setting; see `runs.origins`."""
    surveys: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What was seen of `random` play, and of the `final` policy; see `evaluation.survey`."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    @property
    def last_checkpoint(self) -> Path:
        return self.path / LAST_CHECKPOINT

    def open(self) -> None:
        """Read the folder's records. Refuse another run's work, or anyone else's files."""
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
        self.origins = self.summary.get("origins", {})
        if earlier := surveys_in(self.summary, self.path).get("random"):
            self.surveys["random"] = asdict(earlier)
        if changed := forbidden_changes(self.settings_before, self.config, self.defaults):
            raise SetupError(
                f"{self.path} holds a run with other settings: {', '.join(changed[:5])}.\n"
                "Choose another run_dir, or go back to those settings to continue it."
            )

    def changed_settings(self) -> list[str]:
        """The keys whose values differ from those of the command before."""
        return [*changes(self.settings_before, flatten(self.config), self.defaults.plain)]

    def add_contents(self, digests: dict[str, str]) -> None:
        """Record the digests of the run's input files. Refuse one that differs from before."""
        for key, digest in digests.items():
            if self.origins.setdefault(key, digest) != digest:
                raise SetupError(
                    f"{self.path} began with another {key}. Restore what it had, or start in "
                    f"another run_dir with init_from={self.path}."
                )

    def add_origins(self, now: dict[str, str], callbacks: str) -> None:
        """Record the run's origins. If one has changed, record both, or refuse a finished run.

        `callbacks` is the callbacks' key. Those may always change, and only their names count.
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
                record = {"format": current_format("run"), **asdict(self.defaults)}
                json.dump(record, file, indent=2)
        with replacing(self.path / "config.yaml") as file:
            yaml.dump(self.config, file, yaml.CSafeDumper, sort_keys=False)

    def write_summary(self, status: str, **metrics: Any) -> None:
        summary = {
            "format": current_format("run"),
            "run_id": self.run_id,
            "status": status,
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            **without_nan(metrics),
            "random_score": self.surveys.get("random", {}).get("score"),
            "surveys": self.surveys,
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
        """Delete the half-written checkpoints that a killed command left."""
        for draft in self.last_checkpoint.parent.glob(".*.partial"):
            draft.unlink()


def _names_in(description: str) -> list[str]:
    """The classes in a description, without arguments, which an object may change as it runs."""
    return re.findall(r"(\w+)\(", description)


def forbidden_changes(stored: Flat, config: dict[str, Any], defaults: Defaults) -> list[str]:
    """Each setting with which a stored run cannot go on, and the value that it had."""
    return [
        untagged(f"{key}={now}") + f" (it was {untagged(str(was))})"
        for key, (was, now) in changes(stored, flatten(config), defaults.plain).items()
        if not may_change(key)
    ]


def holds_work(path: Path) -> bool:
    """Whether the folder has results or checkpoints. If not, it is free for other settings."""
    return (path / "summary.json").is_file() and (
        _has_results(path) or any((path / LAST_CHECKPOINT.parent).glob("*.ckpt"))
    )


def stored_settings(path: Path) -> Flat:
    """The settings of a folder that holds work."""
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
    """The old and new value of each setting that differs. One that `old` lacks had its default."""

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


def _has_results(path: Path) -> bool:
    summary = read_record(path / "summary.json")
    # A failed run that has only a step count saved nothing, so its folder takes new settings.
    saved = summary.get("env_steps") and summary.get("status") != "failed"
    scored = summary.get("eval_score") is not None
    return bool(saved or scored or any((path / LAST_CHECKPOINT.parent).glob("best-*.ckpt")))
