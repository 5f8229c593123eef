"""Handing out environments' seeds, so that no rank or worker repeats another's."""

from voltrl.data.resources import Resources
from voltrl.envs.seeds import Purpose, env_seeds


class SeedSupply:
    def __init__(self, data: Resources) -> None:
        self.used = {purpose.name: 0 for purpose in Purpose}
        """Over all ranks. Every rank asks for as many, so all keep the same counts."""
        self.spare_blocks = 0
        """At least as many as this rank may have reached in `spare`."""
        self._data = data

    def take(self, purpose: Purpose, count: int) -> list[int]:
        first = self.used[purpose.name] + self._data.rank * count
        self.used[purpose.name] += self._data.ranks * count
        return env_seeds(self._data.seed, purpose, first, count)

    def spare(self, count: int) -> list[int]:
        """For a new worker. They count down from 0, since the other ranks know nothing of it."""
        block = self.spare_blocks + self._data.rank
        self.spare_blocks += self._data.ranks
        return env_seeds(self._data.seed, Purpose.TRAINING, -(block + 1) * count, count)

    def restore(self, used: dict[str, int], spare_blocks: int) -> None:
        self.used, self.spare_blocks = dict(used), spare_blocks
