"""Hydra's nodes, seeded from the settings classes, and the tuned settings that fill them in.

Each default is written as `${tuned:key,default}`. So a tuned value replaces only a default, and
whatever a group's file or the command line sets replaces both.
"""

import json
import re
from copy import deepcopy
from functools import cache
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from voltrl import settings
from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.classes import import_class
from voltrl.settings.defaults import Flat, defaults_of
from voltrl.settings.files import CONFIGS
from voltrl.settings.keys import flatten
from voltrl.settings.run import MachineSettings, RunSettings

UNSET = "${tuned:"
"""How the value of a setting that nobody has set begins."""


def common_defaults() -> Flat:
    """Those that every algorithm and environment has."""
    return {
        **defaults_of(RunSettings),
        **defaults_of(MachineSettings),
        "workers": "auto",
        "backend": "process",
        **defaults_of(settings.WorkerSettings, "worker."),
        **defaults_of(settings.PolicySettings, "policy."),
        **defaults_of(settings.RolloutSettings, "rollout."),
        **defaults_of(settings.EvalSettings, "eval."),
    }


@cache
def register() -> None:
    """Offer each settings class to the YAML files as `/schema/<class>`."""
    OmegaConf.register_new_resolver("tuned", _tuned_or_default, replace=True)
    store = ConfigStore.instance()
    top_level: Flat = {
        **_node(common_defaults()),
        "module": None,
        "module_kwargs": {},
        "trainer": {},
    }
    store.store("run", top_level, group="schema")
    replay = _node(defaults_of(settings.ReplaySettings), "replay.")
    store.store("ReplaySettings", replay, group="schema")
    for name in settings.__all__:
        cls = getattr(settings, name)
        if issubclass(cls, AlgoSettings | settings.EnvSettings):
            prefix = "algo." if issubclass(cls, AlgoSettings) else "env."
            node = {"class_path": f"voltrl.settings.{name}", **_node(defaults_of(cls), prefix)}
            store.store(name, node, group="schema")


def classes_in(composed: DictConfig) -> tuple[Any, Any]:
    """The settings classes of its algorithm and of its environment."""
    return (
        import_class(composed.algo.class_path, AlgoSettings),
        import_class(composed.env.class_path, settings.EnvSettings),
    )


def tuned_for(composed: DictConfig) -> Flat:
    """Whether or not it is to use them."""
    return _read_tuned(composed.algo.class_path, composed.env.class_path, str(composed.env.id))


def resolved(composed: DictConfig) -> dict[str, Any]:
    """As plain data. OmegaConf's parser is slow, so it gets only what the user interpolated."""
    tuned = tuned_for(composed) if composed.use_tuned else {}

    def fill(node: Any) -> Any:
        if isinstance(node, str) and (unset := re.fullmatch(r"\$\{tuned:([\w.]+),([^$]*)\}", node)):
            return deepcopy(tuned[unset[1]]) if unset[1] in tuned else json.loads(unset[2])
        return {key: fill(part) for key, part in node.items()} if isinstance(node, dict) else node

    tree = fill(OmegaConf.to_container(composed))
    return cast(Any, OmegaConf.to_container(composed, resolve=True)) if "${" in str(tree) else tree


def _node(defaults: Flat, prefix: str = "") -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, default in defaults.items():
        section, _, name = key.rpartition(".")
        # The id chooses the tuned settings, and a dict has to stay open to new keys.
        fixed = prefix + key == "env.id" or isinstance(default, dict)
        leaf = default if fixed else f"{UNSET}{prefix}{key},{json.dumps(default)}}}"
        (tree.setdefault(section, {}) if section else tree)[name] = leaf
    return tree


def _tuned_or_default(key: str, default: Any, *, _root_: DictConfig) -> Any:
    value = tuned_for(_root_).get(key, default) if _root_.use_tuned else default
    # `--resolve` writes the result back into the config, which takes no plain list.
    return OmegaConf.create(value) if isinstance(value, list) else value


@cache
def _read_tuned(algo_class: str, env_class: str, env_id: str) -> Flat:
    """The settings for the environment's family, and over them those for its id."""
    algo: Any = import_class(algo_class, AlgoSettings)
    env: Any = import_class(env_class, settings.EnvSettings)
    folder = CONFIGS / "tuned" / algo.family
    files = list(folder.glob(f"{env.family}.yaml"))
    files += [file for file in folder.glob(f"{env.family}/*.yaml") if file.stem == env_id]
    layers = (OmegaConf.to_container(OmegaConf.load(file)) for file in files)
    return {key: value for layer in layers for key, value in flatten(layer).items()}
