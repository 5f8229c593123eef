"""The base class of networks, the default actor-critic, and the base of action-value networks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Generator, Tensor, nn

from voltrl.envs import spaces
from voltrl.envs.env_spec import ACHIEVED, DESIRED, GLOBAL_KEYS, AgentGroup, EnvSpec
from voltrl.objectives.moments import Moments
from voltrl.policies.encoders import Repeated, Trunk, side_by_side
from voltrl.policies.heads import (
    ActionHead,
    Categoricals,
    CompositeHead,
    DiscreteHead,
    Gaussians,
    make_head,
    option_at,
)
from voltrl.policies.inputs import ImageInput, Input, make_input
from voltrl.policies.items import ItemHead, chosen_sequence
from voltrl.policies.normalizers import Normalizer, RewardNormalizer, ValueHead
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.devices import to_device

# A narrower array is copied for each agent, since finding the distinct rows would cost more.
_WORTH_SHARING = 256


class Distribution(Protocol):
    """A distribution over raw actions [rows, parts]. `log_prob` and `entropy` give [rows]."""

    def mode(self) -> Tensor: ...

    def sample(self, generator: Generator | None) -> Tensor: ...

    def log_prob(self, raw: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class NumpyForm(NamedTuple):
    """How a network acts, in a form that NumPy can run: a trunk, one linear layer, and a draw."""

    trunk: Trunk
    weight: Tensor
    bias: Tensor
    draw: Callable[[np.ndarray, np.ndarray | None], np.ndarray]
    """From that layer's outputs and the noise, or None for greedy actions, to raw actions."""
    distribution: Callable[[Tensor], Distribution]
    """From that layer's outputs."""
    head: Any
    """The `DiscreteHead` or `BoxHead` that turns raw actions into actions."""


class Network(nn.Module, ABC):
    """From the observations of one group of agents to a distribution over their actions.

    This class normalises the observations. A subclass builds its layers, and writes `act`.
    Methods take a flat batch of rows. For a recurrent network, `memory` is the `rnn_state` and the
    `episode_start` flags, to be handed to a trunk. The rows then make up sequences, laid out as
    `RecurrentCore` takes them.
    """

    memory_size = 0
    """The width of `rnn_state`."""
    has_trunk = False
    """Whether the class always calls `make_trunk`, so that its size can be checked beforehand."""
    value_takes_mask = False
    """Whether `value` has the keyword `mask`."""
    actor_names: tuple[tuple[str, str], ...] = ()
    """If it can start from an `ActorCritic`: how that one's weights begin, and its own for them."""
    action_head: Any
    """The result of `make_action_head`. A network without one writes `to_action` and `to_raw`."""
    value_head: ValueHead
    """The critic's last layer, in a network that has a critic."""

    def __init__(
        self, group: AgentGroup, spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.group, self.settings, self.compute_dtype = group, settings, dtype
        arrays = spec.actor_arrays(group)
        self._actor_arrays = len(arrays)
        if spec.state is not None:
            # The state is the same for everyone, so the critic is told whom it is valuing.
            arrays += [*spaces.leaves(spec.state, ("state",)), (("agent",), Discrete(group.agents))]
        self._paths = [path for path, _ in arrays]
        self._inputs = [make_input(space, settings) for _, space in arrays]
        self.inputs = nn.ModuleList(self._inputs)
        self._goals = _goal_places(self._paths, self._inputs) if settings.compare_goals else None
        self.sees_images = ImageInput in map(type, self._inputs[: self._actor_arrays])
        if settings.encoder in ("cnn", "impala") and not self.sees_images:
            raise SetupError(
                f"policy.encoder={settings.encoder} needs an image, and the observation is "
                f"{group.observation}. Use policy.encoder=auto."
            )
        if settings.public_hidden and not group.public:
            raise SetupError(
                "This environment's observation has no public part. Set policy.public_hidden=[]."
            )

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one row of each of the `inputs` that `prepare` gives."""
        shapes = [stage.shape for stage in self._inputs]
        if self._goals:
            shapes[self._goals[1]] = (3 * shapes[self._goals[1]][0],)
        return shapes

    def make_trunk(self, critic: bool = False, recurrent: bool = True, **changes: Any) -> Trunk:
        """A new encoder and memory, by the settings and `changes`. A critic's also sees `state`."""
        shapes = self.input_shapes[: None if critic else self._actor_arrays]
        changes |= {} if recurrent else {"recurrent": "none", "public_hidden": []}
        return Trunk(shapes, self.group.public, replace(self.settings, **changes))

    def make_action_head(self, features: int) -> ActionHead:
        """A new layer that takes features and a mask, and gives a `Distribution`."""
        return make_head(features, self.group.action, self.settings)

    def make_item_head(self, features: int) -> ItemHead | None:
        """A new head that also takes the inputs, if the action picks an item of a Sequence."""
        if (place := chosen_sequence(self.group, self.settings)) is None:
            return None
        numbers = self._inputs[place].shape[1] - 1
        return ItemHead(features, self.group.action, place, numbers, self.settings)

    @abstractmethod
    def act(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[Distribution, Tensor | None]:
        """Each row's action distribution, and the `rnn_state` afterwards."""

    def forward(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[Distribution, Tensor | None, Tensor | None, Tensor | None]:
        """The pass for learning: the results of `act`, then the values and features or None."""
        return *self.act(inputs, mask, *memory), None, None

    def value(self, inputs: Sequence[Tensor], *memory: Any) -> Tensor:
        """Each row's value, in the environment's reward units."""
        raise SetupError(f"{type(self).__name__} has no critic. Use only the policy's predict.")

    def to_action(self, raw: Tensor) -> Tensor:
        """The action that the environment takes, from a raw action of a `Distribution`."""
        return self.action_head.to_action(raw)

    def to_raw(self, action: Tensor) -> Tensor:
        """The raw action of a `Distribution`, from an action that the environment takes."""
        return self.action_head.to_raw(action)

    def numpy_form(self) -> NumpyForm | None:
        """What `act` does for a Discrete or a Box action. A subclass does not inherit the form."""
        return None

    def parameter_groups(self) -> list[list[Tensor]]:
        """Sets of weights that share no computation."""
        return [list(self.parameters())]

    def prepare(self, observations: Mapping[str, Any]) -> list[Any]:
        """The `inputs`, from rows of `observation` and, if there is one, of `shared`.

        A central critic also needs rows of `state` and `agent`. Without them one can only `act`.
        If rows have a `state_index`, then `shared` and `state` are tables that it points into.
        """
        inputs = []
        for stage, raw, index in self._arrays(observations):
            rows = stage(raw, self.compute_dtype)
            if index is not None:
                wide = math.prod(stage.shape) >= _WORTH_SHARING
                rows = Repeated(rows, index) if wide else rows.index_select(0, index)
            inputs.append(rows)
        if self._goals:
            achieved, desired = self._goals
            # Both go through one normaliser, so that the gap is 0 where the goal is met.
            wanted = self._inputs[achieved](spaces.pick(observations, DESIRED), self.compute_dtype)
            gap = wanted - inputs[achieved]
            inputs[desired] = torch.cat([inputs[desired], gap, gap.abs()], 1)
        return inputs

    def observation_moments(
        self, observations: Mapping[str, Any], rows: Tensor, pooled: bool = False
    ) -> dict[int, Moments]:
        """The moments of these rows of each normalised array, by its place among the inputs.

        With a `state_index`, that and `rows` are best left on the host.
        """
        found = (
            stage.moments(
                raw, to_device(rows if index is None else index[rows].unique(), raw.device), pooled
            )
            for stage, raw, index in self._arrays(observations)
        )
        return {place: moments for place, moments in enumerate(found) if moments is not None}

    def add_moments(self, found: Mapping[int, Moments]) -> None:
        for place, moments in found.items():
            cast(Normalizer, self._inputs[place].normalizer).update(moments)

    def _arrays(self, given: Mapping[str, Any]) -> Iterator[tuple[Any, Tensor, Tensor | None]]:
        for stage, path in zip(self._inputs, self._paths, strict=True):
            if path[0] == "state" and "state" not in given:
                return
            index = given.get("state_index") if path[0] in GLOBAL_KEYS else None
            yield stage, spaces.pick(given, path), index


class ActorCritic(Network):
    """An encoder, a memory and an action head, with a critic that is shared or has its own."""

    actor_names = (("trunks.0.", "trunks.0."), ("action_head.", "action_head."))

    def __init__(
        self, group: AgentGroup, spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__(group, spec, settings, dtype)
        self._trunks = [self.make_trunk()]
        if not (settings.critic == "shared" or (settings.critic == "auto" and self.sees_images)):
            self._trunks.append(self.make_trunk(critic=True))
        self.trunks = nn.ModuleList(self._trunks)
        """The actor's trunk, then the critic's if it has its own."""
        self.memory_size = sum(trunk.memory_size for trunk in self._trunks)
        features = self._trunks[0].features
        self.action_head = self.make_item_head(features) or self.make_action_head(features)
        self.value_head = ValueHead(self._trunks[-1].features)

    def act(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[Distribution, Tensor | None]:
        # A separate critic runs only if it has a memory to keep up to date, and all its inputs.
        whole = self.memory_size and len(inputs) == len(self.inputs)
        features, rnn_state = self._run(self._trunks[: None if whole else 1], inputs, *memory)
        return self._distribution(features[0], mask, inputs), rnn_state

    def forward(
        self, inputs: Sequence[Tensor], mask: Tensor | None = None, *memory: Any
    ) -> tuple[Distribution, Tensor | None, Tensor, Tensor]:
        """Values are in the units that the critic predicts, and features are the actor's."""
        features, rnn_state = self._run(self._trunks, inputs, *memory)
        distribution = self._distribution(features[0], mask, inputs)
        return distribution, rnn_state, self.value_head(features[-1]), features[0]

    def value(self, inputs: Sequence[Tensor], *memory: Any) -> Tensor:
        _, _, value, _ = self(inputs, None, *memory)
        return self.value_head.normalizer.restore(value) / self.value_head.reward_scale

    def numpy_form(self) -> NumpyForm | None:
        head = self.action_head
        if isinstance(head, CompositeHead):
            return None
        layers = (self._trunks[0], head.linear.weight, head.linear.bias)
        if isinstance(head, DiscreteHead):
            return NumpyForm(*layers, _draw_option, lambda x: Categoricals(x[:, None]), head)
        std = head.log_std.detach().exp().numpy()

        def draw(mean: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
            return mean if noise is None else mean + noise * std

        return NumpyForm(*layers, draw, lambda x: Gaussians(x, head.log_std, free=head.free), head)

    def parameter_groups(self) -> list[list[Tensor]]:
        if len(self._trunks) == 1:
            return super().parameter_groups()
        pairs = zip(self._trunks, (self.action_head, self.value_head), strict=True)
        return [[*trunk.parameters(), *head.parameters()] for trunk, head in pairs]

    def critic_names(self, names: Iterable[str]) -> list[str]:
        """The keys, among these of a `state_dict`, on which acting does not depend."""
        actors = tuple(f"inputs.{place}." for place in range(self._actor_arrays))
        critics = ("trunks.1.", "value_head.", "inputs.")
        return [name for name in names if name.startswith(critics) and not name.startswith(actors)]

    def _distribution(self, features: Tensor, mask: Tensor | None, inputs: Any) -> Distribution:
        if isinstance(self.action_head, ItemHead):
            return self.action_head(features, mask, inputs)
        return self.action_head(features, mask)

    def _run(self, trunks: list[Trunk], inputs: Any, *memory: Any) -> tuple[Any, Tensor | None]:
        return through_trunks(trunks, len(self._trunks), inputs, *memory)


def _goal_places(paths: list[spaces.Path], stages: list[Input]) -> tuple[int, int] | None:
    """The places of the achieved and the desired goal among the inputs, if they are vectors."""
    if not {ACHIEVED, DESIRED} <= {*paths}:
        return None
    achieved, desired = paths.index(ACHIEVED), paths.index(DESIRED)
    kinds = {(type(stages[place]), stages[place].shape) for place in (achieved, desired)}
    return (achieved, desired) if len(kinds) == len(stages[achieved].shape) == 1 else None


def through_trunks(
    trunks: Sequence[Trunk], shares: int, inputs: Any, *memory: Any
) -> tuple[Any, Tensor | None]:
    """Each trunk's features, and the next `rnn_state`. These trunks own its first equal shares."""
    if not (memory and trunks[0].memory_size):
        return [trunk(inputs)[0] for trunk in trunks], None
    before, episode_start = memory[0].chunk(shares, -1), memory[1]
    pairs = zip(trunks, before, strict=False)
    features, after = zip(*(t(inputs, own, episode_start) for t, own in pairs), strict=True)
    return features, side_by_side([*after, *before[len(after) :]])


def _draw_option(logits: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
    if noise is None:
        return logits.argmax(1)
    return option_at(np.exp(logits - logits.max(1, keepdims=True)), noise)


class ActionValueNetwork(Network):
    """A network whose `critic` values actions, in units of the rewards scaled by `rewards`."""

    critic: nn.Module
    has_trunk = True

    def __init__(
        self, group: AgentGroup, spec: EnvSpec, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__(group, spec, settings, dtype)
        self.rewards = RewardNormalizer()

    def value_weights(self) -> list[Tensor]:
        """The last layers' weights and biases, to which the critic's values are proportional."""
        return []
