"""A policy's earlier selves."""

from typing import Any

from torch import Tensor

from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings
from voltrl.settings.games import GameSettings


class RivalPool:
    """The weights of the latest `size` that joined, which one does `every` so many versions.

    The learner and each of its workers keep one, and make it the same offers.
    """

    def __init__(self, size: int, every: int) -> None:
        self._size, self._every = size, every
        self._joined = self._next_version = 0
        self.members: dict[int, dict[str, Tensor]] = {}
        """By their places."""

    def offer(self, policy: Policy, version: int) -> int | None:
        """The place that it takes, if it joins."""
        if version < self._next_version:
            return None
        place = self._joined % self._size
        self.members[place] = {k: v.to("cpu", copy=True) for k, v in policy.state_dict().items()}
        self._joined, self._next_version = self._joined + 1, version + self._every
        return place

    def state_dict(self) -> dict[str, Any]:
        return {"members": dict(self.members), "counts": (self._joined, self._next_version)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.members, (self._joined, self._next_version) = dict(state["members"]), state["counts"]


def pool_for(env: EnvSettings) -> RivalPool | None:
    if isinstance(env, GameSettings) and "pool" in env.opponents:
        return RivalPool(env.pool_size, env.pool_every)
    return None
