"""Hydra's nodes, seeded from the settings classes, and the tuned settings that fill them in.

Each default is written as `${tuned:key,default}`. So a tuned value replaces only a default, and
whatever a group's file or the command line sets replaces both.
"""

import json
import re
from copy import deepcopy
from functools import cache
from typing import Any, cast

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from voltrl.cli.hardware import for_this_machine
from voltrl.plugins import config_folders, offered
from voltrl.settings import AlgoSettings, EnvSettings, ReplaySettings
from voltrl.settings.run import all_defaults
from voltrl.utils.flat import Flat, defaults_of
from voltrl.utils.imports import class_path, given_object, import_class

UNSET = "${tuned:"
"""How the value of a setting that nobody has set begins."""


class _PluginFolders(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in config_folders()[1:]:
            search_path.append("plugin", f"file://{folder}")


@cache
def register() -> None:
    """Make each plugin's classes choices, and offer them to YAML files as `/schema/<class>`."""
    OmegaConf.register_new_resolver("tuned", _tuned_or_default, replace=True)
    Plugins.instance().register(_PluginFolders)
    store = ConfigStore.instance().store
    store(
        "run",
        {**_node(all_defaults()), "module": None, "module_kwargs": {}, "trainer": {}},
        "schema",
    )
    store("ReplaySettings", _node(defaults_of(ReplaySettings), "replay."), "schema")
    taken = set()
    for group, classes in {"algo": offered("algos"), "env": offered("envs")}.items():
        for choice, cls in classes.items():
            name = f"{group}_{choice}" if cls.__name__ in taken else cls.__name__
            taken.add(name)
            _offer(group, choice, name, cls)


def choice_for(group: str, cls: type) -> str:
    """The choice of `algo=` or `env=` that has these settings. One is made if there is none."""
    register()
    for choice, known in offered("algos" if group == "algo" else "envs").items():
        if known is cls:
            return choice
    _offer(group, cls.__name__, f"own_{cls.__name__}", cls)
    return cls.__name__


def _offer(group: str, choice: str, name: str, cls: Any) -> None:
    store, common = ConfigStore.instance().store, all_defaults()
    node = {"class_path": class_path(cls), **_node(defaults_of(cls), f"{group}.")}
    data = {}
    if group == "algo":
        data = defaults_of(cls.data_settings) | defaults_of(cls.policy_settings, "policy.")
    if own := {key: data[key] for key in data if common.get(key, ...) != data[key]}:
        store(f"{name}_data", _node(own), "schema")
        node["defaults"] = [f"/schema/{name}_data@_global_", "_self_"]
    store(name, node, "schema")
    # A file of this name comes first.
    store(choice, {"defaults": [f"/schema/{name}@_here_"]}, group)


def classes_in(composed: DictConfig) -> tuple[Any, Any]:
    """The settings classes of its algorithm and of its environment."""
    return (
        import_class(composed.algo.class_path, AlgoSettings),
        import_class(composed.env.class_path, EnvSettings),
    )


def tuned_for(composed: DictConfig) -> Flat:
    """Whether or not it is to use them."""
    algo, env = classes_in(composed)
    env_id = str(composed.env.get("id", env.id))
    # An environment that Gymnasium has made still knows its id.
    env_id = getattr(given_object(env_id), "made_as", None) or env_id
    layers = (for_this_machine(x, composed) for x in _read_tuned(algo.family, env.family, env_id))
    return {key: value for layer in layers for key, value in layer.items()}


def resolved(composed: DictConfig) -> dict[str, Any]:
    """As plain data. OmegaConf's parser is slow, so it gets only what the user interpolated."""
    tuned = _in_place_of_defaults(composed)

    def fill(node: Any) -> Any:
        if isinstance(node, str) and (unset := re.fullmatch(r"\$\{tuned:([\w.]+),([^$]*)\}", node)):
            return deepcopy(tuned[unset[1]]) if unset[1] in tuned else json.loads(unset[2])
        return {key: fill(part) for key, part in node.items()} if isinstance(node, dict) else node

    tree = fill(OmegaConf.to_container(composed))
    return cast(Any, OmegaConf.to_container(composed, resolve=True)) if "${" in str(tree) else tree


def _in_place_of_defaults(composed: DictConfig) -> Flat:
    algo, env = classes_in(composed)
    return algo.env_defaults(env) | (tuned_for(composed) if composed.use_tuned else {})


def _node(defaults: Flat, prefix: str = "") -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, default in defaults.items():
        section, _, name = key.rpartition(".")
        # The id chooses the tuned settings, and OmegaConf cannot read a dict in an interpolation.
        fixed = prefix + key == "env.id" or "{" in json.dumps(default)
        leaf = default if fixed else f"{UNSET}{prefix}{key},{json.dumps(default)}}}"
        (tree.setdefault(section, {}) if section else tree)[name] = leaf
    return tree


def _tuned_or_default(key: str, default: Any, *, _root_: DictConfig) -> Any:
    value = _in_place_of_defaults(_root_).get(key, default)
    # `--resolve` writes the result back into the config, which takes no plain list.
    return OmegaConf.create(value) if isinstance(value, list) else value


@cache
def _read_tuned(algo: str, env: str, env_id: str) -> list[Any]:
    """The files for any environment, for its family and for its id. Later ones go over earlier."""
    folders = [folder / "tuned" / algo for folder in config_folders()[::-1]]
    files = [f for name in ("any", env) for folder in folders for f in folder.glob(f"{name}.yaml")]
    files += [f for folder in folders for f in folder.glob(f"{env}/*.yaml") if f.stem == env_id]
    return [OmegaConf.to_container(OmegaConf.load(file)) for file in files]
