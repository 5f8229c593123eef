"""The folder that holds a run."""

import hashlib
import json
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from voltrl.evaluation.figures import without_nan
from voltrl.policies.stored import LAST_CHECKPOINT
from voltrl.runs.files import replacing
from voltrl.settings import SetupError
from voltrl.settings.keys import flatten
from voltrl.settings.run import BUDGETS

FOLDER_FORMAT = 1
DEFAULT_HOME = Path("lightning_logs")

_NOT_IN_THE_HASH = ("seed", "run_dir", "name", *BUDGETS)
# These say how long, where and how visibly to train, and not what, so a run may go on with others.
_MAY_CHANGE = (
    *("run_dir", "name", *BUDGETS),
    *("threads", "workers", "trainer", "logger", "checkpoint", "eval"),
)
_LIBRARIES = ("voltrl", "torch", "torchrl", "tensordict", "lightning", "gymnasium")


class RunFolder:
    """Where the run that `config` describes lives. `config` is what `config.yaml` holds."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.path = Path(config["run_dir"] or _default_path(config)).expanduser()
        self.last_checkpoint = self.path / LAST_CHECKPOINT
        self._config_file = self.path / "config.yaml"
        self._summary_file = self.path / "summary.json"
        self.summary = self._read(self._summary_file)
        """As it was when this command began; empty for a new run."""
        if self.summary.get("format", FOLDER_FORMAT) > FOLDER_FORMAT:
            raise SetupError(f"{self.path} was written by a newer voltrl. Upgrade voltrl.")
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
        old, new = flatten(self._read(self._config_file)), flatten(self._config)
        # A setting that only a later voltrl has is no change, but a new argument is.
        keys = [*old, *(key for key in new if key not in old and "kwargs." in key)]
        changed = [
            f"{key}={new.get(key)} (it was {old.get(key)})"
            for key in keys
            if old.get(key) != new.get(key) and not _may_change(key)
        ]
        if changed:
            raise SetupError(
                f"{self.path} holds a run with other settings: {', '.join(changed[:5])}.\n"
                "Choose another run_dir, or go back to those settings to continue it."
            )

    def write_config(self) -> None:
        with replacing(self._config_file) as file:
            yaml.safe_dump(self._config, file, sort_keys=False)

    def write_summary(self, status: str, **figures: Any) -> None:
        summary = {
            "format": FOLDER_FORMAT,
            "run_id": self.run_id,
            "status": status,
            **without_nan(figures),
            "versions": {name: version(name) for name in _LIBRARIES},
        }
        try:
            with replacing(self._summary_file) as file:
                print(json.dumps(summary, indent=2), file=file)
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another run_dir."
            ) from error

    def _read(self, path: Path) -> dict[str, Any]:
        if not path.is_file():
            return {}
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        try:
            return dict(parse(path.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError, yaml.YAMLError) as error:
            raise SetupError(
                f"{path} is damaged. Restore it, or start in another run_dir with "
                f"init_from={self.path}."
            ) from error


def _default_path(config: dict[str, Any]) -> Path:
    settings = {key: value for key, value in flatten(config).items() if key not in _NOT_IN_THE_HASH}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return DEFAULT_HOME / f"{config['name'] or 'run'}-{digest[:8]}" / f"seed{config['seed']}"


def _may_change(key: str) -> bool:
    # The optimiser's state is of a kind that suits the precision.
    return key.partition(".")[0] in _MAY_CHANGE and key != "trainer.precision"
