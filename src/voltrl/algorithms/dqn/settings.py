"""Settings of DQN."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from voltrl.settings import OffPolicySettings, Range
from voltrl.settings.ranges import Fraction, Positive, PositiveInt


@dataclass
class DQNSettings(OffPolicySettings):
    """Double, dueling and n-step Q-learning, for discrete actions."""

    module = "voltrl.DQN"
    family = "dqn"
    search_space: ClassVar = OffPolicySettings.search_space | {
        "algo.epsilon_steps": [2000, 5000, 20_000, 100_000],
        "algo.final_epsilon": [0.005, 0.02, 0.1],
    }

    lr: float = 1e-3
    tau: float = 0.05
    double: bool = True
    """The trained network chooses a target's action, and the target network only values it."""
    dueling: bool = True
    """An action's value is the state's value plus the action's advantage over the mean."""
    correct_returns: bool = True
    """Correct a target's later rewards for actions that were not the best. Otherwise values include
    the cost of exploring, and the greedy policy is too careful.
    """
    action_gap: Annotated[float, Range(at_least=0, at_most=0.99)] = 0.8
    """Lower a target by this share of its action's shortfall from the best (arXiv:1512.04860).
    Small errors then change the greedy action less often. The best action's value stays as it is.
    """
    huber_delta: Positive | None = None
    """Past this size, an error adds to the loss in proportion and not by its square. Values then
    lean towards the median return, and so make too little of a rare prize or penalty.
    """
    initial_epsilon: Fraction = 1.0
    """The first chance of a random action, which is drawn from those that are allowed. Under
    `init_from`, the default is the chance that its policy had reached.
    """
    final_epsilon: Fraction = 0.02
    """The last chance of a random action."""
    epsilon_steps: PositiveInt = 20_000
    """The environment steps over which epsilon falls, in a straight line."""
