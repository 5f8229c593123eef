"""Adding a loss or a reward to any algorithm that follows a gradient."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from voltrl.learning.batch import Minibatch, PolicyOutput, TrainBatch
from voltrl.policies.policy import Policy
from voltrl.settings import SetupError
from voltrl.utils.imports import factories, given_object
from voltrl.utils.machine import one_torch_thread
from voltrl.utils.objects import with_named_paths

_METHODS = ("setup", "reward", "loss", "update")


class Extension(nn.Module):
    """List a subclass in `algo.extensions`, and write whichever of these methods it needs.

    Its weights are trained by the algorithm's optimiser, clipped by themselves, and saved with the
    run. It lives in the learner alone. `group` is the name of the batch's group of agents.

    A bonus is added after `algo.reward_clip` and before `algo.reward_scale`. A run is refused if
    its algorithm never asks for something that an extension offers. Use `sum_over_ranks` to keep
    statistics equal under DDP.
    """

    lr: float | None = None
    """The learning rate of its weights, in place of `algo.lr`. The schedule still applies."""

    def setup(self, policy: Policy) -> None:
        """Build any layers. Keep no part of the policy: each batch has its `network`."""

    def reward(self, group: str, batch: TrainBatch) -> Tensor | None:
        """A bonus [agents, steps] for the learner. Replay asks again, so it must change nothing."""
        return None

    def loss(
        self, group: str, batch: TrainBatch, indices: Tensor, output: PolicyOutput
    ) -> Tensor | None:
        """A loss for each of the batch's decisions at `indices`, given the network's `output`.

        Under prioritized replay it is not multiplied by the importance weights.
        """
        return None

    def update(self, group: str, batch: TrainBatch) -> None:
        """Called once for each new batch, after learning. Running statistics are kept here."""


class Extensions(nn.ModuleList):
    """An algorithm's extensions. Their rewards and losses go to `record`, under their names."""

    def __init__(self, record: Callable[..., None]) -> None:
        super().__init__()
        self._record, self._asked = record, {"reward": False, "loss": False}
        self._named: dict[str, Extension] = {}

    @one_torch_thread()
    def build(self, entries: list[Any], policy: Policy) -> None:
        for made in map(given_object, entries):
            if not isinstance(made, Extension):
                made = factories("algo.extensions", with_named_paths([made]), Extension)[0]()
            if all(getattr(type(made), name) is getattr(Extension, name) for name in _METHODS):
                raise SetupError(
                    f"{type(made).__name__} does nothing. Give it one of {', '.join(_METHODS)}."
                )
            made.setup(policy)
            name = type(made).__name__.lower()
            self._named[name + str(len(self) + 1) * (name in self._named)] = made
            self.append(made)

    def own_rates(self) -> dict[Tensor, float]:
        """The learning rate of each weight whose extension has one."""
        each = self._named.values()
        return {weight: x.lr for x in each if x.lr is not None for weight in x.parameters()}

    @torch.no_grad()
    def add_rewards(self, reward: Tensor, batch: TrainBatch) -> Tensor:
        for bonus in self._ask("reward", batch.valid, batch):
            reward = reward + bonus
        return reward

    def losses(self, minibatch: Minibatch) -> Iterator[Tensor]:
        for batch, indices, output in minibatch.groups:
            yield from self._ask("loss", indices, batch, indices, output)

    def update(self, batch: TrainBatch) -> None:
        for extension in self._named.values():
            extension.update(batch.group, batch)

    def unused(self) -> Iterator[str]:
        """The extensions' rewards and losses that the algorithm has never asked for."""
        for extension, method in product(self, (x for x, was in self._asked.items() if not was)):
            if getattr(type(extension), method) is not getattr(Extension, method):
                yield f"the {method} of {type(extension).__name__}"

    def _ask(self, method: str, like: Tensor, batch: TrainBatch, *more: Any) -> Iterator[Tensor]:
        self._asked[method] = True
        for name, extension in self._named.items():
            if (given := getattr(extension, method)(batch.group, batch, *more)) is None:
                continue
            # Broadcasting would silently change the weight of a tensor of another shape.
            if (shape := list(getattr(given, "shape", ()))) != list(like.shape):
                raise SetupError(
                    f"{type(extension).__name__}.{method} gave shape {shape}. "
                    f"Give a tensor of shape {list(like.shape)}, with one number for each step."
                )
            self._record(**{f"{name}_{method}": given if more else batch.at_decisions(given)})
            yield given
