"""Handing out environments' seeds, so that no rank or worker repeats another's."""

from voltrl.envs.seeds import Purpose, env_seeds


class SeedSupply:
    """One rank's seeds. The DataModule sets `rank` and `ranks` once it has a Trainer."""

    def __init__(self, seed: int) -> None:
        self.seed, self.rank, self.ranks = seed, 0, 1
        self.used = {purpose.name: 0 for purpose in Purpose}
        """How many seeds `take` has given for each purpose, over all ranks."""
        self.spare_blocks = 0
        """An upper bound on the blocks of seeds that `spare` has given, over all ranks."""
        self._fresh_test_seeds = 0

    def take(self, purpose: Purpose, count: int) -> list[int]:
        """The next seeds. Every rank must ask for as many, so that all keep the same counts."""
        first = self.used[purpose.name] + self.rank * count
        self.used[purpose.name] += self.ranks * count
        return env_seeds(self.seed, purpose, first, count)

    def spare(self, count: int) -> list[int]:
        """Seeds for a replaced worker. They count down, since other ranks know nothing of it."""
        block = self.spare_blocks + self.rank
        self.spare_blocks += self.ranks
        return env_seeds(self.seed, Purpose.TRAINING, -(block + 1) * count, count)

    def fresh_test(self, count: int) -> list[int]:
        """Test seeds for the run's own score. They count down, since `voltrl eval` counts up."""
        self._fresh_test_seeds += count * self.ranks
        return env_seeds(self.seed, Purpose.TEST, self.rank * count - self._fresh_test_seeds, count)
