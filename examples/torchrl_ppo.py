"""TorchRL's PPO on CartPole, under Lightning's Trainer. Run it again to go on from its checkpoint.

python torchrl_ppo.py [STEPS [RANKS]]
"""

import sys

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

import voltrl

steps, ranks = [*map(int, sys.argv[1:]), *[30_000, 1][len(sys.argv) - 1 :]]
seed_everything(0)

logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
policy = ProbabilisticActor(
    logits, ["logits"], distribution_class=Categorical, return_log_prob=True
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), ["observation"])
loss = ClipPPOLoss(policy, critic, normalize_advantage=True, entropy_coeff=0.0)
loss.make_value_estimator(gamma=0.98, lmbda=0.8)


def make_collector(rank):
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(rank)
    return Collector(env, policy, frames_per_batch=512)


data = voltrl.CollectorDataModule(make_collector, epoch_steps=5120)
model = voltrl.LossAlgorithm(loss, policy, lr=2e-3, epochs=8, minibatch_size=256)

saving = ModelCheckpoint("ppo", save_last=True)
trainer = Trainer(
    callbacks=[voltrl.Budget(total_steps=steps), saving],
    max_epochs=-1,
    accelerator="cpu",
    devices=ranks,
)
trainer.fit(model, data, ckpt_path="last")
print("Recent training return:", data.progress.recent_means().get("return"))
