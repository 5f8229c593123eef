"""From Hydra's composed config to the one that the Lightning CLI reads."""

from dataclasses import fields
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.classes import import_class
from voltrl.settings.run import MachineSettings

_FOR_THE_DATA = ("rollout", "replay", "teacher", "eval", "workers", "backend", "worker")


def to_fit_config(composed: DictConfig, name: str) -> dict[str, Any]:
    tree = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    del tree["use_tuned"]
    algo, env = tree.pop("algo"), tree.pop("env")
    kind: Any = import_class(algo.pop("class_path"), AlgoSettings)
    data: dict[str, Any] = {key: tree.pop(key) for key in _FOR_THE_DATA if key in tree}
    data["env"] = {"class_path": env.pop("class_path"), "init_args": env}
    model = {"algo": algo, "policy": tree.pop("policy"), **tree.pop("module_kwargs")}
    module = (tree.pop("module") or kind.module).replace(":", ".")
    machine = {setting.name: tree.pop(setting.name) for setting in fields(MachineSettings)}
    return {
        **tree,
        "name": tree["name"] or name,
        "model": {"class_path": module, "init_args": model},
        "data": {"class_path": kind.data, "init_args": data},
        "trainer": machine | tree["trainer"],
    }
