"""The choices that `algo=`, `env=`, `policy=`, `logger=` and `tuned=` take, and what each sets.

A choice is a YAML file in a `configs` folder, or a settings class that a plugin offers. The files
are in Hydra's format. They are read here, without Hydra, for every front end.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from voltrl.plugins import CONFIGS, config_folders, offered
from voltrl.utils.errors import SetupError, suggest
from voltrl.utils.flat import Tree, merged, nested
from voltrl.utils.imports import class_path, import_object
from voltrl.utils.reading import read_settings, read_text

GROUPS = ("algo", "env", "policy", "logger", "tuned")

Choices = dict[str, Any]
"""For each group, the name of a choice, or None. A settings class may stand for its name."""


@dataclass
class Preset:
    """What one choice sets."""

    values: Tree = field(default_factory=dict)
    """Settings from the top level down. A settings class is named by its group's `class_path`."""
    choices: Choices = field(default_factory=dict)
    """The choices that it makes in other groups."""


def choose(choices: Choices, primary: str) -> dict[str, Preset]:
    """The preset of each choice, under a key such as `env=gym`, in the order in which they apply.

    `primary` names the file in `configs` that has the choices for the groups that are left out.
    """
    defaults = _read(CONFIGS / f"{primary}.yaml", "").choices
    presets = {}
    for group in GROUPS:
        choice = (defaults | choices).get(group)
        if isinstance(choice, type):
            names = [name for name, cls in classes(group).items() if cls is choice]
            name = names[0] if names else choice.__name__
            presets[f"{group}={name}"] = load(group, name) if names else _of_class(group, choice)
        elif choice is not None:
            presets[f"{group}={choice}"] = preset = load(group, choice)
            defaults |= preset.choices
    return presets


def load(group: str, name: str) -> Preset:
    """A file comes before a settings class of the same name."""
    if file := files(group).get(name):
        return _read(file, group)
    if cls := classes(group).get(name):
        return _of_class(group, cls)
    raise unknown_choice(group, name, names(group))


def env_settings(name: str) -> Any:
    """The `EnvSettings` of a choice of `env=`."""
    values = dict(load("env", name).values["env"])
    return import_object(values.pop("class_path"))(**values)


def names(group: str) -> list[str]:
    return sorted({*classes(group), *files(group)})


def classes(group: str) -> dict[str, type]:
    if group not in ("algo", "env"):
        return {}
    return offered("algos" if group == "algo" else "envs")


def files(group: str) -> dict[str, Path]:
    """voltrl's own files come before a plugin's."""
    return {f.stem: f for folder in config_folders()[::-1] for f in folder.glob(f"{group}/*.yaml")}


def schemas() -> dict[str, tuple[str, type]]:
    """The group and the settings class that a file names as `/schema/NAME` in its defaults list."""
    found: dict[str, tuple[str, type]] = {}
    for group in GROUPS:
        for name, cls in classes(group).items():
            found[f"{group}_{name}" if cls.__name__ in found else cls.__name__] = group, cls
    return found


def package_of(file: Path) -> str | None:
    """Where the file's `# @package` line puts its settings, if it has such a line."""
    header = re.match(r"[-\s]*(?:#\s*@.*\s+)*?#\s*@package +(\S+)", read_text(file))
    return header[1] if header else None


def unknown_choice(group: str, name: str, known: list[str]) -> SetupError:
    hint = f" For a Gymnasium id, use env=gym env.id={name}." if group == "env" else ""
    return SetupError(f"{group}={name} is unknown. {suggest(name, known)}{hint}")


def _of_class(group: str, cls: type) -> Preset:
    return Preset({group: {"class_path": class_path(cls)}})


def _read(file: Path, group: str) -> Preset:
    """A file's settings, merged with those of the files and classes in its defaults list."""
    own = read_settings(file)
    entries = own.pop("defaults", [])
    package = (package_of(file) or group).removeprefix("_global_").lstrip(".")
    preset = Preset()
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            parent = Preset(nested({package: own}) if package else own)
        elif isinstance(entry, dict):
            choices = {re.sub("^(override |optional )*/?", "", k): v for k, v in entry.items()}
            parent = Preset(choices=choices)
        else:
            parent = _parent(entry.partition("@")[0], group)
        preset = Preset(merged(preset.values, parent.values), preset.choices | parent.choices)
    return preset


def _parent(path: str, group: str) -> Preset:
    """What an entry of a defaults list names, such as `gym`, `/policy/gru` or `/schema/NAME`."""
    folder, _, name = path.strip("/").rpartition("/")
    if folder == "schema":
        return _of_class(*schemas()[name]) if name in schemas() else Preset()
    if folder or group:
        return load(folder or group, name)
    return _read(CONFIGS / f"{name}.yaml", "")
