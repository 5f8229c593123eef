"""A callback that lets a test see inside each DDP rank."""

from pathlib import Path

import torch
from lightning.pytorch import Callback


class SaveEachRank(Callback):
    def on_train_end(self, trainer, pl_module):
        folder = Path(trainer.logger.save_dir)
        torch.save(pl_module.policy.state_dict(), folder / f"rank{trainer.global_rank}.pt")
        torch.save(pl_module.state_dict(), folder / f"module{trainer.global_rank}.pt")
