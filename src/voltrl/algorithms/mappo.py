"""Multi-agent proximal policy optimisation."""

from dataclasses import replace

from torch import Tensor

from voltrl.algorithms.appo import APPO
from voltrl.settings import MAPPOSettings, PolicySettings


class MAPPO(APPO):
    """PPO whose critic sees more than its actors do (arXiv:2103.01955).

    The update is `APPO`'s. Like agents share an actor and a critic, and each agent is valued for
    its own rewards. With `policy.critic="separate"` the critic is local, which makes this IPPO.

    Args:
        algo: the settings of the update.
        policy: the settings of the networks. Here `critic="auto"` means central.
    """

    def __init__(
        self, algo: MAPPOSettings | None = None, policy: PolicySettings | None = None
    ) -> None:
        policy = policy or PolicySettings()
        if policy.critic == "auto":
            policy = replace(policy, critic="central")
        super().__init__(algo or MAPPOSettings(), policy)

    def clipped_together(self) -> list[list[Tensor]]:
        # Adam treats each weight alone, so this equals the paper's optimiser for each network.
        return [part for network in self.policy.networks.values() for part in network.parts()]
