"""What a user might write for each seam, with public names alone."""

import random

import torch
from tensordict import TensorDict
from torch import nn

import voltrl
from voltrl.settings import APPOSettings, PolicySettings


class Bonus(voltrl.Extension):
    def __init__(self, amount=1.0):
        super().__init__()
        self.amount = amount

    def reward(self, group, batch):
        return torch.full_like(batch.steps["reward"], self.amount)


class Prefer(voltrl.Extension):
    """Makes one action likely, whatever it earns."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def loss(self, group, batch, indices, output):
        chosen = batch.steps["raw_action"].take(indices) == self.action
        return 100 * torch.where(chosen, -output.log_prob, output.log_prob)


class PredictAction(voltrl.Extension):
    """An auxiliary head on the policy's own features."""

    def setup(self, policy):
        widths = {name: network.trunks[0].features for name, network in policy.networks.items()}
        self.heads = nn.ModuleDict({name: nn.Linear(width, 1) for name, width in widths.items()})

    def loss(self, group, batch, indices, output):
        taken = batch.steps["raw_action"][..., 0].take(indices)
        return (self.heads[group](output.features)[:, 0] - taken).square()


class Averaged(PredictAction):
    def loss(self, *arguments):
        return super().loss(*arguments).mean()


class Scaled(voltrl.ActorCritic):
    """A network with an argument of its own."""

    def __init__(self, group, spec, settings, dtype, factor):
        super().__init__(group, spec, settings, dtype)
        self.factor = factor

    def prepare(self, observations):
        return [rows * self.factor for rows in super().prepare(observations)]


class ScaledPPO(voltrl.APPO):
    network_class = Scaled

    def __init__(self, algo: APPOSettings, policy: PolicySettings):
        super().__init__(algo, policy)

    def network_args(self):
        return {"factor": 2.0}


class Annealed(voltrl.APPO):
    """Its loss reads a number that changes with every rollout."""

    def __init__(self, algo: APPOSettings, policy: PolicySettings):
        super().__init__(algo, policy)

    def compute_loss(self, log_ratio, advantage, value_loss, entropy):
        loss = super().compute_loss(log_ratio, advantage, value_loss, entropy)
        return loss - entropy * 100 / (100 + self.progress.env_steps)


class Reading(Annealed):
    """Its loss branches on a tensor's value."""

    def compute_loss(self, log_ratio, advantage, value_loss, entropy):
        return -log_ratio * advantage * (2 if advantage.mean() > 0 else 1) + value_loss


class Standardizing(Annealed):
    """Its loss takes a mean over the minibatch."""

    def compute_loss(self, log_ratio, advantage, value_loss, entropy):
        return -log_ratio * (advantage - advantage.mean()) + value_loss


class Constrained(Annealed):
    """It learns the entropy's weight with an optimiser of its own."""

    def on_train_start(self):
        super().on_train_start()
        self.multiplier = torch.zeros((), requires_grad=True)
        self.ascent = torch.optim.SGD([self.multiplier], 0.01, maximize=True)

    def learn(self, batches):
        for minibatch in self.minibatches(batches, self.algo.minibatch_size):
            losses = [(1 - self.multiplier) * -x.entropy for _, _, x in minibatch.groups]
            self.ascent.zero_grad()
            self.optimize(self.mean_loss(minibatch, losses))
            self.ascent.step()
            self.record(multiplier=self.multiplier.clone())


class Latest(voltrl.ReplayBuffer):
    """Keeps the latest sequences in a list, and draws them uniformly."""

    def __init__(self, settings, group, seed):
        super().__init__(settings, group, seed)
        self.kept, self.random = [], random.Random(seed)

    def add(self, items, priorities):
        self.kept = [*self.kept, *items.steps][-self.settings.capacity :]

    def sample(self):
        indices = self.random.choices(range(len(self)), k=self.settings.batch_size)
        items = voltrl.Trajectories(torch.stack([self.kept[index] for index in indices]))
        return voltrl.ReplaySample(items, torch.tensor(indices), torch.ones(len(indices)))

    def __len__(self):
        return len(self.kept)

    def state_dict(self):
        return {"kept": [steps.to_dict() for steps in self.kept], "random": self.random.getstate()}

    def load_state_dict(self, state, share=None):
        self.kept += [TensorDict(x, x["valid"].shape) for x in state["kept"][share or slice(None)]]
        self.random.setstate(state["random"])
