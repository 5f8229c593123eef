"""A worker that only steps its environments, and asks the learner's process for actions."""

import faulthandler
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.collectors.rollouts import Collector
from voltrl.collectors.runner import Player
from voltrl.collectors.stepping import arrays_of, without_arrays
from voltrl.collectors.workers.shared_arrays import SharedArrays, nested
from voltrl.envs import spaces
from voltrl.envs.contract import Tree
from voltrl.utils.devices import map_tensors

_SECONDS_OF_A_LONG_WAIT = 1


class Place(NamedTuple):
    """A worker's rows in the arrays of its half."""

    shown: SharedArrays
    answers: SharedArrays
    rows: slice


class Steps(NamedTuple):
    """What the learner's process does not have of a rollout. NumPy's arrays are quicker to send."""

    flags: Tree
    """[envs, steps]: the rollout without its `DEVICE_KEYS`."""
    closes: np.ndarray
    """[envs, steps]: the steps whose next observation is needed, and is in no later step."""
    last: Tree
    """[those steps]: what they led to."""
    episodes: dict[str, np.ndarray]
    began_at: float
    ended_at: float
    is_new: bool


class RemotePlayer:
    takes_dicts = True

    def __init__(self, line: Connection, place: Place, groups: list[str]) -> None:
        self._line = line
        self._shown, self._answers = place.shown.rows(place.rows), place.answers.rows(place.rows)
        self.out_keys = [(name, "action") for name in groups]

    def __call__(self, step: Any) -> Any:
        for path, rows in self._shown.items():
            # Where an opponent may play, room is kept for this flag whether or not one does.
            lacking = path[1:] == ("active_mask",) and path[1] not in step[path[0]]
            rows[...] = True if lacking else np.asarray(spaces.pick(step, path))
        self._line.send_bytes(b"")
        if not self._line.poll(_SECONDS_OF_A_LONG_WAIT):
            # It is some other worker that is stuck.
            faulthandler.cancel_dump_traceback_later()
        self._line.recv_bytes()
        answers = nested({path: torch.from_numpy(x.copy()) for path, x in self._answers.items()})
        for name, own in answers.items():
            for key, part in own.items():
                shape = step[name]["reset_rnn"].shape
                step[name][key] = TensorDict(part, shape) if isinstance(part, dict) else part
        return step


class SteppingCollector(Collector):
    def make_player(self, line: Connection, place: Place) -> tuple[Player, dict[str, Any]]:
        return RemotePlayer(line, place, [*self.env.env_spec.groups]), {}

    def collect(self, version: int) -> Steps:
        self.offer_to_pool(version)
        began_at, steps = time.time(), self.rollout()
        cut = [steps["next", name, "truncated"].any(-1) for name in self.env.env_spec.groups]
        closes = torch.stack(cut).any(0)
        closes[:, -1] = True
        whole = steps.to_dict()
        flags = map_tensors(torch.Tensor.numpy, without_arrays(whole))
        last = map_tensors(lambda array: array[closes].numpy(), arrays_of(whole["next"]))
        episodes, (is_new, self.is_new) = self.stats.add(steps)[1].numpy(), (self.is_new, False)
        return Steps(flags, closes.numpy(), last, episodes, began_at, time.time(), is_new)
