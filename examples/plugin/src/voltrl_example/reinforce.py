"""REINFORCE (Williams, 1992), with a network of its own."""

import torch

import voltrl
from voltrl.settings import PolicySettings
from voltrl_example.settings import ReinforceSettings


class ActorOnly(voltrl.Network):
    """The usual encoder, memory and action head, without a critic."""

    def __init__(self, group, spec, settings, dtype):
        super().__init__(group, spec, settings, dtype)
        self.trunk = self.make_trunk()
        self.memory_size = self.trunk.memory_size
        self.action_head = self.make_action_head(self.trunk.features)

    def act(self, inputs, mask=None, *memory):
        features, rnn_state = self.trunk(inputs, *memory)
        return self.action_head(features, mask), rnn_state


class Reinforce(voltrl.GradientAlgorithm):
    network_class = ActorOnly

    # The annotations are how the command line checks and builds the two arguments.
    def __init__(self, algo: ReinforceSettings, policy: PolicySettings | None = None):
        super().__init__(algo, policy)

    def learn(self, batches):
        advantages = {batch.group: self.advantages(batch) for batch in batches}
        for minibatch in self.minibatches(batches, self.algo.minibatch_size, advantages):
            self.minimize(self.loss, minibatch)

    def loss(self, minibatch):
        losses = []
        for (_, _, output), advantage in zip(minibatch.groups, minibatch.targets, strict=True):
            losses.append(-output.log_prob * advantage)
            self.record(policy_loss=losses[-1], entropy=output.entropy)
        return self.mean_loss(minibatch, losses)

    def advantages(self, batch):
        """Standardised returns. They stop where the rollout does, so make that a long one."""
        reward, terminated = self.compute_rewards(batch), batch.steps["terminated"]
        # With values of 0 and a decay of 1, GAE is the discounted return.
        values = torch.zeros_like(reward)
        returns, _ = voltrl.gae(reward, values, terminated, batch.valid, self.algo.gamma, 1)
        own = returns[batch.valid]
        return (returns - own.mean()) / (own.std(correction=0) + 1e-8)
