"""What shapes a run although no setting names it."""

import hashlib
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from voltrl.data.base import EnvDataModule
from voltrl.learning.algorithm import Algorithm
from voltrl.policies.stored import read_checkpoint
from voltrl.runs.trainer import listed
from voltrl.settings import SetupError
from voltrl.settings.objects import code_digest
from voltrl.settings.run import RunSettings


def origins(
    run: RunSettings, algorithm: Algorithm, data: EnvDataModule, trainer: dict[str, Any]
) -> dict[str, str]:
    """A digest of each, under the words by which a warning names it."""
    own = [_described(each) for each in listed(trainer["callbacks"]) if _may_act(each)]
    found = {
        "callbacks": hashlib.sha256(repr(own).encode()).hexdigest()[:8],
        "environment's code": data.probed.code,
        "algorithm's code": code_digest(type(algorithm)),
    }
    if run.init_from is not None:
        # It is needed only at the start, and may be gone by now.
        with suppress(SetupError):
            found["init_from"] = str(
                read_checkpoint(run.init_from)["voltrl"]["progress"]["env_steps"]
            )
    return found


def _may_act(callback: Callback) -> bool:
    """Lightning's own only watch, unless they are given the user's functions."""
    return isinstance(callback, LambdaCallback) or not type(callback).__module__.startswith(
        "lightning."
    )


def _described(callback: Callback) -> list[Any]:
    numbers = [each for each in vars(callback).items() if isinstance(each[1], int | float | str)]
    return [type(callback).__name__, code_digest(type(callback)), numbers]
