"""Putting results into batches."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from voltrl.acting.population import Time
from voltrl.acting.probing import Result


class ResultBatch(NamedTuple):
    probes: list[Result]
    """Twins are neighbours."""
    evaluations: list[Result]
    dropped: int
    """How many probes were passed over for their age, or because a lost worker had their twins."""


class ResultQueue:
    """Hands out results in the order in which their episodes began.

    In the order in which they end, a long episode would be older than the rest, and so count for
    less or be dropped. Here its batch and its age are settled before its length is known.
    """

    def __init__(self) -> None:
        self._results: list[Result] = []
        self._horizon: Time = (0, 0)

    def add(self, results: Iterable[Result], horizon: Time) -> None:
        """All probes that began before `horizon` have now been added."""
        self._results, self._horizon = sorted([*self._results, *results]), horizon

    def take(self, size: int, oldest_version: int, mirrored: bool) -> ResultBatch | None:
        """The next batch with `size` probes of that version or later, if it is complete."""
        ready = [result for result in self._results if result.began < self._horizon]
        siblings = Counter(result.seed for result in ready)
        probes, evaluations, dropped = [], [], 0
        for place, result in enumerate(ready):
            if not result.sign:
                evaluations.append(result)
            elif result.version < oldest_version or siblings[result.seed] < 1 + mirrored:
                dropped += 1
            else:
                probes.append(result)
            if len(probes) == size:
                del self._results[: place + 1]
                return ResultBatch(probes, evaluations, dropped)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"results": [tuple(result) for result in self._results], "horizon": self._horizon}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.add((Result(*fields) for fields in state["results"]), state["horizon"])
