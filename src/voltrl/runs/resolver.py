"""The one path by which a setting gets its value, for Hydra, the Lightning CLI and Python alike.

Each of these replaces the one before it: the default, the tuned value, the value in a preset that
the user chose, and the value that the user set. The result is a `Command`, which `runs.building`
validates and builds. This module does not import torch, so a misspelt key is refused at once.
"""

import re
import shutil
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self

from voltrl.plugins import config_folders
from voltrl.presets import Choices, Preset, choose, names
from voltrl.runs.keys import MACHINE_KEYS, OBJECT_KEYS, all_defaults, as_stored, unknown_setting
from voltrl.settings import AlgoSettings, EnvSettings
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat, Tree, flatten, merged, nested
from voltrl.utils.imports import given_object, import_class
from voltrl.utils.reading import read_settings

_OUTSIDE_THE_CLASSES: Tree = {
    "module": None,
    "module_kwargs": {},
    "trainer": {},
    "use_tuned": False,
}
"""The settings that no dataclass declares, with their defaults."""
_NOT_SETTINGS = ("algo.class_path", "env.class_path", "use_tuned")


@dataclass
class Defaults:
    """What one version of voltrl fills in for one task. A run keeps this in `defaults.json`."""

    classes: list[str] = field(default_factory=list)
    """The names of the algorithm's and the environment's settings classes."""
    plain: Flat = field(default_factory=dict)
    """The default of every setting."""
    tuned: Flat = field(default_factory=dict)
    """The task's tuned values, whether or not the command uses them."""
    groups: dict[str, Flat] = field(default_factory=dict)
    """What each chosen preset sets, under a key such as `policy=lstm`."""


@dataclass
class Command:
    """A request to train: its settings, and where each of them came from."""

    config: Tree
    """The settings, in the format of `config.yaml`."""
    own: list[str]
    """The keys that the user set, on the command line, in a call or in a file."""
    trust: bool = False
    """Whether a run's folder may run the code that it names."""
    defaults: Defaults = field(default_factory=Defaults)
    """Today's values for the other keys."""
    use_tuned: bool = False
    tuned_family: str = ""
    """The folder of the task's tuned files. It is empty for a command that a config gave."""

    @classmethod
    def from_config(cls, config: Tree, trust: bool) -> Self:
        """For `voltrl fit` and a continued run, which take no tuned values or presets."""
        return cls(config, list(flatten(config)), trust)

    @property
    def chosen(self) -> list[str]:
        """The keys that the user set, by name or by choosing a preset."""
        return [*self.own, *(key for group in self.defaults.groups.values() for key in group)]

    def filled_in(self, other: Defaults) -> Flat:
        """The values that another version of voltrl would give the keys that the user left out.

        A setting which that version did not have gets today's default, and is not tuned.
        """
        values = self.defaults.plain | other.plain | (other.tuned if self.use_tuned else {})
        for choice, today in self.defaults.groups.items():
            values |= other.groups.get(choice, today)
        return {key: values[key] for key in self.defaults.plain if key not in self.own}

    def tuned_in(self, settings: Flat) -> Flat:
        """The settings that have today's tuned values because the user did not set them."""
        tuned = self.defaults.tuned.items() if self.use_tuned else ()
        return {k: v for k, v in tuned if k not in self.chosen and settings.get(k) == v}


def resolve_call(choices: Choices, keys: Flat) -> Command:
    """The command for a call of `voltrl.train`, from a choice for each group and dotted keys."""
    presets = choose(choices, "python")
    chosen = merged(*(preset.values for preset in presets.values()), _escaped(nested(keys)))
    name = "-".join(choice.partition("=")[2] for choice in list(presets)[:2])
    return resolve(chosen, presets, keys, name)


def resolve(chosen: Tree, presets: dict[str, Preset], typed: Iterable[str], name: str) -> Command:
    """Fill in all that the user has left out.

    Args:
        chosen: the presets' values, with the user's own over them.
        presets: those that come with voltrl or a plugin, which a later version may change.
        typed: the keys that the user gave. They count as set even if a preset has the same value.
        name: the run's name, unless a setting gives one.
    """
    algo, env = _classes_in(chosen)
    plain = all_defaults(algo, env) | algo.env_defaults(env)
    _require_known(chosen, plain)
    tree, tuned = layered(chosen)
    groups = {choice: _settings_in(preset.values) for choice, preset in presets.items()}
    groups = {choice: values for choice, values in groups.items() if values}
    of_presets = {key: value for values in groups.values() for key, value in values.items()}
    own = _settings_in(chosen)
    own = {k: v for k, v in own.items() if k in typed or (k, v) not in of_presets.items()}
    return Command(
        _as_config(tree, algo, name),
        own=[*as_stored(own)],
        defaults=Defaults(
            [algo.__name__, env.__name__],
            as_stored(flatten(plain)),
            as_stored(tuned),
            {choice: as_stored(values) for choice, values in groups.items()},
        ),
        use_tuned=tree["use_tuned"],
        tuned_family=f"{algo.family}/{env.family}",
    )


def layered(chosen: Tree) -> tuple[Tree, Flat]:
    """Every setting's value, under the keys that users type, and the task's tuned values."""
    algo, env = _classes_in(chosen)
    plain = all_defaults(algo, env) | algo.env_defaults(env)
    defaults = nested(plain) | _OUTSIDE_THE_CLASSES
    untuned = _interpolated(merged(defaults, chosen))
    tuned = _tuned_values(algo.family, env.family, untuned)
    # Classes of one family share tuned files, and need not all have the same settings.
    usable = {k: v for k, v in tuned.items() if untuned["use_tuned"] and _is_among(k, plain)}
    return deepcopy(_interpolated(merged(defaults, nested(usable), chosen))), tuned


def _classes_in(chosen: Tree) -> tuple[Any, Any]:
    classes = []
    for group, base in {"algo": AlgoSettings, "env": EnvSettings}.items():
        if not (isinstance(chosen.get(group), dict) and "class_path" in chosen[group]):
            raise SetupError(f"No {group} is chosen. Give one of: {', '.join(names(group))}.")
        classes.append(import_class(chosen[group]["class_path"], base))
    return classes[0].with_dataset() if chosen.get("dataset") else classes[0], classes[1]


def _settings_in(tree: Tree) -> Flat:
    return {key: value for key, value in flatten(tree).items() if key not in _NOT_SETTINGS}


def _require_known(chosen: Tree, plain: Flat) -> None:
    """The arguments of the Trainer and of a user's module are checked once they are imported."""
    later = ("algo.", "policy.") if chosen.get("module") else ()
    known = plain | _OUTSIDE_THE_CLASSES | dict.fromkeys(OBJECT_KEYS)
    for key in _settings_in(chosen):
        if not (_is_among(key, known) or key.startswith(later)):
            raise unknown_setting(key)


def _is_among(key: str, defaults: Flat) -> bool:
    """Whether the key is one of these settings, or an entry of one that is a dict."""
    dicts = tuple(f"{name}." for name, default in defaults.items() if isinstance(default, dict))
    return key in defaults or key.startswith(dicts)


def _as_config(tree: Tree, algo: type[AlgoSettings], name: str) -> Tree:
    """Move each setting to the class that takes it: the model, the DataModule or the Trainer."""
    for key in ("trainer", "module_kwargs"):
        if not isinstance(tree[key], dict):
            raise SetupError(f"{key} cannot take {tree[key]}. Set one entry, as {key}.NAME=VALUE.")
    top = dict(tree)
    del top["use_tuned"]
    model = {"algo": top.pop("algo"), "policy": top.pop("policy"), **top.pop("module_kwargs")}
    del model["algo"]["class_path"]
    module = str(top.pop("module") or algo.module).replace(":", ".")
    env = top.pop("env")
    data = {setting.name: top.pop(setting.name) for setting in fields(algo.data_settings)}
    data |= {key: top.pop(key) for key in OBJECT_KEYS if key in top}
    data["env"] = {"class_path": env.pop("class_path"), "init_args": env}
    trainer = {key: top.pop(key) for key in MACHINE_KEYS} | top["trainer"]
    return top | {
        "name": top["name"] or name,
        "trainer": trainer,
        "model": {"class_path": module, "init_args": model},
        "data": {"class_path": algo.data, "init_args": data},
    }


# Interpolations, such as `run_dir=runs/${seed}`


def _interpolated(tree: Tree) -> Tree:
    if "${" not in str(tree):
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except OmegaConfBaseException as error:
        raise SetupError(f"{error.full_key}: {str(error).splitlines()[0]}.") from error
    return resolved


def _escaped(value: Any) -> Any:
    """Keep a `${` in text from Python from being read as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_escaped(part) for part in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


# Tuned values


def _tuned_values(algo_family: str, env_family: str, untuned: Tree) -> Flat:
    """From the files for any environment, for its family and for its id. A later file wins.

    A file's `with_gpu` maps a least number of cores for each GPU to the values that suit so many.
    Its `with_env_on_gpu` has the values for `env.device=learner`.
    """
    env_id = str(untuned["env"]["id"])
    # An instance that Gymnasium has made still knows its id.
    env_id = getattr(given_object(env_id), "made_as", None) or env_id
    folders = [folder / "tuned" / algo_family for folder in config_folders()[::-1]]
    files = [f for name in ("any", env_family) for x in folders for f in x.glob(f"{name}.yaml")]
    files += [f for x in folders for f in x.glob(f"{env_family}/*.yaml") if f.stem == env_id]
    tuned: Flat = {}
    for values in map(read_settings, files):
        by_cores, with_env_on_gpu = values.pop("with_gpu", {}), values.pop("with_env_on_gpu", {})
        tuned |= flatten(values)
        if (by_cores or with_env_on_gpu) and (cores := _cores_for_each_gpu(untuned)):
            for least in sorted(by_cores):
                tuned |= flatten(by_cores[least]) if cores >= least else {}
            tuned |= flatten(with_env_on_gpu) if untuned["env"]["device"] == "learner" else {}
    return tuned


def _cores_for_each_gpu(settings: Tree) -> int | None:
    """None if the run will learn on the CPU."""
    machine = settings | (settings["trainer"] if isinstance(settings["trainer"], dict) else {})
    accelerator, devices = machine["accelerator"], machine["devices"]
    if not (has_gpu() if accelerator == "auto" else accelerator in ("cuda", "gpu")):
        return None
    import torch

    from voltrl.utils.machine import cores_of_a_rank

    if str(devices) in ("-1", "auto"):
        return cores_of_a_rank(max(torch.cuda.device_count(), 1))
    listed = str(devices).strip(",").count(",") + 1
    return cores_of_a_rank(max(devices, 1) if isinstance(devices, int) else listed)


@cache
def has_gpu() -> bool:
    # Importing torch takes seconds, which a machine without a GPU's driver is spared.
    if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return False
    import torch

    return torch.cuda.is_available()
