"""A sample of transitions, from the buffer's tensors to what an off-policy loss is given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from voltrl.objectives.advantages import n_step_target, traced_target
from voltrl.policies.encoders import Remembered, Windows
from voltrl.policies.network import ActionValueNetwork
from voltrl.replay.transitions import History
from voltrl.utils.devices import map_tensors

# A target's sum fades out at an action that loses this many typical rewards. Adding back a larger
# loss brings errors that inflate the values, and ending at every small one slows learning.
_LARGEST_SHORTFALL = 2


class Anchor(NamedTuple):
    """What the policy that the run started from would do, and how much that still counts."""

    raw_action: Tensor
    weight: Tensor


class StepsBetween(NamedTuple):
    """[batch * (n - 1)]: the steps at which each transition's later rewards were earned."""

    inputs: list[Tensor]
    mask: Tensor | None
    raw_action: Tensor


class TransitionBatch(NamedTuple):
    """One group's transitions, ready for its network. Tensors are [batch] unless they say more."""

    network: Any
    target: Any
    """A copy of the network's `critic` that follows it slowly."""
    inputs: list[Tensor]
    mask: Tensor | None
    raw_action: Tensor
    next_inputs: list[Tensor]
    """The inputs of the step to bootstrap from, which is up to `algo.n_step` decisions later."""
    next_mask: Tensor | None
    reward: Tensor
    """[batch, n], in the critic's units."""
    valid: Tensor
    terminated: Tensor
    weights: Tensor
    between: StepsBetween | None = None
    """The later steps, if the algorithm `reads_steps_between` and n is above 1."""
    choices: Any = None
    """What the algorithm's `choices_for` gave."""
    anchor: Anchor | None = None
    """Given while `algo.anchor_updates` last. A loss should keep the greedy action near its own."""
    highest_value: Tensor | None = None
    """Under hindsight, the most that a step can be worth."""

    def capped(self, value: Tensor) -> Tensor:
        return value if self.highest_value is None else value.minimum(self.highest_value)

    def td_target(self, next_value: Tensor, gamma: float) -> Tensor:
        outcome = (self.reward, self.valid, self.terminated)
        return n_step_target(*outcome, self.capped(next_value), gamma)

    def corrected_target(
        self, next_value: Tensor, gamma: float, value: Tensor, shortfall: Tensor
    ) -> Tensor:
        """As `td_target`, but for the learned policy, whatever actions were taken in `between`.

        Args:
            value, shortfall: for each of those steps, its value, and how much its action gave up.
        """
        value, shortfall = (part.view(len(next_value), -1) for part in (value, shortfall))
        rewards = self.network.rewards
        limit = (_LARGEST_SHORTFALL * rewards.root_mean_square * rewards.scale).float()
        trace = (1 - shortfall.abs() / limit.clamp(min=1e-30)).clamp(min=0)
        outcome = (self.reward, self.valid, self.terminated, self.capped(next_value))
        return traced_target(*outcome, gamma, (value, shortfall, trace))


class Drawn(NamedTuple):
    """One group's sample on the learner's device, before anything is computed from it."""

    steps: dict[str, Any]
    """[2 * batch]: the decisions, and then the steps to bootstrap from."""
    reward: Tensor
    valid: Tensor
    terminated: Tensor
    weights: Tensor
    between: dict[str, Any] | None
    history: History | None = None
    highest_value: Tensor | None = None
    """In the rewards' own units."""
    anchor: Anchor | None = None


def joined(first: Drawn, second: Drawn) -> Drawn:
    """Two samples as one, with the entries that the first has."""

    def halves(*both: Tensor) -> Tensor:
        return torch.cat([x.unflatten(0, (2, -1)) for x in both], 1).flatten(0, 1)

    def end_to_end(*both: Tensor) -> Tensor:
        return torch.cat(both)

    steps, history = map_tensors(halves, first.steps, second.steps), None
    rest = map_tensors(end_to_end, first[1:6], second[1:6])
    if first.history is not None and second.history is not None:
        history = _side_by_side(first.history, second.history)
    return Drawn(steps, *rest)._replace(history=history)


def _side_by_side(first: History, second: History) -> History:
    length, left = first.episode_start.shape
    right = second.episode_start.shape[1]

    def step_by_step(*both: Tensor) -> Tensor:
        return torch.cat([x.unflatten(0, (length, -1)) for x in both], 1).flatten(0, 1)

    places = (
        first.places + first.places // left * right,
        second.places + (second.places // right + 1) * left,
    )
    starts = torch.cat([first.episode_start, second.episode_start], 1)
    return History(map_tensors(step_by_step, first.steps, second.steps), starts, torch.cat(places))


def prepared(
    network: ActionValueNetwork, target: nn.Module, drawn: Drawn, choices: Any, burn_in: int
) -> TransitionBatch:
    steps, size, between = drawn.steps, len(drawn.weights), None
    mask, rows = steps.get("action_mask"), drawn.between
    if (history := drawn.history) is None:
        inputs = network.prepare(steps)
        now, later = [x[:size] for x in inputs], [x[size:] for x in inputs]
        inputs_between = network.prepare(rows) if rows else []
    else:
        windows = Windows(network.prepare(history.steps), history.episode_start, burn_in)
        now, later = (Remembered(windows, history.places[:, column]) for column in (0, -1))
        inputs_between = Remembered(windows, history.places[:, 1:-1].flatten())
    if rows is not None:
        # A step that holds no decision may hold anything in its place.
        action = rows["raw_action"].where(drawn.valid[:, 1:].reshape(-1, 1), 0)
        between = StepsBetween(inputs_between, rows.get("action_mask"), action)
    return TransitionBatch(
        network,
        target,
        now,
        None if mask is None else mask[:size],
        steps["raw_action"][:size],
        later,
        # An agent that a time limit stops while it waits for its turn may be shown no option.
        None if mask is None else mask[size:] | ~mask[size:].any(1, keepdim=True),
        drawn.reward * network.rewards.scale,
        drawn.valid,
        drawn.terminated,
        drawn.weights,
        between,
        choices,
        drawn.anchor,
        None if drawn.highest_value is None else drawn.highest_value * network.rewards.scale,
    )
