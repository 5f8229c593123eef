"""From the steps of an environment to each agent's own sequence of decisions.

Algorithms see only these trajectories, so they need not know about turns or resets.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from voltrl.envs.env_spec import GLOBAL_KEYS, EnvSpec
from voltrl.utils.devices import CPU, device_of, map_tensors, to_device

_MEMORY_KEYS = ("rnn_state", "episode_start")
_SHOWN_KEYS = ("observation", "action_mask")
_DECISION_KEYS = (*_SHOWN_KEYS, "raw_action", "log_prob", *_MEMORY_KEYS)


@dataclass
class Trajectories:
    """A group's decisions, as one trajectory for each agent of each environment.

    The step after a decision is its successor, unless the decision is `terminated`. Where that
    successor is not itself a complete decision (the last observation before a time limit, or the
    end of the rollout), it is `filled` but not `valid`, and serves only to bootstrap a value.
    """

    steps: TensorDict
    """[agents, steps]: what `Actor` saw and recorded, the `version` of its weights, which
    `agent` of the group it is, and `reward`, `terminated`, `truncated`, `valid` and `filled`.
    Padding comes last in a trajectory. It repeats some real step, so it is safe to compute on.
    After collection on a device, only the `DEVICE_KEYS` are on that device.
    """
    global_obs: TensorDict | None = None
    """`shared` and `state`, stored once in a table that each step's `state_index` points into.
    Without the table, steps hold their own.
    """
    terminal_obs: TensorDict | None = None
    """The `observation`, `shared` and `state` that each terminated decision led to, in the order
    of `steps`; or None. No value is learned from them, and they may hold anything, even NaN.
    """

    def observations(self) -> dict[str, Any]:
        """A network's inputs: flat rows, agent after agent, and the table `global_obs`."""
        keys = ("observation", *GLOBAL_KEYS, "agent", "state_index")
        rows = self.steps.select(*keys, strict=False).reshape(-1)
        return {**rows, **({} if self.global_obs is None else self.global_obs)}

    def padded(self, length: int) -> "Trajectories":
        """The trajectories with padding up to that many steps."""
        rows = self.steps.copy()
        if (own := rows.shape[1]) < length:
            rows = rows[:, torch.arange(length).clamp(max=own - 1)]
            rows["valid"][:, own:] = rows["filled"][:, own:] = False
        return Trajectories(rows, self.global_obs, self.terminal_obs)

    def to(self, device: torch.device) -> "Trajectories":
        whole = (self.steps, self.global_obs, self.terminal_obs)
        if device == CPU == device_of(whole):
            return Trajectories(*whole)
        return Trajectories(*map_tensors(lambda tensor: to_device(tensor, device), whole))


def join(parts: list[Trajectories]) -> Trajectories:
    """The trajectories of several workers as one batch."""
    length = max(part.steps.shape[1] for part in parts)
    padded, states = [], 0
    for part in parts:
        rows = part.padded(length).steps
        if part.global_obs is not None:
            rows["state_index"] = rows["state_index"] + states
            states += len(part.global_obs)
        padded.append(rows)
    tables = [part.global_obs for part in parts if part.global_obs is not None]
    terminal = [part.terminal_obs for part in parts if part.terminal_obs is not None]
    return Trajectories(*(torch.cat(each) if each else None for each in (padded, tables, terminal)))


class TrajectoryBuilder:
    """Packs one group's part of successive rollouts.

    A decision earns every reward up to the agent's next decision or its end. If a rollout stops
    before either is in sight, the decision is held back, and heads its agent's next trajectory.
    A `slot` is one agent of one environment, counted through the whole batch.
    """

    def __init__(self, spec: EnvSpec, name: str) -> None:
        self._name = name
        self._takes_turns = spec.groups[name].takes_turns
        self._global_keys = tuple(spec.global_spaces)
        self._held: TensorDict | None = None
        """[held decisions]: each one's `slot`, its `reward` so far, its `row` and its `world`."""

    def __call__(self, rollout: TensorDict, version: int) -> Trajectories:
        """Pack a rollout [envs, steps] that was collected with the given version of the weights."""
        before, after = rollout[self._name], rollout["next", self._name]
        if self._held is None and self._everyone_acts(before, after):
            return self._reshape(rollout, version)
        active, terminated, closes, reward = self._timeline(rollout)
        # Column 0 stands for the time before this rollout, and column t + 1 for its step t.
        columns = torch.arange(active.shape[1], device=active.device)
        latest = torch.where(active, columns, -1).cummax(1).values
        last_end = torch.where(terminated | closes, columns, -1).cummax(1).values
        pending = latest > pad(last_end[:, :-1], (1, 0), value=-1)
        closes &= pending & ~terminated
        truncated = closes & pad(_by_slot(after["truncated"]), (1, 0))
        holds = pending[:, -1] & ~terminated[:, -1] & ~closes[:, -1]

        # Each decision takes a row, and so does each observation that closes one off.
        rows_through = (active.long() + closes).cumsum(1)
        decision_row = (rows_through - 1 - closes.long()).clamp(min=0)
        shape = (len(active), max(1, int(rows_through[:, -1].max())))

        def credit(amounts: Tensor) -> Tensor:
            """Sum what happens while a decision is pending into that decision's row."""
            amounts = torch.where(pending, amounts, 0)
            return amounts.new_zeros(shape).scatter_add_(1, decision_row, amounts)

        pool, tables, decided_at, closed_at = self._candidates(rollout, closes, version)
        source = torch.full(shape, -1, device=active.device)
        slot, column = active.nonzero(as_tuple=True)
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
            held = take_rows(rows.reshape(-1), slot * shape[1] + at[1])
            self._held = TensorDict(slot=slot, reward=reward[at], row=held, batch_size=len(slot))
            if tables is not None:
                self._held["world"] = take_rows(tables, rows["state_index"][at])
        for key, ends in {"terminated": terminated, "truncated": truncated}.items():
            rows[key] = credit(ends.long()) > 0
        rows.update({"reward": reward, "valid": valid, "filled": source >= 0})
        terminal_obs = self._terminal_obs(rollout, (terminated & pending)[:, 1:])
        if tables is None:
            return Trajectories(rows, None, terminal_obs)
        used, rows["state_index"] = rows["state_index"].unique(return_inverse=True)
        return Trajectories(rows, take_rows(tables, used), terminal_obs)

    def forget(self, slots: Tensor) -> None:
        """Drop the held decisions of the flagged slots, whose episodes will not continue."""
        if self._held is not None:
            kept = (~slots[self._held["slot"]]).nonzero()[:, 0]
            self._held = take_rows(self._held, kept) if len(kept) else None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._held is None else self._held.to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = TensorDict(state, state["slot"].shape) if state else None

    def _everyone_acts(self, before: TensorDict, after: TensorDict) -> bool:
        """Whether every agent decides at every step, so that the rollout need only be reshaped."""
        # A truncation before the last step needs an extra row for its final observation.
        if after["truncated"][:, :-1].any() or ("blind" in after and after["blind"].any()):
            return False
        if not self._takes_turns:
            return True
        settled = after["active_mask"] | after["terminated"] | after["truncated"]
        return bool(before["active_mask"].all() and settled[:, -1].all())

    def _reshape(self, rollout: TensorDict, version: int) -> Trajectories:
        """Pack the rollout as it is, with one more step for its final observations."""
        before, after = rollout[self._name], rollout["next", self._name]
        envs, count, agents = before.shape
        terminated = after["terminated"] | rollout["next", "done"][..., None] & ~after["truncated"]
        goes_on = ~terminated[:, -1]
        extra = int(goes_on.any())
        shape = (envs * agents, count + extra)

        def joined(steps: Any, final: Any) -> Any:
            """Append `final` [envs, agents, ...] to `steps` [envs, steps, agents, ...]."""
            if not isinstance(steps, Tensor):
                return TensorDict({key: joined(x, final[key]) for key, x in steps.items()}, shape)
            # What follows a termination may be anything, even NaN.
            real = to_device(goes_on, steps.device).view(envs, agents, *[1] * (final.ndim - 2))
            final = to_device(final, steps.device).where(real, steps[:, -1])
            return torch.cat([steps.transpose(1, 2), *[final[:, :, None]] * extra], 2).flatten(0, 1)

        shown = {key: after[key] for key in _SHOWN_KEYS if key in before}
        shown["episode_start"] = after["reset_rnn"]
        steps = {
            key: joined(before[key], shown.get(key, before[key])[:, -1])
            for key in _DECISION_KEYS
            if key in before
        }
        outcome = {"reward": after["reward"], "valid": torch.ones_like(terminated)}
        outcome |= {"terminated": terminated, "truncated": after["truncated"] & ~terminated}
        steps |= {key: pad(_by_slot(part), (0, extra)) for key, part in outcome.items()}
        steps["filled"] = steps["valid"].clone()
        steps["filled"][:, count:] = goes_on.view(-1, 1)
        slot = torch.arange(shape[0], device=goes_on.device)[:, None].expand(shape)
        steps |= {"version": torch.full_like(slot, version), "agent": slot % agents}
        terminal_obs = self._terminal_obs(rollout, _by_slot(terminated))
        if not self._global_keys:
            return Trajectories(TensorDict(steps, shape), None, terminal_obs)
        env, time = slot // agents, torch.arange(shape[1], device=slot.device)
        index = torch.where(time < count, env * count + time, envs * count + env)
        steps["state_index"] = index * steps["filled"]
        now, following = (td.select(*self._global_keys) for td in (rollout, rollout["next"]))
        tables = cat_rows([now.reshape(-1), following[:, -1]])
        return Trajectories(TensorDict(steps, shape), tables, terminal_obs)

    def _terminal_obs(self, rollout: TensorDict, ends: Tensor) -> TensorDict | None:
        """The observations that follow the flagged steps of [slots, steps]."""
        slot, step = ends.nonzero(as_tuple=True)
        if not len(slot):
            return None
        after = rollout["next"]
        _, steps, agents = (own := after[self._name]).shape
        places = slot // agents * steps + step
        found = {key: take_rows(after[key].flatten(0, 1), places) for key in self._global_keys}
        rows = own["observation"].flatten(0, 2)
        found["observation"] = take_rows(rows, places * agents + slot % agents)
        return TensorDict(found, slot.shape)

    def _timeline(self, rollout: TensorDict) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For [slots, 1 + steps]: who acts, who terminates, who gets a closing row, and rewards."""
        after = rollout["next", self._name]
        done = rollout["next", "done"][..., None]
        everyone = torch.ones_like(after["terminated"])
        active = rollout[self._name, "active_mask"] if self._takes_turns else everyone
        terminated = after["terminated"] | (done & ~after["truncated"])
        closes = after["truncated"].clone()
        closes[:, -1] |= (after["active_mask"] if self._takes_turns else everyone)[:, -1]
        reward = after["reward"]
        if (blind := after.get("blind", None)) is not None:
            # A decision with an unknown outcome is dropped, and its observation closes the decision
            # before it. So a rollout's last decision is held back until its successor is known.
            dropped = blind & after["truncated"] & ~terminated
            active, reward = active & ~dropped, reward.masked_fill(dropped, 0)
            closes = closes.where(~blind, after["truncated"])
        active, terminated, closes, reward = (
            pad(_by_slot(events), (1, 0)) for events in (active, terminated, closes, reward)
        )
        if self._held is not None:
            active[self._held["slot"], 0] = True
            reward[self._held["slot"], 0] = self._held["reward"]
        return active, terminated, closes, reward

    def _candidates(
        self, rollout: TensorDict, closes: Tensor, version: int
    ) -> tuple[TensorDict, TensorDict | None, Tensor, Tensor]:
        """Every candidate row, and the global observations of every step.

        Also the place in that pool of each decision [slots, 1 + steps], and of each closing row.
        """
        before, after = rollout[self._name], rollout["next", self._name]
        envs, steps, agents = before.shape
        places = torch.arange(before.numel(), device=closes.device).view(before.shape)
        decided_at = pad(_by_slot(places), (1, 0))
        decisions = before.select(*_DECISION_KEYS, strict=False)
        decisions["version"] = torch.full_like(places, version)
        decisions["agent"] = places % agents
        if self._global_keys:
            decisions["state_index"] = places // agents
        decisions = decisions.reshape(-1)

        # A closing row copies the step before it, so that its unused entries are still sane.
        origin = decided_at[closes]
        closing = take_rows(decisions, origin)
        for key in (key for key in _SHOWN_KEYS if key in before):
            closing[key] = take_rows(after[key].flatten(0, 2), origin)
        if "episode_start" in closing:
            still_blank = self._takes_turns and before["episode_start"] & ~before["active_mask"]
            closing["episode_start"] = (after["reset_rnn"] | still_blank).flatten()[origin]
        parts, tables = [decisions, closing], []
        if self._global_keys:
            closing["state_index"] = closing["state_index"] + envs * steps
            tables = [x.select(*self._global_keys).reshape(-1) for x in (rollout, rollout["next"])]

        if self._held is not None:
            held = torch.arange(len(self._held), device=closes.device)
            decided_at[self._held["slot"], 0] = len(decisions) + len(closing) + held
            parts.append(self._held["row"])
            if self._global_keys:
                parts[-1]["state_index"] = 2 * envs * steps + held
                tables.append(self._held["world"])
        closed_at = len(decisions) + torch.arange(len(closing), device=closes.device)
        return cat_rows(parts), cat_rows(tables) if tables else None, decided_at, closed_at


def _by_slot(events: Tensor) -> Tensor:
    """[envs, steps, agents] as [slots, steps]."""
    return events.transpose(1, 2).flatten(0, 1)


def take_rows(rows: Any, index: Tensor) -> Any:
    """`rows[index]` for a tensor or a TensorDict, copying whole rows and not single numbers."""
    on_each = {index.device: index}

    def take(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return TensorDict({key: take(entry) for key, entry in part.items()}, index.shape)
        if part.device not in on_each:
            on_each[part.device] = to_device(index, part.device)
        return part.index_select(0, on_each[part.device])

    return take(rows)


def cat_rows(parts: list[TensorDict]) -> TensorDict:
    """`torch.cat`, which puts an entry on a device if any part has it on that device."""

    def cat(*each: Any) -> Any:
        if isinstance(first := each[0], Tensor):
            return torch.cat([to_device(tensor, device_of(each)) for tensor in each])
        entries = {key: cat(*(part[key] for part in each)) for key in first.keys()}  # noqa: SIM118
        return TensorDict(entries, [sum(map(len, each)), *first.shape[1:]])

    return cat(*parts)
