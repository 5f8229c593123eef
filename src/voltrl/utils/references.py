"""Where the things are that users name as runs: files, folders, and a registry's models."""

import os
import re
from pathlib import Path
from typing import Any

from voltrl.utils.errors import SetupError, suggest
from voltrl.utils.reading import read_json, upgraded

REGISTRY_VARIABLE = "VOLTRL_REGISTRY"
MODEL_FILE, METADATA_FILE = "model.ckpt", "metadata.json"
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"


def registry_folder(given: str | os.PathLike[str] | None = None) -> Path:
    return Path(given or os.environ.get(REGISTRY_VARIABLE) or "model_registry").expanduser()


def versions_of(model: Path) -> list[int]:
    """A model's version numbers, from oldest to newest."""
    names = (file.parent.name for file in model.glob(f"*/{MODEL_FILE}"))
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def models_in(registry: Path) -> list[str]:
    return sorted(model.name for model in registry.glob("*") if versions_of(model))


def locate(run: str | os.PathLike[str]) -> Path:
    """The path of a run. `name@3` and `name@latest`, alone or in a folder, are a registry's."""
    path = Path(run).expanduser()
    named = re.fullmatch(f"({MODEL_NAME})@([^.]*)", path.name)
    if named is None or path.exists():
        return path
    name, version = named.groups()
    registry = registry_folder() if os.fspath(run) == path.name else path.parent
    versions = versions_of(registry / name)
    if not versions:
        hint = f"Write its folder before the name, or set {REGISTRY_VARIABLE}."
        known = models_in(registry)
        raise SetupError(
            f"The registry {registry} has no model called {name}. "
            + (suggest(name, known) if known else hint)
        )
    number = str(versions[-1]) if version.lower() == "latest" else version
    if number not in map(str, versions):
        raise SetupError(
            f"{name} has no version {version}. Use {versions[0]} to {versions[-1]}, or latest."
        )
    return registry / name / number / MODEL_FILE


def with_version(name: Any, stored: Any) -> Any:
    """Replace `@latest` in a name, or a list of names, by the `stored` version or today's."""
    if isinstance(name, list):
        earlier = stored if isinstance(stored, list) else []
        return [
            with_version(*pair) for pair in zip(name, [*earlier, *[None] * len(name)], strict=False)
        ]
    model, _, version = str(name).rpartition("@")
    if version.lower() != "latest" or not model or Path(name).exists():
        return name
    return stored if str(stored).startswith(f"{model}@") else f"{model}@{locate(name).parent.name}"


def absolute(path: str | None) -> str | None:
    """A setting's path made absolute, so that a checkpoint finds the file from any folder."""
    return path and str(Path(path).expanduser().absolute())


def read_metadata(version: Path) -> dict[str, Any]:
    path = version / METADATA_FILE
    metadata = read_json(path) if path.exists() else None
    if not isinstance(metadata, dict) or "format" not in metadata:
        raise SetupError(f"{path} is damaged. Restore it, or delete its folder.")
    return upgraded("registry", metadata, version)
