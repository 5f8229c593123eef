"""Callbacks that stop a run at a chosen moment, or watch it."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import TorchCheckpointIO

from voltrl.runs.files import replacing


class Killed(BaseException):
    """As `kill -9`, it gives nothing the chance to save."""


class StopAt(Callback):
    """At the first call of a hook once so many steps have been taken."""

    def __init__(self, hook: str, steps: int, kill: bool):
        def stop(trainer, algorithm, *_, **__):
            if algorithm.progress.env_steps >= steps:
                if kill:
                    raise Killed
                signal.raise_signal(signal.SIGTERM)

        setattr(self, hook, stop)


def stop_at(hook, steps, kill=False):
    arguments = f"{{hook:{hook},steps:{steps},kill:{kill}}}"
    return f"trainer.callbacks=[{{class_path:faults.StopAt,init_args:{arguments}}}]"


class KilledInMidSave(TorchCheckpointIO):
    """Dies for real with half of the second `last.ckpt` written."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with replacing(Path(path), binary=True) as file:
            torch.save(checkpoint, file)
            if Path(path).name == "last.ckpt" and Path(path).exists():
                file.truncate(file.tell() // 2)
                os.kill(os.getpid(), signal.SIGKILL)


class SlowLearner(Callback):
    """Notes the memory and the open files of the learner and its workers, update by update."""

    def __init__(self):
        self.memory, self.files = [], []

    def on_train_batch_end(self, *_):
        time.sleep(0.02)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self.memory.append(sum(member.memory_info().rss for member in family))
        self.files.append(sum(member.num_fds() for member in family))
