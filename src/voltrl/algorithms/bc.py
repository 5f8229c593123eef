"""Behaviour cloning."""

from torch import Tensor

from voltrl.acting.sampler import Rollout
from voltrl.algorithms.experience import Scores
from voltrl.algorithms.gradient import GradientAlgorithm
from voltrl.settings import BCSettings, PolicySettings


class BC(GradientAlgorithm):
    """Maximises the likelihood of a teacher's actions. It leaves the critic untrained.

    Args:
        algo: the settings of the update.
        policy: the settings of the networks.
    """

    algo: BCSettings

    def __init__(
        self, algo: BCSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        super().__init__(algo or BCSettings(), policy)

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        groups = self.experience(rollout.groups, self.algo.chunk_length)
        if self.warmed_up:
            with self.without_autocast():
                self.descend_in_minibatches(groups, self.algo.minibatch_size, 1, self._summed_loss)
        self.update_normalizers(groups)
        self.progress.updates += 1
        self.finish_step(rollout.env_steps, rollout.episodes, self.noted())

    def _summed_loss(self, group: int, numbers: Tensor, scores: Scores) -> Tensor:
        self.note(cross_entropy=-scores.log_prob, entropy=scores.entropy)
        # DDP wants a gradient for every weight.
        return (0 * scores.value - scores.log_prob).sum()
