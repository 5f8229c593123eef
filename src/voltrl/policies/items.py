"""An action that picks one item of a Sequence in the observation.

Any action mask applies as well, and if it allows only absent items, the policy picks among those. A
nested Sequence is named with dots between its keys. Cloning leaves out the decisions in which the
teacher picks an absent item. Action values of items have no dueling form.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn.functional import softsign

from voltrl.envs import spaces
from voltrl.envs.env_spec import AgentGroup
from voltrl.policies.encoders import MLP, may_skip_padding
from voltrl.policies.heads import FORBIDDEN, Categoricals, small_linear
from voltrl.settings import PolicySettings, SetupError

_WIDTH, _GAP_GAIN = 64, 5


def sequences_to_choose_from(group: AgentGroup) -> dict[str, tuple[int, Any]]:
    """The Sequences that the action could index, by name, each with its place among the inputs."""
    arrays = enumerate(spaces.leaves(group.observation)) if type(group.action) is Discrete else ()
    return {
        ".".join(path) or "observation": (place, array)
        for place, (path, array) in arrays
        if isinstance(array, spaces.PaddedSequence)
    }


def chosen_sequence(group: AgentGroup, settings: PolicySettings) -> int | None:
    """The place among the inputs of the Sequence that `policy.choose_from` means, if any."""
    name, found = settings.choose_from, sequences_to_choose_from(group)
    if name not in found and (name != "auto" or len(found) != 1):
        return None
    place, array = found.get(name) or next(iter(found.values()))
    options, room = spaces.choice_counts(group.action)[0], array.shape[0]
    thinned = (settings.set_items or room) < room
    if name == "auto":
        return place if options == room and not thinned else None
    if options > room or thinned:
        raise SetupError(
            f"Under policy.choose_from={name}, each of the {options} options needs its item. "
            f"Set env.max_items={max(options, room)} and policy.set_items=null."
        )
    return place


def require_sequence(groups: Iterable[AgentGroup], settings: PolicySettings) -> None:
    """Refuse a `policy.choose_from` that no group can follow."""
    found = sorted({name for group in groups for name in sequences_to_choose_from(group)})
    if (name := settings.choose_from) not in ("auto", "none", *found):
        fix = f"Name one of: {', '.join(found)}." if found else "Set policy.choose_from=none."
        raise SetupError(
            f"policy.choose_from={name} needs a Discrete action, and a Sequence of that name. {fix}"
        )


def open_question(group: AgentGroup, settings: PolicySettings) -> str | None:
    """What to tell a user whose spaces do not show whether the action picks an item."""
    names = sequences_to_choose_from(group) if settings.choose_from == "auto" else {}
    if not names or chosen_sequence(group, settings) is not None:
        return None
    return (
        "the order of a Sequence's items is not seen, so the action cannot learn to pick one. If "
        f"it does pick one, set policy.choose_from={' or '.join(names)}. If not, set that to none."
    )


class ItemHead(nn.Module):
    """Scores every item with the same layers, beside the trunk's features. Option n is item n.

    No weight depends on the items' order or number, as in a pointer network (arXiv:1506.03134).
    """

    def __init__(
        self, features: int, action: Any, place: int, numbers: int, settings: PolicySettings
    ) -> None:
        super().__init__()
        self._place, self._options, self._start = place, int(action.n), int(action.start)
        width = settings.set_hidden[-1] if settings.set_hidden else _WIDTH
        self.item = nn.Linear(3 * numbers, width)
        self.context = nn.Linear(features, width, bias=False)
        self.hidden = MLP([width, width], "relu", replace(settings, batch_norm=False))
        self.linear = small_linear(width, 1)

    def forward(self, features: Tensor, mask: Tensor | None, inputs: Sequence[Any]) -> Categoricals:
        return Categoricals(self.logits(features, mask, inputs))

    def logits(self, features: Tensor, mask: Tensor | None, inputs: Sequence[Any]) -> Tensor:
        """[rows, 1, options]. With no item to pick, whatever the mask allows is allowed."""
        items = inputs[self._place][:, : self._options].float()
        present, context = items[..., 0] > 0, self.context(features)
        items = _with_gaps(items[..., 1:], present[..., None])
        if may_skip_padding(items):
            rows, places = present.nonzero(as_tuple=True)
            found = self._scored(items[rows, places], context.index_select(0, rows))
            blank = self._scored(torch.zeros_like(items[:, 0]), context)[:, None]
            scores = blank.expand_as(present).index_put((rows, places), found)
        else:
            scores = self._scored(items, context[:, None])
        allowed = present if mask is None else present & mask
        otherwise = ~allowed.any(1, keepdim=True)
        allowed = allowed | (otherwise if mask is None else otherwise & mask)
        return torch.where(allowed, scores, FORBIDDEN)[:, None]

    def _scored(self, items: Tensor, context: Tensor) -> Tensor:
        return self.linear(self.hidden((self.item(items) + context).relu()))[..., 0]

    def to_action(self, raw: Tensor) -> Tensor:
        return raw[:, 0] + self._start

    def to_raw(self, action: Tensor) -> Tensor:
        return action.reshape(len(action), 1) - self._start


def _with_gaps(numbers: Tensor, present: Tensor) -> Tensor:
    """Each item's numbers, and how far each is from the least and the most among the items.

    A gap is squashed so that small ones stand out, since pooled features blur close rivals.
    """
    least = numbers.where(present, torch.inf).amin(1, keepdim=True)
    most = numbers.where(present, -torch.inf).amax(1, keepdim=True)
    gaps = torch.cat([numbers - least, most - numbers], 2).where(present, 0)
    return torch.cat([numbers, 2 * softsign(_GAP_GAIN * gaps)], 2)
