"""An algorithm learns from any DataModule, also one that has no environment."""

import time

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from lightning.pytorch import LightningModule, Trainer
from tensordict import TensorDict

import voltrl
from voltrl.collectors.rollouts import Rollout
from voltrl.data.base import DataModule
from voltrl.settings import BCSettings, PolicySettings, SetupError

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Signs(DataModule):
    """Recorded decisions, whose action is 1 where the observation is positive."""

    env_spec = voltrl.EnvSpec({"agents": voltrl.AgentGroup(Box(-1, 1, (1,)), Discrete(2))})
    batches_per_epoch = 15

    def next_batch(self):
        observation, yes = torch.rand(64, 1, 1) * 2 - 1, torch.ones(64, 1, dtype=torch.bool)
        steps = {"observation": observation, "raw_action": (observation > 0).long()}
        steps |= {"valid": yes, "filled": yes, "version": torch.zeros(64, 1, dtype=torch.long)}
        groups = {"agents": voltrl.Trajectories(TensorDict(steps, [64, 1]))}
        return Rollout(groups, TensorDict(batch_size=0), 64, time.time(), time.time(), yes[:, 0])


def test_a_clone_learns_from_recorded_decisions_and_is_loaded():
    model = voltrl.BC(BCSettings(lr=0.03), PolicySettings(hidden=[8]))
    trainer = Trainer(max_epochs=2, accelerator="cpu", **QUIET)
    trainer.fit(model, Signs())
    trainer.save_checkpoint("clone.ckpt")
    actions, _ = voltrl.load("clone.ckpt").predict(np.float32([[-0.6], [0.6]]))
    assert (actions.tolist(), model.progress.env_steps) == ([0, 1], 2 * 15 * 64)


def test_a_module_without_voltrls_policy_is_sent_to_the_datamodule_for_it():
    class Own(LightningModule):
        def training_step(self, batch):
            raise AssertionError

        def configure_optimizers(self):
            return None

    data = voltrl.RolloutDataModule("CartPole-v1", workers=0)
    with pytest.raises(SetupError, match=r"use voltrl\.CollectorDataModule"):
        Trainer(max_epochs=1, accelerator="cpu", **QUIET).fit(Own(), data)
