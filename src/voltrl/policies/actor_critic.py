"""The network of one group of agents."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from voltrl.envs import spaces
from voltrl.envs.layout import WORLD_KEYS, Group, Layout
from voltrl.objectives.moments import Moments, SumOverRanks
from voltrl.policies.encoders import side_by_side
from voltrl.policies.heads import Distribution, make_head
from voltrl.policies.inputs import ImageInput, make_input
from voltrl.policies.normalizers import Normalizer, ValueHead, VirtualBatchNorm
from voltrl.policies.repeated import Repeated
from voltrl.policies.trunk import Trunk
from voltrl.settings import PolicySettings, SetupError

# A narrower array is copied for each agent, since finding the distinct rows would cost more.
_WORTH_SHARING = 256


class ActorCritic(nn.Module):
    """Normaliser, encoder, memory, action head and critic.

    Methods take a flat batch of rows. With memory, the rows make up sequences, and they, `memory`
    and `first` are laid out as `RecurrentCore` takes them.
    """

    def __init__(
        self, group: Group, layout: Layout, settings: PolicySettings, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.compute_dtype, self.agents = dtype, group.agents
        arrays = list(spaces.leaves(group.observation, ("observation",)))
        if layout.shared is not None:
            arrays += spaces.leaves(layout.shared, ("shared",))
        self._actor_arrays = len(arrays)
        if layout.state is not None:
            # The state is the same for everyone, so the critic is told whom it is valuing.
            arrays += [
                *spaces.leaves(layout.state, ("state",)),
                (("agent",), Discrete(group.agents)),
            ]
        self._paths = [path for path, _ in arrays]
        self._inputs = [make_input(space, settings) for _, space in arrays]
        self.inputs = nn.ModuleList(self._inputs)
        self.sees_images = any(
            isinstance(stage, ImageInput) for stage in self._inputs[: self._actor_arrays]
        )
        if settings.encoder in ("cnn", "impala") and not self.sees_images:
            raise SetupError(
                f"policy.encoder={settings.encoder} needs an image, and the observation is "
                f"{group.observation}. Use policy.encoder=auto."
            )
        if settings.public_hidden and not group.public:
            raise SetupError(
                "This environment's observation has no public part. Set policy.public_hidden=[]."
            )
        shapes = [stage.shape for stage in self._inputs]
        self._trunks = [Trunk(shapes[: self._actor_arrays], group.public, settings)]
        if not (settings.critic == "shared" or (settings.critic == "auto" and self.sees_images)):
            self._trunks.append(Trunk(shapes, group.public, settings))
        self.trunks = nn.ModuleList(self._trunks)
        """The actor's, then the critic's if it has its own."""
        self.memory_size = sum(trunk.memory_size for trunk in self._trunks)
        self.action_head = make_head(self._trunks[0].features, group.action, settings)
        self.value_head = ValueHead(self._trunks[-1].features)

    def prepare(self, seen: Mapping[str, Any]) -> list[Any]:
        """The encoders' inputs, from rows of `observation` and, if there is one, of `shared`.

        A central critic also needs rows of `state` and `agent`. Without them one can only `act`.
        If rows name their `moment`, then `shared` and `state` are tables with a row for each.
        """
        inputs = []
        for stage, raw, moment in self._arrays(seen):
            rows = stage(raw, self.compute_dtype)
            if moment is not None:
                wide = math.prod(stage.shape) >= _WORTH_SHARING
                rows = Repeated(rows, moment) if wide else rows.index_select(0, moment)
            inputs.append(rows)
        return inputs

    def parts(self) -> list[list[Tensor]]:
        """The actor's weights and the critic's, or just one set if they share some."""
        if len(self._trunks) == 1:
            return [list(self.parameters())]
        pairs = zip(self._trunks, (self.action_head, self.value_head), strict=True)
        return [[*trunk.parameters(), *head.parameters()] for trunk, head in pairs]

    def observation_moments(
        self, seen: Mapping[str, Any], rows: Tensor, sum_over_ranks: SumOverRanks = lambda own: own
    ) -> dict[int, Moments]:
        """Of these rows, for each array that is normalised, by its place among the inputs."""
        found = (
            stage.moments(raw, rows if moment is None else moment[rows].unique(), sum_over_ranks)
            for stage, raw, moment in self._arrays(seen)
        )
        return {place: moments for place, moments in enumerate(found) if moments is not None}

    def add_moments(self, found: Mapping[int, Moments]) -> None:
        for place, moments in found.items():
            cast(Normalizer, self._inputs[place].normalizer).update(moments)

    @torch.no_grad()
    def set_batch_norms(self, seen: Mapping[str, Any]) -> None:
        """Set each virtual batch norm from what these rows are when they reach it."""
        hooks = [
            layer.register_forward_pre_hook(lambda norm, batch: norm.set_from(*batch))
            for layer in self.modules()
            if isinstance(layer, VirtualBatchNorm)
        ]
        inputs = self.prepare(seen)
        memory = inputs[0].new_zeros(len(inputs[0]), self.memory_size)
        self.act(inputs, None, *((memory, [memory[:, 0].bool()]) if self.memory_size else ()))
        for hook in hooks:
            hook.remove()

    def forward(
        self,
        inputs: Sequence[Tensor],
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        first: Sequence[Tensor] | None = None,
    ) -> tuple[Distribution, Tensor, Tensor | None]:
        """As `act`, but with each row's value too, in the units that the critic predicts."""
        features, memory = self._run(self._trunks, inputs, memory, first)
        return self.action_head(features[0], mask), self.value_head(features[-1]), memory

    def act(
        self,
        inputs: Sequence[Tensor],
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        first: Sequence[Tensor] | None = None,
    ) -> tuple[Distribution, Tensor | None]:
        """Each row's action distribution, and the memory afterwards."""
        # A separate critic runs only if it has a memory to keep up to date, and all that it sees.
        whole = self.memory_size and len(inputs) == len(self._inputs)
        trunks = self._trunks if whole else self._trunks[:1]
        features, memory = self._run(trunks, inputs, memory, first)
        return self.action_head(features[0], mask), memory

    def _arrays(self, seen: Mapping[str, Any]) -> Iterator[tuple[Any, Tensor, Tensor | None]]:
        for stage, path in zip(self._inputs, self._paths, strict=True):
            if path[0] == "state" and "state" not in seen:
                return
            yield (
                stage,
                spaces.pick(seen, path),
                seen.get("moment") if path[0] in WORLD_KEYS else None,
            )

    def _run(
        self,
        trunks: list[Trunk],
        inputs: Sequence[Tensor],
        memory: Tensor | None,
        first: Sequence[Tensor] | None,
    ) -> tuple[Sequence[Tensor], Tensor | None]:
        if memory is None:
            return [trunk(inputs, None, None)[0] for trunk in trunks], None
        before = memory.chunk(len(self._trunks), -1)
        results = (
            trunk(inputs, share, first) for trunk, share in zip(trunks, before, strict=False)
        )
        features, after = zip(*results, strict=True)
        return features, side_by_side([*after, *before[len(after) :]])
