"""From the steps of an environment to each agent's own sequence of decisions.

Algorithms see only what comes out of here, so they need not know about turns or resets.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.envs.layout import WORLD_KEYS, Layout

_DECISION_KEYS = ("observation", "action_mask", "choice", "log_prob", "memory", "first")


@dataclass
class Sequences:
    """A group's decisions, as one sequence per agent slot.

    The row after a decision is its successor, unless the decision is `terminated`. Where that
    successor is not itself a complete decision (the last observation before a time limit, or the
    point at which the rollout stopped), its row is `filled` but not `valid`: it only lends a value.
    """

    rows: TensorDict
    """[slots, rows]: what the actor saw and recorded, the `version` of its weights, which `agent`
    of the group it is, and `reward`, `terminated`, `truncated`, `valid` and `filled`. Padding comes
    last in a sequence. It repeats some real row, so it is safe to compute on.
    """
    world: TensorDict | None
    """[moments]: `shared` and `state`, stored once. Each row names its `moment` in this table.
    Without the table, rows hold their own.
    """

    def seen(self) -> dict[str, Any]:
        """What a network is shown: flat rows, slot after slot, and the world's table."""
        keys = ("observation", *WORLD_KEYS, "agent", "moment")
        rows = self.rows.select(*keys, strict=False).reshape(-1)
        return {**rows, **({} if self.world is None else self.world)}

    def to(self, device: torch.device) -> "Sequences":
        return Sequences(
            self.rows.to(device), None if self.world is None else self.world.to(device)
        )


def join(parts: list[Sequences]) -> Sequences:
    """The slots of several workers as one batch."""
    length = max(part.rows.shape[1] for part in parts)
    padded, moments = [], 0
    for part in parts:
        rows = part.rows.copy()
        if part.world is not None:
            rows["moment"] = rows["moment"] + moments
            moments += len(part.world)
        if (own := rows.shape[1]) < length:
            rows = rows[:, torch.arange(length).clamp(max=own - 1)]
            rows["valid"][:, own:] = rows["filled"][:, own:] = False
        padded.append(rows)
    worlds = [part.world for part in parts if part.world is not None]
    return Sequences(torch.cat(padded), torch.cat(worlds) if worlds else None)


class Packer:
    """Packs one group's part of successive rollouts.

    A decision earns every reward up to the agent's next decision or its end. If a rollout stops
    before either is in sight, the decision is held back, and heads its slot's next sequence.
    """

    def __init__(self, layout: Layout, name: str) -> None:
        self._name = name
        self._takes_turns = layout.groups[name].takes_turns
        self._world_keys = tuple(layout.world)
        self._held: TensorDict | None = None
        """[held decisions]: each one's `slot`, its `reward` so far, its `row` and its `world`."""

    def __call__(self, rollout: TensorDict, version: int) -> Sequences:
        """Pack a rollout [envs, steps] that was collected with the given version of the weights."""
        before, after = rollout[self._name], rollout["next", self._name]
        acts, terminated, closes, reward = self._timeline(rollout)
        # Column 0 stands for the time before this rollout, and column t + 1 for its step t.
        columns = torch.arange(acts.shape[1], device=acts.device)
        latest = torch.where(acts, columns, -1).cummax(1).values
        last_end = torch.where(terminated | closes, columns, -1).cummax(1).values
        pending = latest > torch.nn.functional.pad(last_end[:, :-1], (1, 0), value=-1)
        closes &= pending & ~terminated
        truncated = closes & torch.nn.functional.pad(_by_slot(after["truncated"]), (1, 0))
        holds = pending[:, -1] & ~terminated[:, -1] & ~closes[:, -1]

        # Each decision takes a row, and so does each observation that closes one off.
        rows_through = (acts.long() + closes).cumsum(1)
        decision_row = (rows_through - 1 - closes.long()).clamp(min=0)
        shape = (len(acts), max(1, int(rows_through[:, -1].max())))

        def credit(amounts: Tensor) -> Tensor:
            """Sum what happens while a decision is pending into that decision's row."""
            amounts = torch.where(pending, amounts, 0)
            return amounts.new_zeros(shape).scatter_add_(1, decision_row, amounts)

        pool, worlds, decided_at, closed_at = self._pool(rollout, before, after, closes, version)
        source = torch.full(shape, -1, device=acts.device)
        slot, column = acts.nonzero(as_tuple=True)
        source[slot, decision_row[slot, column]] = decided_at[slot, column]
        valid = source >= 0
        slot, column = closes.nonzero(as_tuple=True)
        source[slot, rows_through[slot, column] - 1] = closed_at
        rows = take_rows(pool, source.clamp(min=0).flatten()).view(shape)
        reward = credit(reward)

        self._held = None
        if holds.any():
            slot = holds.nonzero()[:, 0]
            at = (slot, decision_row[slot, -1])
            valid[at] = False
            self._held = TensorDict(
                slot=slot, reward=reward[at], row=rows[at], batch_size=len(slot)
            )
            if worlds is not None:
                self._held["world"] = worlds[rows["moment"][at]]
        for key, ends in {"terminated": terminated, "truncated": truncated}.items():
            rows[key] = credit(ends.long()) > 0
        rows.update({"reward": reward, "valid": valid, "filled": source >= 0})
        if worlds is None:
            return Sequences(rows, None)
        used, rows["moment"] = rows["moment"].unique(return_inverse=True)
        return Sequences(rows, take_rows(worlds, used))

    def state_dict(self) -> dict[str, Any]:
        return {} if self._held is None else self._held.to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = TensorDict(state, state["slot"].shape) if state else None

    def _timeline(self, rollout: TensorDict) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Who acts, is terminated, gets a closing observation, is paid: [slots, 1 + steps]."""
        after = rollout["next", self._name]
        done = rollout["next", "done"][..., None]
        everyone = torch.ones_like(after["terminated"])
        acts = rollout[self._name, "acts"] if self._takes_turns else everyone
        terminated = after["terminated"] | (done & ~after["truncated"])
        closes = after["truncated"].clone()
        closes[:, -1] |= (after["acts"] if self._takes_turns else everyone)[:, -1]
        acts, terminated, closes, reward = (
            torch.nn.functional.pad(_by_slot(events), (1, 0))
            for events in (acts, terminated, closes, after["reward"])
        )
        if self._held is not None:
            acts[self._held["slot"], 0] = True
            reward[self._held["slot"], 0] = self._held["reward"]
        return acts, terminated, closes, reward

    def _pool(
        self,
        rollout: TensorDict,
        before: TensorDict,
        after: TensorDict,
        closes: Tensor,
        version: int,
    ) -> tuple[TensorDict, TensorDict | None, Tensor, Tensor]:
        """Every candidate row, and every moment's world.

        Also the place in that pool of each decision [slots, 1 + steps], and of each closing row.
        """
        envs, steps, agents = before.shape
        places = torch.arange(before.numel(), device=closes.device).view(before.shape)
        decided_at = torch.nn.functional.pad(_by_slot(places), (1, 0))
        decisions = before.select(*_DECISION_KEYS, strict=False)
        decisions["version"] = torch.full_like(places, version)
        decisions["agent"] = places % agents
        if self._world_keys:
            decisions["moment"] = places // agents
        decisions = decisions.reshape(-1)

        # A closing row copies the step before it, so that its unused entries are still sane.
        origin = decided_at[closes]
        closing = take_rows(decisions, origin)
        closing["observation"] = take_rows(after["observation"].flatten(0, 2), origin)
        if "first" in closing:
            still_blank = before["first"] & ~before["acts"] if self._takes_turns else False
            closing["first"] = (after["clear_memory"] | still_blank).flatten()[origin]
        parts, worlds = [decisions, closing], []
        if self._world_keys:
            closing["moment"] = closing["moment"] + envs * steps
            worlds = [td.select(*self._world_keys).reshape(-1) for td in (rollout, rollout["next"])]

        if self._held is not None:
            held = torch.arange(len(self._held), device=closes.device)
            decided_at[self._held["slot"], 0] = len(decisions) + len(closing) + held
            parts.append(self._held["row"])
            if self._world_keys:
                parts[-1]["moment"] = 2 * envs * steps + held
                worlds.append(self._held["world"])
        closed_at = len(decisions) + torch.arange(len(closing), device=closes.device)
        return torch.cat(parts), torch.cat(worlds) if worlds else None, decided_at, closed_at


def _by_slot(events: Tensor) -> Tensor:
    """[envs, steps, agents] as [slots, steps]."""
    return events.transpose(1, 2).flatten(0, 1)


def take_rows(rows: Any, index: Tensor) -> Any:
    """`rows[index]` for a tensor or a TensorDict, copying whole rows and not single numbers."""
    if isinstance(rows, Tensor):
        return rows.index_select(0, index)
    return TensorDict({key: take_rows(entry, index) for key, entry in rows.items()}, index.shape)
