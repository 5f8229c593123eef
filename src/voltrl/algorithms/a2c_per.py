"""Advantage actor-critic on prioritized replay."""

import torch
from torch import Tensor

from voltrl.algorithms.a2c import A2C
from voltrl.algorithms.experience import Experience
from voltrl.data.replay import ReplayRollout
from voltrl.data.sequence_buffer import SequenceBuffer
from voltrl.settings import A2CPERSettings, PolicySettings


class A2CPER(A2C):
    """`A2C`'s update on sequences drawn by priority (arXiv:1511.05952).

    One `training_step` stores a rollout, and makes as many updates as `replay.ratio` allows for it.

    Args:
        algo: the settings of the update.
        policy: the settings of the networks.
    """

    def __init__(
        self, algo: A2CPERSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or A2CPERSettings(), policy)

    def training_step(self, rollout: ReplayRollout, batch_idx: int) -> None:  # type: ignore[override]
        metrics, buffers = self.lag(rollout), rollout.buffers
        with self.without_autocast():
            self._store(rollout)
            for _ in range(rollout.updates if self.warmed_up else 0):
                self._replay(buffers)
        metrics["replay/sequences"] = sum(map(len, buffers.values()))
        self.finish_step(rollout.env_steps, rollout.episodes, metrics | self.noted())

    @torch.no_grad()
    def _store(self, rollout: ReplayRollout) -> None:
        groups = self.experience(rollout.groups)
        for (name, sequences), group in zip(rollout.groups.items(), groups, strict=True):
            _, advantage, _ = self.estimate(group, group.score_whole())
            rollout.buffers[name].add(sequences, _priorities(group, advantage))
        self.update_normalizers(groups)

    def _replay(self, buffers: dict[str, SequenceBuffer]) -> None:
        draws = {name: buffer.draw() for name, buffer in buffers.items()}
        groups = self.experience({name: draw.sequences for name, draw in draws.items()})
        weights = [
            draw.weights.to(self.device)[:, None].expand_as(group.valid)
            for draw, group in zip(draws.values(), groups, strict=True)
        ]
        advantages = self.update(groups, weights)
        for name, group, advantage in zip(buffers, groups, advantages, strict=True):
            buffers[name].reprioritize(draws[name].places, _priorities(group, advantage))
            age = self.version - group.rows["version"][group.valid]
            self.note(replay_age=age, replay_weight=draws[name].weights)
        self.progress.updates += 1


def _priorities(group: Experience, advantage: Tensor) -> Tensor:
    """Each sequence's mean absolute advantage, in the critic's units so that a floor can suit."""
    sizes = torch.where(group.valid, advantage.abs(), 0) * group.network.value_head.normalizer.scale
    return sizes.sum(1) / group.valid.sum(1)
