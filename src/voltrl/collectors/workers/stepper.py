"""A worker that only steps its environments, and asks the learner's process for actions.

Observations and actions travel through shared memory, and a pipe says when they are ready.
"""

import faulthandler
import math
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.direct import flags_of, inputs_of
from voltrl.collectors.rollouts import Collector
from voltrl.envs import spaces
from voltrl.envs.contract import Tree
from voltrl.envs.env_spec import EnvSpec
from voltrl.policies.actor import Player
from voltrl.utils.devices import as_bytes, map_tensors

_SECONDS_OF_A_LONG_WAIT = 1


class Array(NamedTuple):
    """The description of a shared array. Its shape is that of one environment."""

    path: spaces.Path
    shape: tuple[int, ...]
    dtype: torch.dtype


class SharedArrays:
    """Arrays [envs, ...] that lie end to end in one block of shared memory, and so move as one."""

    def __init__(self, arrays: list[Array], envs: int) -> None:
        # The widest numbers first, so that each array begins at a multiple of its own width.
        self.arrays = sorted(arrays, key=lambda array: -array.dtype.itemsize)
        self._envs = envs
        self._sizes = [envs * math.prod(x.shape) * x.dtype.itemsize for x in self.arrays]
        self._block = torch.zeros(sum(self._sizes), dtype=torch.uint8).share_memory_()

    def rows(self, rows: slice) -> dict[spaces.Path, np.ndarray]:
        """Views of those environments' rows of each array."""
        return {path: view[rows].numpy() for path, view in self._views(self._block).items()}

    def upload(self, device: torch.device) -> Tree:
        """Copy the arrays to a device. They must not change until the device has been read."""
        return nested(self._views(self._block.to(device, non_blocking=True, copy=True)))

    def download(self, tree: Tree) -> None:
        parts = (spaces.pick(tree, array.path).to(array.dtype) for array in self.arrays)
        self._block.copy_(as_bytes(list(parts)))

    def pin(self) -> None:
        """Pin the block, so that CUDA copies it without a staging buffer."""
        block, runtime = self._block, torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), block.nbytes, 0))

    def unpin(self) -> None:
        torch.cuda.cudart().cudaHostUnregister(self._block.data_ptr())

    def _views(self, block: Tensor) -> dict[spaces.Path, Tensor]:
        parts = zip(self.arrays, block.split(self._sizes), strict=True)
        return {x.path: part.view(x.dtype).view(self._envs, *x.shape) for x, part in parts}


class Place(NamedTuple):
    """A worker's rows in the arrays that it shares with its half of the workers."""

    inputs: SharedArrays
    answers: SharedArrays
    rows: slice


class Steps(NamedTuple):
    """The parts of a rollout that the learner lacks, as NumPy arrays, which are quick to send."""

    flags: Tree
    """[envs, steps]: the rollout without its `DEVICE_KEYS`."""
    closes: np.ndarray
    """[envs, steps]: the steps whose next observation is needed, and is in no later step."""
    final_observation: Tree
    """[steps flagged in `closes`]: the observations and masks that follow them."""
    episodes: dict[str, np.ndarray]
    began_at: float
    ended_at: float
    is_new: bool


class RemotePlayer:
    """Writes each step's inputs to shared memory, and waits for the learner's actions."""

    takes_dicts = True

    def __init__(self, pipe: Connection, place: Place) -> None:
        self._pipe = pipe
        self._inputs, self._answers = place.inputs.rows(place.rows), place.answers.rows(place.rows)

    def __call__(self, step: Any) -> Any:
        for path, rows in self._inputs.items():
            # Where an opponent may play, room is kept for this flag whether or not one does.
            lacking = path[1:] == ("active_mask",) and path[1] not in step[path[0]]
            rows[...] = True if lacking else np.asarray(spaces.pick(step, path))
        self._pipe.send_bytes(b"")
        if not self._pipe.poll(_SECONDS_OF_A_LONG_WAIT):
            # Another worker is stuck, so this one should not print its stack.
            faulthandler.cancel_dump_traceback_later()
        self._pipe.recv_bytes()
        answers = nested({path: torch.from_numpy(x.copy()) for path, x in self._answers.items()})
        for name, own in answers.items():
            for key, part in own.items():
                shape = step[name]["reset_rnn"].shape
                step[name][key] = TensorDict(part, shape) if isinstance(part, dict) else part
        return step


class SteppingCollector(Collector):
    def make_player(self, pipe: Connection, place: Place) -> tuple[Player, dict[str, Any]]:
        return RemotePlayer(pipe, place), {}

    def collect(self, version: int) -> Steps:
        self.offer_to_pool(version)
        began_at, steps = time.time(), self.rollout()
        cut = [steps["next", name, "truncated"].any(-1) for name in self.env.env_spec.groups]
        closes = torch.stack(cut).any(0)
        closes[:, -1] = True
        whole = steps.to_dict()
        flags = map_tensors(torch.Tensor.numpy, flags_of(whole))
        final = map_tensors(lambda array: array[closes].numpy(), inputs_of(whole["next"]))
        episodes, (is_new, self.is_new) = self.stats.add(steps)[1].numpy(), (self.is_new, False)
        return Steps(flags, closes.numpy(), final, episodes, began_at, time.time(), is_new)

    def recover(self) -> None:
        self.reset()
        self.is_new = True


def input_arrays(spec: EnvSpec) -> list[Array]:
    """The arrays that a policy and its critic read, in the types in which they are stored."""
    found = [
        Array(path, leaf.shape, _torch_type(spaces.storage_dtype(leaf)))
        for key, space in spec.global_spaces.items()
        for path, leaf in spaces.leaves(space, (key,))
    ]
    for name, group in spec.groups.items():
        for path, leaf in spaces.leaves(group.observation, (name, "observation")):
            dtype = _torch_type(spaces.storage_dtype(leaf))
            found.append(Array(path, (group.agents, *leaf.shape), dtype))
        flags: dict[str, tuple[int, ...]] = {"reset_rnn": ()}
        flags |= {"active_mask": ()} if group.takes_turns else {}
        flags |= {"action_mask": (sum(spaces.choice_counts(group.action)),)} if group.masked else {}
        found += [Array((name, k), (group.agents, *x), torch.bool) for k, x in flags.items()]
    return found


def answer_arrays(spec: EnvSpec, has_memory: dict[str, bool]) -> list[Array]:
    """The arrays that a worker needs back at each step."""
    found = []
    for name, group in spec.groups.items():
        for path, leaf in spaces.leaves(group.action, (name, "action")):
            continuous = isinstance(leaf, Box) and leaf.dtype.kind == "f"
            dtype = torch.float64 if leaf.dtype == np.float64 else torch.float32
            found.append(
                Array(path, (group.agents, *leaf.shape), dtype if continuous else torch.int64)
            )
        if has_memory[name]:
            found.append(Array((name, "episode_start"), (group.agents,), torch.bool))
    return found


def nested(flat: dict[spaces.Path, Any]) -> Tree:
    tree: Tree = {}
    for (*outer, key), value in flat.items():
        owner = tree
        for name in outer:
            owner = owner.setdefault(name, {})
        owner[key] = value
    return tree


def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
