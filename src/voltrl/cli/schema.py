"""Hydra's nodes, seeded from the settings classes, and the tuned settings that fill them in.

Each default is written as `${tuned:key,default}`. So a tuned value replaces only a default, and
whatever a group's file or the command line sets replaces both.
"""

import json
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from voltrl import settings
from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.classes import import_class
from voltrl.settings.files import CONFIGS
from voltrl.settings.keys import flatten
from voltrl.settings.run import MachineSettings, RunSettings


@cache
def register() -> None:
    """Offer each settings class to the YAML files as `/schema/<class>`."""
    OmegaConf.register_new_resolver("tuned", _tuned_or_default, replace=True)
    store = ConfigStore.instance()
    top_level = {
        **_node(RunSettings),
        **_node(MachineSettings),
        "workers": _leaf("workers", "auto"),
        "backend": _leaf("backend", "process"),
        "worker": _node(settings.WorkerSettings, "worker."),
        "policy": _node(settings.PolicySettings, "policy."),
        "rollout": _node(settings.RolloutSettings, "rollout."),
        "eval": _node(settings.EvalSettings, "eval."),
        "module": None,
        "module_kwargs": {},
        "trainer": {},
    }
    store.store("run", top_level, group="schema")
    store.store("ReplaySettings", _node(settings.ReplaySettings, "replay."), group="schema")
    for name in settings.__all__:
        cls = getattr(settings, name)
        if issubclass(cls, AlgoSettings | settings.EnvSettings):
            prefix = "algo." if issubclass(cls, AlgoSettings) else "env."
            node = {"class_path": f"voltrl.settings.{name}", **_node(cls, prefix)}
            store.store(name, node, group="schema")


def applied(composed: DictConfig) -> dict[str, Any]:
    """The tuned settings that nothing has overridden."""
    written = flatten(OmegaConf.to_container(composed))
    tuned = _tuned(composed).items()
    return {key: value for key, value in tuned if str(written.get(key)).startswith("${tuned:")}


def _node(cls: type, prefix: str = "") -> dict[str, Any]:
    node: dict[str, Any] = {}
    for setting in fields(cls):
        factory, key = setting.default_factory, prefix + setting.name
        default = setting.default if factory is MISSING else factory()
        if is_dataclass(default):
            node[setting.name] = _node(type(default), f"{key}.")
        else:
            # The id chooses the tuned settings, and a dict has to stay open to new keys.
            fixed = key == "env.id" or isinstance(default, dict)
            node[setting.name] = default if fixed else _leaf(key, default)
    return node


def _leaf(key: str, default: Any) -> str:
    return f"${{tuned:{key},{json.dumps(default)}}}"


def _tuned_or_default(key: str, default: Any, *, _root_: DictConfig) -> Any:
    value = _tuned(_root_).get(key, default)
    # `--resolve` writes the result back into the config, which takes no plain list.
    return OmegaConf.create(value) if isinstance(value, list) else value


def _tuned(composed: DictConfig) -> dict[str, Any]:
    if not composed.use_tuned:
        return {}
    return _read_tuned(composed.algo.class_path, composed.env.class_path, str(composed.env.id))


@cache
def _read_tuned(algo_class: str, env_class: str, env_id: str) -> dict[str, Any]:
    """The settings for the environment's family, and over them those for its id."""
    algo: Any = import_class(algo_class, AlgoSettings)
    env: Any = import_class(env_class, settings.EnvSettings)
    folder = CONFIGS / "tuned" / algo.family
    files = list(folder.glob(f"{env.family}.yaml"))
    files += [file for file in folder.glob(f"{env.family}/*.yaml") if file.stem == env_id]
    layers = (OmegaConf.to_container(OmegaConf.load(file)) for file in files)
    return {key: value for layer in layers for key, value in flatten(layer).items()}
