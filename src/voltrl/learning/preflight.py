"""The check before training: that the Trainer, the DataModule and the memory suit the algorithm."""

from collections.abc import Callable

import torch
from lightning.pytorch import Trainer

from voltrl.data.base import DataModule
from voltrl.data.env import EnvDataModule
from voltrl.envs.making import env_blame
from voltrl.policies.sizes import PolicySize
from voltrl.settings import SetupError
from voltrl.utils.imports import import_class
from voltrl.utils.memory import Need, require_memory

_COMPUTE_DTYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


def compute_dtype(trainer: Trainer) -> torch.dtype:
    """The type in which networks compute. Precisions that would round anything else are refused."""
    if trainer.precision not in _COMPUTE_DTYPES:
        raise SetupError(
            f"precision={trainer.precision} would also round rewards and probabilities. "
            f"Use one of {', '.join(_COMPUTE_DTYPES)}."
        )
    return _COMPUTE_DTYPES[trainer.precision]


def check_trainer(trainer: Trainer, algorithm: str, mixes_precision: bool) -> None:
    if compute_dtype(trainer) != torch.float32 and not mixes_precision:
        raise SetupError(f"{algorithm} needs float32. Set precision=32-true.")
    if trainer.strategy.root_device.type == "mps":
        raise SetupError("Apple's GPUs lack the float64 of the statistics. Set accelerator=cpu.")


def check_pairing(algorithm: type, data: DataModule, needed: str) -> None:
    """Refuse one of voltrl's DataModules that is for other algorithms than this built-in one."""
    built_in = all(kind.__module__.startswith("voltrl.") for kind in (algorithm, type(data)))
    if built_in and type(data) is not import_class(needed, DataModule):
        raise SetupError(
            f"{algorithm.__name__} cannot learn from a {type(data).__name__}. Use {needed}."
        )


def check_memory(
    trainer: Trainer,
    data: DataModule,
    update_needs: Callable[[DataModule, PolicySize], list[Need]],
    size: PolicySize,
    is_made: bool,
) -> None:
    """Refuse a run that cannot fit.

    Args:
        trainer, data: the run's Trainer and DataModule.
        update_needs: gives the memory that the algorithm's update takes.
        size: the policy's size.
        is_made: whether the policy's weights are in memory already.
    """
    workers, phases = 0, []
    if isinstance(data, EnvDataModule):
        size, workers = size._replace(blame=size.blame | env_blame(data.env)), data.local_workers
        phases = [[data.rollout_need()], [data.acting_need(size.widest, size.blame)]]
    held = [
        Need(0 if is_made else size.weights, size.blame, "device"),
        # Workers may keep their copies in half precision.
        Need(size.weights // 2, size.blame, "worker"),
        *data.memory_needs(),
    ]
    gpu = _free_on_gpu(device) if (device := trainer.strategy.root_device).type == "cuda" else None
    # The phases take turns, so their needs are not added up.
    for phase in [*phases[:1], update_needs(data, size), *phases[1:]]:
        require_memory(*held, *phase, ranks=trainer.num_devices, workers=workers, gpu=gpu)


def _free_on_gpu(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
