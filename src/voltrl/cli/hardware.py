"""The parts of a tuned file that hold only on some machines."""

import shutil
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf

from voltrl.utils.flat import Flat, flatten

_ON_A_GPU, _SIMULATED_THERE = "with_gpu", "with_env_on_gpu"


def for_this_machine(tuned: dict[Any, Any], composed: DictConfig) -> Flat:
    """The file's settings, and over them those of its sections that apply.

    `with_gpu` maps a least number of cores for each GPU to the settings that suit so many.
    `with_env_on_gpu` holds under `env.device=learner`.
    """
    found = flatten({k: v for k, v in tuned.items() if k not in (_ON_A_GPU, _SIMULATED_THERE)})
    if tuned.keys() & {_ON_A_GPU, _SIMULATED_THERE} and _learns_on_gpu(composed):
        # Only now, since it imports torch.
        from voltrl.utils.machine import cores_of_a_rank

        cores = cores_of_a_rank(_gpus_used(_chosen(composed, "devices", 1)))
        for least, settings in sorted(tuned.get(_ON_A_GPU, {}).items()):
            found |= flatten(settings) if cores >= least else {}
        if _chosen(composed.env, "device", "auto") == "learner":
            found |= flatten(tuned.get(_SIMULATED_THERE, {}))
    return found


def _learns_on_gpu(composed: DictConfig) -> bool:
    accelerator = _chosen(composed.trainer, "accelerator", _chosen(composed, "accelerator", "auto"))
    return has_gpu() if accelerator == "auto" else accelerator in ("cuda", "gpu")


def _gpus_used(devices: Any) -> int:
    if str(devices) in ("-1", "auto"):
        import torch

        return torch.cuda.device_count()
    return devices if isinstance(devices, int) else str(devices).strip(",").count(",") + 1


@cache
def has_gpu() -> bool:
    # Importing torch takes seconds, which a machine without a GPU's driver is spared.
    if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return False
    import torch

    return torch.cuda.is_available()


def _chosen(node: DictConfig, key: str, default: Any) -> Any:
    """One that nobody has set is an interpolation, which would ask for the tuned settings again."""
    unset = key not in node.keys() or OmegaConf.is_interpolation(node, key)  # noqa: SIM118
    return default if unset else node[key]
