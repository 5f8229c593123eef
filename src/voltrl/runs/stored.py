"""Reading what a folder says of its run. This imports no torch, so that a report stays small."""

from pathlib import Path
from typing import Any, NamedTuple

from voltrl.evaluation.survey import Survey
from voltrl.utils.errors import SetupError
from voltrl.utils.imports import entry_paths, untagged
from voltrl.utils.reading import read_json, read_yaml, upgraded

DEFAULTS_FILE = "defaults.json"


class RunRecord(NamedTuple):
    """The files in which a folder describes its run. A missing one is an empty dict."""

    summary: dict[str, Any]
    config: dict[str, Any]
    defaults: dict[str, Any]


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


def surveys_in(summary: dict[str, Any], folder: Path) -> dict[str, Survey]:
    try:
        return {name: Survey(**each) for name, each in summary.get("surveys", {}).items()}
    except (AttributeError, TypeError) as error:
        raise SetupError(
            f"The surveys in {folder / 'summary.json'} are damaged. Restore or delete them."
        ) from error


def require_no_wrappers(trained_on: dict[str, Any] | None, policy: str) -> None:
    """Refuse to let a policy act without the wrappers that its stored environment had."""
    if trained_on and (wrappers := trained_on["init_args"].get("wrappers")):
        names = ", ".join(map(untagged, entry_paths("env.wrappers", wrappers)))
        raise SetupError(
            f"{policy} was trained behind the wrappers {names}, and this environment has none. "
            "Give them as env.wrappers, or set that to [] if the environment needs none."
        )
