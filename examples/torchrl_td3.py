"""TorchRL's TD3 on Pendulum, under Lightning's Trainer. Run it again to go on from its checkpoint.

python torchrl_td3.py [STEPS [RANKS]]
"""

import sys

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, AdditiveGaussianModule, TanhModule, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss

import voltrl

steps, ranks = [*map(int, sys.argv[1:]), *[12_000, 1][len(sys.argv) - 1 :]]
seed_everything(0)
env = GymEnv("Pendulum-v1")
env.set_seed(0)

hidden = {"num_cells": [64, 64], "activation_class": nn.ReLU}
actor = TensorDictSequential(
    TensorDictModule(MLP(3, 1, **hidden), ["observation"], ["param"]),
    TanhModule(["param"], ["action"], spec=env.action_spec),
)
critic = ValueOperator(MLP(4, 1, **hidden), ["observation", "action"])
loss = TD3Loss(actor, critic, action_spec=env.action_spec, loss_function="l2")
loss.make_value_estimator(gamma=0.98)
noise = AdditiveGaussianModule(env.action_spec, sigma_init=0.3, sigma_end=0.1)
policy = TensorDictSequential(actor, noise)

collector = Collector(env, policy, frames_per_batch=100, init_random_frames=1000)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=256)
data = voltrl.CollectorDataModule(collector, buffer, updates_per_step=0.5, epoch_steps=2000)
model = voltrl.LossAlgorithm(loss, policy, SoftUpdate(loss, tau=0.02), lr=2e-3)

saving = ModelCheckpoint("td3", save_last=True)
trainer = Trainer(
    callbacks=[voltrl.Budget(total_steps=steps), saving],
    max_epochs=-1,
    accelerator="cpu",
    devices=ranks,
)
trainer.fit(model, data, ckpt_path="last")
print("Recent training return:", data.progress.recent_means().get("return"))
