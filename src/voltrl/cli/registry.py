"""List the models in a registry, or show one."""

import argparse
import json
from pathlib import Path
from typing import Any

from voltrl.settings import SetupError
from voltrl.utils import references
from voltrl.utils.printing import aligned
from voltrl.utils.references import locate, models_in, read_metadata, versions_of

_COLUMNS = ("created", "algorithm", "environment", "env_steps", "eval_score", "eval_env_steps")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl registry", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="each model's newest version, or all of one's")
    listing.add_argument("name", nargs="?")
    showing = commands.add_parser("show", help="a version's metadata, as JSON")
    showing.add_argument("name", help="name@3, or name for its newest version")
    for command in (listing, showing):
        command.add_argument("--dir", help="default: $VOLTRL_REGISTRY, or model_registry")
    options = parser.parse_args(arguments)

    registry = references.registry_folder(options.dir).absolute()
    if options.name is None:
        versions = [_version(registry, name) for name in models_in(registry)]
        print(_table(versions) if versions else f"{registry} has no models.")
        return
    version = _version(registry, options.name)
    if options.command == "list":
        print(_table([version.with_name(str(number)) for number in versions_of(version.parent)]))
    else:
        found = {"name": version.parent.name, "version": int(version.name), "path": str(version)}
        print(json.dumps(found | read_metadata(version), indent=2))


def _version(registry: Path, name: str) -> Path:
    file = locate(registry / (name if "@" in name else f"{name}@latest"))
    if not file.is_file():
        raise SetupError(f"{name} is not a model's name. `voltrl registry list` shows them.")
    return file.parent


def _table(versions: list[Path]) -> str:
    rows: list[list[Any]] = [["model", *_COLUMNS]]
    for version in versions:
        try:
            metadata = read_metadata(version)
        except SetupError:
            metadata = {"created": "(unreadable)"}
        rows.append([f"{version.parent.name}@{version.name}", *map(metadata.get, _COLUMNS)])
    return aligned(rows)
