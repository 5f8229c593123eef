"""An actor whose actions are squashed into their bounds, and its critics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from voltrl.algorithms.sac.critics import TwinCritics
from voltrl.algorithms.sac.settings import CriticForm
from voltrl.envs import spaces
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.heads import LARGEST_REAL_BOUND, BoxHead, Gaussians
from voltrl.policies.network import ActionValueNetwork, NumpyForm, through_trunks
from voltrl.settings import PolicySettings, SetupError

_LOG_STD_RANGE = (-5.0, 2.0)
_INSIDE = 1 - 1e-6
_NEAR_THE_BOUND, _SLOPE_BEYOND = 0.95, 5
_QUADRATURE = [part.tolist() for part in np.polynomial.hermite_e.hermegauss(24)]


class SquashedGaussians(Gaussians):
    """The tanh of normal variables (arXiv:1801.01290, appendix C)."""

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def from_noise(self, noise: Tensor) -> Tensor:
        return super().from_noise(noise).tanh()

    def with_log_prob(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The sample that standard normal draws lead to, and its log density, with gradients."""
        unsquashed = super().from_noise(noise)
        own = (noise.square() + math.log(math.tau)) / 2 + self.log_std + _log_slope(unsquashed)
        return unsquashed.tanh(), -self.total(own)

    def log_prob(self, raw: Tensor) -> Tensor:
        unsquashed = raw.clamp(-_INSIDE, _INSIDE).atanh()
        return super().log_prob(unsquashed) - self.total(_log_slope(unsquashed))

    def entropy(self) -> Tensor:
        """The entropy, by Gauss-Hermite quadrature, since it has no closed form."""
        points, weights = (self.mean.new_tensor(x) for x in _QUADRATURE)
        slopes = self.total(_log_slope(super().from_noise(points[:, None, None])))
        return super().entropy() + weights @ slopes / weights.sum()


def _log_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that stays finite."""
    return 2 * (math.log(2) - x - softplus(-2 * x))


class SoftActorCritic(ActionValueNetwork):
    """SAC's actor, its twin critics and its temperature."""

    critic: TwinCritics
    actor_names = (("trunks.0.", "trunk."), ("action_head.", "action_head."))

    def __init__(
        self,
        group: AgentGroup,
        spec: EnvSpec,
        settings: PolicySettings,
        dtype: torch.dtype,
        critic_form: CriticForm = "mlp",
        critic_hidden: Sequence[int] = (),
        initial_temperature: float | None = 1,
        squash_mean: bool = True,
    ) -> None:
        actions = _bounded_numbers(group)
        super().__init__(group, spec, settings, dtype)
        self.trunk, self._squash_mean = self.make_trunk(), squash_mean
        self.action_head = self.make_action_head(self.trunk.features)
        self.spread = nn.Linear(self.trunk.features, actions, bias=False)
        """What the state adds to the head's `log_std`."""
        nn.init.zeros_(self.spread.weight)
        # Without memory, vectors pass through, to meet the action in the critics' first layer.
        items = settings.set_hidden or settings.hidden[:1] * 2
        hidden = settings.hidden[:1] if self.trunk.memory_size else []
        encoder = self.make_trunk(critic=True, hidden=hidden, public_hidden=[], set_hidden=items)
        self.memory_size = self.trunk.memory_size + encoder.memory_size
        widths = replace(settings, hidden=[*(critic_hidden or settings.hidden)])
        self.critic = TwinCritics(encoder, actions, critic_form, widths, dtype)
        self.has_terminated: Tensor = nn.Buffer(torch.zeros(()))
        """1 once any of the group's episodes has terminated, and 0 until then."""
        self.log_temperature = nn.Parameter(torch.full([1], math.log(initial_temperature or 1)))

    def act(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[SquashedGaussians, Tensor | None]:
        # The critics' encoder runs only if it has a memory to keep up to date, and all its inputs.
        whole = memory and self.memory_size and len(inputs) == len(self.inputs)
        trunks = [self.trunk, self.critic.encoder] if whole else [self.trunk]
        features, rnn_state = through_trunks(trunks, 2, inputs, *memory)
        return self._distribution(features[0]), rnn_state

    def forward(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[SquashedGaussians, Tensor | None, Tensor, Tensor]:
        """The value is the critics' mean for the greedy action, and includes later entropy."""
        trunks = [self.trunk, self.critic.encoder]
        (features, encoded), rnn_state = through_trunks(trunks, 2, inputs, *memory)
        distribution = self._distribution(features)
        value = self.critic(encoded, distribution.mode())[..., 0].mean(1)
        return distribution, rnn_state, value, features

    def value(self, inputs: Sequence[Tensor], *memory: Any) -> Tensor:
        return self(inputs, None, *memory)[2] / self.rewards.scale

    def value_weights(self) -> list[Tensor]:
        return [weight[:1] for weight in self.critic.heads.parameters()]

    def numpy_form(self) -> NumpyForm | None:
        head, (low, high) = self.action_head, _LOG_STD_RANGE
        if not (isinstance(head, BoxHead) and self._squash_mean):
            return None
        size = len(head.log_std)

        def draw(outputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
            if noise is None:
                return np.tanh(outputs[:, :size])
            log_std = high - np.logaddexp(0, high - outputs[:, size:])
            std = np.exp(low + np.logaddexp(0, log_std - low))
            return np.tanh(outputs[:, :size] + noise * std)

        def distribution(outputs: Tensor) -> SquashedGaussians:
            return _squashed(outputs[:, :size], high - outputs[:, size:], head.free)

        weight = torch.cat([head.linear.weight, self.spread.weight])
        bias = torch.cat([head.linear.bias, head.log_std])
        return NumpyForm(self.trunk, weight, bias, draw, distribution, head)

    def _distribution(self, features: Tensor) -> SquashedGaussians:
        normal = self.action_head(features, None)
        below_highest = _LOG_STD_RANGE[1] - normal.log_std - self.spread(features)
        mean = normal.mean if self._squash_mean else _unsquashed(normal.mean)
        return _squashed(mean, below_highest, normal.free)


def _unsquashed(action: Tensor) -> Tensor:
    """The inverse of tanh, which goes on in a straight line from just inside the bounds."""
    inside = action.clamp(-_NEAR_THE_BOUND, _NEAR_THE_BOUND)
    return inside.atanh() + _SLOPE_BEYOND * (action - inside)


def _squashed(mean: Tensor, below_highest: Tensor, free: Tensor | None) -> SquashedGaussians:
    """The distribution whose log deviation would, without limits, be so far below the highest."""
    low, high = _LOG_STD_RANGE
    # Soft limits, since a clamped deviation would get no gradient to bring it back.
    log_std = high - softplus(below_highest)
    return SquashedGaussians(mean, low + softplus(log_std - low), free=free)


def _bounded_numbers(group: AgentGroup) -> int:
    """How many numbers the action has. Refuses one with a discrete or an unbounded part."""
    if spaces.choice_counts(group.action):
        raise SetupError(
            f"SAC needs continuous actions, and the action is {group.action}. "
            "Use algo=dqn for choices among options, or algo=ppo for any."
        )
    arrays = [array for _, array in spaces.leaves(group.action)]
    if any(np.abs([x.low, x.high], dtype=float).max() >= LARGEST_REAL_BOUND for x in arrays):
        raise SetupError(
            f"SAC squashes actions into their bounds, and {group.action} lacks some. "
            "Give the action space finite bounds, as env.action_bound does for a robot "
            "simulator, or use algo=ppo."
        )
    return spaces.continuous_size(group.action)
