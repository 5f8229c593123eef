"""Windows of steps, and their translation to and from TorchRL's TensorDicts.

A window is a row of `Trajectories` [windows, length + 1]: up to `length` decisions of one episode,
and then the step that the last of them led to. A transition is a window of one decision.
"""

from collections.abc import Iterable
from typing import Any

import torch
from gymnasium.spaces import Dict, Discrete
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import ReplayBuffer

from voltrl.collectors.trajectories import Trajectories, cat_rows, take_rows
from voltrl.envs import spaces
from voltrl.envs.env_spec import GLOBAL_KEYS, AgentGroup
from voltrl.policies.heads import make_head
from voltrl.settings import PolicySettings, SetupError
from voltrl.utils.devices import CPU, device_of, map_tensors, move, to_device

OBSERVED = ("observation", *GLOBAL_KEYS)
MASK = ("collector", "mask")
"""TorchRL's key for the steps of a sequence that are not padding."""

# What an agent is shown, which TorchRL has both at the root of a step and under "next".
_SHOWN = (*OBSERVED, "action_mask", "episode_start")
_RECORDED = ("agent", "version", "raw_action", "log_prob", "rnn_state")
_TORCHRL_KEYS = ("action", "next", "reward", "done", "terminated", "truncated", "collector")
_SAMPLER_KEYS = ("index", "priority_weight", "td_error")
RESERVED = {*_SHOWN, *_RECORDED, *_TORCHRL_KEYS, *_SAMPLER_KEYS} - {"observation"}
"""The keys of a step. A Dict observation that has one of them stays under `observation`."""


def terminates(steps: TensorDict) -> Tensor:
    """[rows]: whether each step, or each window, has a decision that ended in a termination."""
    ends = steps["valid"] & steps["terminated"]
    return ends.any(1) if ends.ndim > 1 else ends


def take_windows(windows: Trajectories, index: Tensor) -> Trajectories:
    """Some windows, or some single steps, with their terminal observations."""
    steps, terminal_obs = take_rows(windows.steps, index), windows.terminal_obs
    steps.batch_size = (len(index), *windows.steps.shape[1:])
    if terminal_obs is not None:
        ended = terminates(windows.steps)
        terminal_obs = take_rows(terminal_obs, (ended.cumsum(0) - 1)[index[ended[index]]])
    return Trajectories(steps, None, terminal_obs)


def overwrite(rows: TensorDict, index: Tensor, new: Any) -> None:
    """`rows[index] = new`, for entries that may be on different devices."""

    def put(values: Tensor, column: Tensor) -> None:
        column.index_copy_(0, to_device(index, column.device), to_device(values, column.device))

    map_tensors(put, new, rows)


def require_keys(data: TensorDictBase, keys: Iterable[Any]) -> None:
    for key in keys:
        if data.get(key, None) is None:
            found = sorted(data.keys(include_nested=True, leaves_only=True), key=str)
            raise SetupError(
                f"The replay buffer's steps need the entry {key!r}, and have only {found}. "
                "Store it with them, and let no transform remove it."
            )


class TorchRLFormat:
    """Translates one group's windows to TorchRL's steps [windows, length] and back.

    A step has `observation`, `action` and, under "next", `observation`, `reward`, `terminated`,
    `truncated` and `done`. It also keeps what voltrl records, such as `raw_action` and `version`.
    """

    def __init__(self, group: AgentGroup) -> None:
        self.group = group
        self.network: Any = None
        """The group's network, which turns raw actions into the environment's and back."""
        is_dict = isinstance(group.observation, Dict)
        self._entries = list(spaces.children(group.observation) or ()) if is_dict else []
        self.entries_at_root = is_dict and RESERVED.isdisjoint(self._entries)
        """Whether a Dict observation's entries lie at the root of a step, as TorchRL puts them."""

    def to_torchrl(self, windows: Trajectories) -> TensorDict:
        """The steps are on one device, and `MASK` is false where a window has ended."""
        flat = windows.steps.reshape(-1)
        places = torch.arange(len(flat)).view(windows.steps.shape)[:, :-1]
        now = take_rows(flat, places.flatten())
        after = take_rows(flat.select(*_SHOWN, strict=False), places.flatten() + 1)
        valid = now["valid"][:, None]
        terminated = now["terminated"][:, None] & valid
        truncated = now["truncated"][:, None] & valid
        if windows.terminal_obs is not None:
            overwrite(after, terminated.nonzero()[:, 0], windows.terminal_obs)
        after.update({"terminated": terminated, "truncated": truncated})
        after.update({"done": terminated | truncated})
        after["reward"] = now["reward"][:, None].where(valid, 0)

        data = self._spread(now.select(*_SHOWN, *_RECORDED, strict=False))
        data["action"] = self._convert("to_action", now["raw_action"])
        data["next"], data[MASK] = self._spread(after), now["valid"]
        return move(data, device_of(data)).reshape(places.shape)

    def from_torchrl(self, data: TensorDictBase, length: int | None = None) -> Trajectories:
        """Windows of `length` decisions, by default the data's. Each ends with its episode."""
        count, given = data.shape
        flat = data.reshape(-1)
        reward, terminated, truncated, valid = _outcomes(flat, data.shape)
        now, after = self._shown(flat), self._shown(flat, "next")
        require_keys(flat, [("next", key) for key in now.exclude("observation").keys()])  # noqa: SIM118
        recorded = flat.select(*_RECORDED, strict=False).to_tensordict()
        recorded["raw_action"] = self._raw_action(flat)
        for key in ("agent", "version"):
            recorded.setdefault(key, torch.zeros(len(flat), dtype=torch.long))

        # Past its last decision, a window repeats the step which that led to. After a termination
        # it repeats the decision itself, since a terminal observation is not safe to compute on.
        columns, decisions = torch.arange((length or given) + 1), valid.sum(1, keepdim=True)
        first, ended = torch.arange(count)[:, None] * given, terminated.any(1, keepdim=True)
        last = first + decisions - 1
        source = torch.minimum(first + columns, last)
        shown = source + len(flat) * ((columns >= decisions) & ~ended)
        steps = take_rows(recorded, source.flatten())
        steps.update(take_rows(cat_rows([now, after]), shown.flatten()))
        steps = steps.view(source.shape)
        flags = {"reward": reward, "terminated": terminated, "truncated": truncated, "valid": valid}
        steps.update({key: pad(x, (0, len(columns) - given)) for key, x in flags.items()})
        steps["filled"] = columns < decisions + ~ended
        return Trajectories(
            steps, None, take_rows(after.select(*OBSERVED, strict=False), last[ended])
        )

    def has_entries_at_root(self, step: TensorDictBase) -> bool:
        return self.entries_at_root and all(key in step.keys() for key in self._entries)  # noqa: SIM118

    def _spread(self, step: TensorDict) -> TensorDict:
        if self.entries_at_root:
            return step.exclude("observation").update(step["observation"])
        return step

    def _shown(self, flat: TensorDictBase, *prefix: str) -> TensorDict:
        """What the agents were shown before their steps, or with the prefix "next" after them."""
        require_keys(flat, [(*prefix, "action_mask")] * self.group.masked)
        step = flat[prefix] if prefix else flat
        shown = step.select(*_SHOWN[1:], strict=False).to_tensordict()
        path = prefix if self.has_entries_at_root(step) else (*prefix, "observation")
        shown["observation"] = _read(self.group.observation, flat, path)
        return shown

    def _raw_action(self, flat: TensorDictBase) -> Tensor:
        raw = self._convert("to_raw", _read(self.group.action, flat, ("action",)))
        if (recorded := flat.get("raw_action", None)) is None:
            return raw
        # The recorded one is exact and unclipped. It holds unless `action` has been changed.
        again = self._convert("to_raw", self._convert("to_action", recorded))
        return recorded.where((again == raw).all(1, keepdim=True), raw.to(recorded.dtype))

    def _convert(self, method: str, actions: Any) -> Any:
        """The network's `to_action` or `to_raw`, with the result where the actions were."""
        if self.network is None:
            # Before there is a policy. The head's random weights are not used.
            with torch.random.fork_rng(devices=[]):
                self.network = make_head(1, self.group.action, PolicySettings())
        there = move(actions, next(self.network.parameters()).device)
        return move(getattr(self.network, method)(there), device_of(actions))


def sample_windows(
    buffer: ReplayBuffer, format: TorchRLFormat, batch_size: int, length: int
) -> tuple[Trajectories, Tensor, Tensor]:
    """Any TorchRL buffer's own sample of items of `length` steps.

    Returns:
        The items as windows, their indices in the buffer and their importance weights.
    """
    data, info = buffer.sample(batch_size, return_info=True)
    # Some samplers give a tuple, with an index for each dimension of the storage.
    index = info["index"][0] if isinstance(info["index"], tuple) else info["index"]
    index = torch.as_tensor(index).cpu().flatten()
    weights = torch.as_tensor(info.get("priority_weight", torch.ones(len(index))))
    weights = weights.float().cpu().flatten()
    return format.from_torchrl(data.reshape(-1, length)), index, weights / weights.max()


def _outcomes(flat: TensorDictBase, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`reward`, `terminated`, `truncated` and `valid` in that shape, on the host."""
    require_keys(flat, [("next", "reward"), ("next", "terminated")])
    keys = [("next", name) for name in ("reward", "terminated", "truncated", "done")]
    never = torch.zeros(len(flat), dtype=torch.bool)
    found = move([*(flat.get(key, never) for key in keys), flat.get(MASK, ~never)], CPU)
    for key, values in zip(keys, found, strict=False):
        if values.numel() != len(flat):
            raise SetupError(
                f"A step in the replay buffer has the shape {tuple(values.shape[1:])} under {key}. "
                "Store one number there, and each agent's step as a row of its own."
            )
    reward, *flags = (values.reshape(shape) for values in found)
    terminated, truncated, done, mask = (flag.bool() for flag in flags)
    ends = terminated | truncated | done
    valid = (mask & ~pad(ends, (1, -1))).cummin(1).values
    # A stored row always begins with a decision, whatever a sampler writes under `MASK`.
    valid[:, 0] = True
    return reward.float().where(valid, 0), terminated & valid, ends & ~terminated & valid, valid


def _read(space: Any, flat: TensorDictBase, path: tuple[str, ...]) -> Any:
    """The values of a space that lie at the path, in the shapes and types that voltrl stores."""
    if (entries := spaces.children(space)) is not None:
        return {key: _read(entry, flat, (*path, key)) for key, entry in entries.items()}
    require_keys(flat, [path if len(path) > 1 else path[0]])
    rows, shape = flat[path], space.shape or ()
    if isinstance(space, Discrete) and not space.start and rows.shape[1:] == (space.n,) != (1,):
        # TorchRL's environments give a choice as one-hot by default.
        return rows.long().argmax(1)
    dtype = getattr(torch, spaces.storage_dtype(space).name)
    fits = [n for n in rows.shape[1:] if n != 1] == [n for n in shape if n != 1]
    rounds = rows.is_floating_point() and not dtype.is_floating_point and rows.frac().any()
    if rounds or not fits:
        raise SetupError(
            f"A step in the replay buffer has {rows.dtype} of shape {tuple(rows.shape[1:])} under "
            f"{'.'.join(path)}, which does not fit the environment's {space}. Store this "
            "environment's steps, and let transforms keep their shapes and types."
        )
    return rows.reshape(len(rows), *shape).to(dtype)
