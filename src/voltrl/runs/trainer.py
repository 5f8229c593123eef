"""The Trainer, with what reinforcement learning needs filled in."""

import os
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from voltrl.learning.progress_bar import StepsBar
from voltrl.policies.policy import has_bfloat16
from voltrl.runs.checkpoints import AtomicCheckpointIO
from voltrl.runs.performance import PerfMonitor
from voltrl.settings import SetupError

TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": -1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "log_every_n_steps": 1,
    "use_distributed_sampler": False,
    # Evaluation's environments and actor outlive the call, so their tensors must be ordinary ones.
    "inference_mode": False,
}
# Each argument's default, and the setting that does its job.
_NOT_FOR_THE_TRAINER = {
    "gradient_clip_val": (None, "algo.max_grad_norm"),
    "gradient_clip_algorithm": (None, "algo.max_grad_norm"),
    "accumulate_grad_batches": (1, "algo.minibatch_size"),
    "val_check_interval": (None, "eval.every_steps"),
}


def make_trainer(
    arguments: dict[str, Any], callbacks: list[Callback], loggers: list[Logger], large_policy: bool
) -> Trainer:
    """A Trainer from the user's arguments, with our callbacks and loggers beside theirs."""
    arguments = dict(arguments)
    _refuse_unusable(arguments)
    arguments["accelerator"] = _accelerator(arguments)
    if arguments["precision"] is None:
        on_gpu = arguments["accelerator"] in ("cuda", "gpu") and torch.cuda.is_available()
        pays = large_policy and has_bfloat16("cuda" if on_gpu else "cpu")
        arguments["precision"] = "bf16-mixed" if pays else "32-true"
    own = listed(arguments["callbacks"])
    # The user's callbacks follow the budget and precede the saving, so a checkpoint has their work.
    arguments["callbacks"] = [PerfMonitor(), *callbacks[:1], *own, *callbacks[1:]]
    if arguments["enable_progress_bar"] is not False and not any(
        isinstance(x, ProgressBar) for x in own
    ):
        arguments["callbacks"].append(StepsBar())
    arguments["logger"] = [*loggers, *listed(arguments["logger"])]
    arguments["plugins"] = listed(arguments["plugins"])
    if not any(isinstance(plugin, CheckpointIO) for plugin in arguments["plugins"]):
        arguments["plugins"].append(AtomicCheckpointIO())
    _set_process_variables(arguments)
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise SetupError(f"Lightning refuses the Trainer's settings: {error}") from error


def expected_device(arguments: dict[str, Any]) -> torch.device:
    """The device that this rank's Trainer will have. Lightning refuses one that is absent."""
    kind, devices = _accelerator(arguments), arguments["devices"]
    backend = torch._C._get_privateuse1_backend_name()
    kind = {"gpu": "cuda", "cuda": "cuda", backend: backend}.get(kind if type(kind) is str else "")
    if kind is None or not torch.get_device_module(kind).is_available():
        return torch.device("cpu")
    place = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    place = 0 if has_one_rank(arguments) else place
    if isinstance(devices, str) and "," in devices:
        devices = [int(each) for each in devices.split(",") if each.strip().isdigit()]
    if isinstance(devices, list) and place < len(devices):
        place = devices[place]
    return torch.device(kind, place % torch.get_device_module(kind).device_count())


def has_one_rank(arguments: dict[str, Any]) -> bool:
    """Whether the Trainer will train alone, whichever task of a launcher this process is."""
    devices = arguments["devices"]
    if str(devices) in ("auto", "-1"):
        devices = torch.cuda.device_count() if _accelerator(arguments) in ("cuda", "gpu") else 1
    if isinstance(devices, str) and "," in devices:
        devices = [each for each in devices.split(",") if each.strip()]
    one = len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"
    return one and arguments["num_nodes"] == 1 and arguments["strategy"] == "auto"


def rank_of(arguments: dict[str, Any]) -> int:
    """This process's rank. A task of a launcher that trains alone has rank 0."""
    gate: Any = rank_zero_only
    return 0 if has_one_rank(arguments) else gate.rank


def _accelerator(arguments: dict[str, Any]) -> Any:
    if arguments["accelerator"] != "auto":
        return arguments["accelerator"]
    # Apple's GPUs are never chosen: they lack the float64 that the normalisers need.
    return "cuda" if torch.cuda.is_available() else "cpu"


def _refuse_unusable(arguments: dict[str, Any]) -> None:
    for name, (default, instead) in _NOT_FOR_THE_TRAINER.items():
        if arguments[name] != default:
            raise SetupError(f"trainer.{name} does not work here. Set {instead} instead.")
    if arguments["enable_checkpointing"] is False:
        raise SetupError("A run always has checkpoints. For fewer, set checkpoint.keep_best=0.")


def _set_process_variables(arguments: dict[str, Any]) -> None:
    if arguments["accelerator"] == "cpu":
        # Lightning sets this, which makes every optimiser step search for NVIDIA's library.
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    if arguments["num_nodes"] == 1 and sys.platform == "linux":
        # Otherwise gloo listens on the address that the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def listed(given: Any) -> list[Any]:
    """A Trainer argument that may be one object, several or none, as a list."""
    if given is None or isinstance(given, bool):
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
