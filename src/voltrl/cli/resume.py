"""Continue a run from the settings in its folder."""

import argparse
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

from voltrl.cli import fit
from voltrl.cli.errors import unknown_setting
from voltrl.cli.received import named_by, require_harmless
from voltrl.cli.stored_run import read_overrides
from voltrl.runs.origins import CALLBACKS
from voltrl.runs.stored import read_run
from voltrl.settings import SetupError
from voltrl.settings.run import MachineSettings, RunSettings
from voltrl.utils import trust
from voltrl.utils.flat import Flat, flatten, texts
from voltrl.utils.imports import GIVEN, is_object

_SYNONYMS = {"logger": "logger.kind"}
_SYNONYMS |= {each.name: f"trainer.{each.name}" for each in fields(MachineSettings)}
_TOP_LEVEL = ("model", "data", "trainer", *(each.name for each in fields(RunSettings)))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl resume", description=__doc__)
    parser.add_argument("run", help="a run folder")
    parser.add_argument(
        "changes", nargs="*", default=[], metavar="KEY=VALUE", help="such as a larger total_steps"
    )
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    options = parser.parse_intermixed_args(arguments)
    folder, changes = Path(options.run).expanduser(), read_overrides(options.changes)
    received = trust.is_inside(Path.cwd(), folder.absolute())
    trust.import_from_here(received and not options.trust, texts(changes))
    if "run_dir" in changes:
        raise SetupError("resume goes on in the run's own folder. Copy that, and resume the copy.")
    _require_no_callbacks(folder)
    fit.main(resumed_config(folder, changes, options.trust))


def resumed_config(folder: Path, changes: Flat, trusted: bool) -> dict[str, Any]:
    """The folder's settings with these changes. Code that a change names is the user's choice."""
    config = deepcopy(read_run(folder).config)
    if not config or not (folder / "summary.json").is_file():
        runs = sorted(str(file.parent) for file in folder.glob("*/summary.json"))
        raise SetupError(
            f"{folder} is not a run's folder, with a config.yaml and a summary.json. "
            + (f"Name one of the runs in it, such as {runs[-1]}." if runs else "Name one that is.")
        )
    changes = {_SYNONYMS.get(key, key): value for key, value in changes.items()}
    for key, value in changes.items():
        _put(config, key, value)
    for key, value in flatten(config).items():
        if key != "init_from" and any(is_object(x) and x not in GIVEN for x in texts(value)):
            raise _from_a_program(folder, key)
    require_harmless(config, folder, trusted or named_by(changes))
    return config | {"run_dir": str(folder), "trust": trusted}


def _put(config: dict[str, Any], key: str, value: Any) -> None:
    """Set a setting, by the name that `voltrl train` has for it."""
    section, _, rest = key.partition(".")
    if section == "env":
        within = "" if rest == "class_path" else "init_args."
        whole = f"data.init_args.env.{within}{rest}"
    elif section in _TOP_LEVEL:
        whole = key
    else:
        of_model = section in ("algo", "policy", *config.get("model", {}).get("init_args", {}))
        whole = f"{'model' if of_model else 'data'}.init_args.{key}"
    *parents, name = whole.split(".")
    for parent in parents:
        config[parent] = config.get(parent) or {}
        if not isinstance(config := config[parent], dict):
            raise unknown_setting(key)
    if isinstance(config.get(name), dict) and not isinstance(value, dict):
        raise SetupError(f"A run cannot go on with another {key}. Start one with init_from.")
    config[name] = value


def _require_no_callbacks(folder: Path) -> None:
    run = read_run(folder)
    in_settings = flatten(run.config).get("trainer.callbacks")
    if run.summary.get("origins", {}).get(CALLBACKS) and not in_settings:
        raise _from_a_program(folder, CALLBACKS)


def _from_a_program(folder: Path, key: str) -> SetupError:
    """A folder does not hold the objects or callbacks that a Python program gave to `train`."""
    return SetupError(
        f"{folder} got its {key} from a Python program. Give that again, in a call of voltrl.train "
        f"with run_dir={str(folder)!r}, resume=True."
    )
