"""Turning the numbers in an environment's `info` dicts into metrics of its episodes.

A number's metric is its mean over the episodes that have it. A flag, which is a boolean or a number
that is 1 wherever it is given, counts as false where it is missing, and so becomes a rate. A score
that is no flag must be given at every ending. A key of `env.info_sums` that is absent while a
similar one is present is refused as misspelt, so give a rare one as 0 in the other steps.

A nested dict gives keys such as `info/costs/energy`. Text and arrays are left out, as are all keys
after the first 100. With several agents the metric is their mean, and against an opponent only the
learner's side counts.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch

from voltrl.envs.env_spec import FLAG, INFO
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, move

MOST_FIGURES = 100
"""The most keys that are logged. Each is a column, and some environments have a key per object."""
_BOOKKEEPING = ("action_mask", "legal_action_mask", "env_id", "final_obs", "final_info")

Figures = dict[str, float]
"""The numbers from one episode's `info`, by the names of their metrics."""


class InfoStats:
    """Follows each step's `info`, and keeps the figures of the episodes that end.

    With several agents, a figure is their mean.
    """

    def __init__(self, num_envs: int) -> None:
        self.summed: set[str] = set()
        """The keys to add up over an episode. Of the others, the last step's value counts."""
        self.counts: Callable[[int, Any], bool] = lambda env, agent: True
        """Says whether an environment's agent is the learner's, and so counts in the figures."""
        self.reset_keys: set[Hashable] = set()
        """The keys that a vector environment's resets have put in their `info`."""
        self._last: list[dict[Hashable, Mapping]] = [{} for _ in range(num_envs)]
        self._batches: dict[Hashable, Mapping] = {}
        self._on_device: dict[Hashable, Mapping] = {}
        self._sums: list[dict[Hashable, Counter]] = [defaultdict(Counter) for _ in self._last]
        self._ended: list[Figures] = []
        self._logged_keys: set[str] = set()
        self._seen_keys: set[str] = set()

    def record(self, env: int, info: Mapping, agent: Hashable = None, stepped: bool = True) -> None:
        """Note one environment's `info`. If the agent has not `stepped`, nothing is added up."""
        self._last[env][agent] = dict(info)
        if self.summed and stepped:
            self._add(env, agent, info)

    def record_batch(self, infos: Mapping, agent: Hashable = None, stepped: Any = True) -> None:
        """Note a vector environment's `info`, whose entries are arrays over the environments."""
        if _has_device_tensors(infos):
            self._on_device[agent] = _without_large_tensors(infos, len(self._last))
            return
        self._batches[agent] = infos
        for env in np.flatnonzero(np.broadcast_to(stepped, len(self._last))) if self.summed else ():
            self._add(int(env), agent, self._of_the_step(infos, int(env)))

    def download_with(self, done: torch.Tensor) -> torch.Tensor:
        """Copy `done` to the host, and in the same transfer any `info` that is on a device."""
        (done, batches), self._on_device = move((done, self._on_device), CPU), {}
        for agent, infos in batches.items():
            self.record_batch(infos, agent)
        return done

    def end_episodes(self, done: torch.Tensor) -> None:
        """Work out the figures of the episodes that are `done`, for `take`."""
        for env in done.nonzero()[:, 0].tolist() if self._batches or any(self._last) else ():
            lasts = {agent: self._of_the_step(x, env) for agent, x in self._batches.items()}
            counted = {a: x for a, x in (self._last[env] | lasts).items() if self.counts(env, a)}
            found = defaultdict(list)
            for agent, info in counted.items():
                sums = dict.fromkeys(self.summed, 0.0) | self._sums[env][agent]
                for key, number in (dict(_numbers(info)) | sums).items():
                    found[key].append(number)
            new = (key for key in found if key not in self._logged_keys)
            self._logged_keys.update(
                list(islice(new, max(0, MOST_FIGURES - len(self._logged_keys))))
            )
            self._refuse_misspellings()
            figures: Figures = {}
            for key in (key for key in found if key in self._logged_keys):
                if all(isinstance(x, bool) for x in found[key]):
                    # An agent that lacks a flag counts as false.
                    figures |= {INFO + key: sum(found[key]) / len(counted), FLAG + INFO + key: 1.0}
                else:
                    figures[INFO + key] = fmean(found[key])
            self._ended.append(figures)

    def keep_only(self, endings: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Make the latest calls of `end_episodes` as one. Each has its `done`, and which count."""
        envs = [
            (env, counts[env]) for done, counts in endings for env in done.nonzero()[:, 0].tolist()
        ]
        if (first := len(self._ended) - len(envs)) >= 0:
            pairs = zip(envs, self._ended[first:], strict=True)
            kept = {env: figures for (env, counts), figures in pairs if counts}
            self._ended[first:] = [kept[env] for env in sorted(kept)]

    def start_episodes(self, which: torch.Tensor) -> None:
        for env in which.nonzero()[:, 0].tolist() if self.summed or any(self._last) else ():
            self._last[env].clear()
            self._sums[env].clear()

    def take(self, count: int) -> list[Figures]:
        """The figures of the last `count` episodes to end, in order; none if there is no info."""
        ended, self._ended = self._ended, []
        return ended[len(ended) - count :]

    def keep(self, keys: Iterable[str]) -> None:
        """Log these keys, even if the environment has more than `MOST_FIGURES`."""
        self._logged_keys.update(keys)

    def state_dict(self) -> list[dict[Hashable, Figures]]:
        """The sums so far in the current episodes."""
        return [{agent: dict(sums) for agent, sums in each.items()} for each in self._sums]

    def load_state_dict(self, state: list[dict[Hashable, Figures]]) -> None:
        for own, saved in zip(self._sums, state, strict=False):
            own.clear()
            own.update({agent: Counter(sums) for agent, sums in saved.items()})

    def _add(self, env: int, agent: Hashable, info: Mapping) -> None:
        numbers = dict(_numbers(info))
        self._seen_keys.update(
            numbers if len(self._seen_keys) < MOST_FIGURES else self.summed & {*numbers}
        )
        self._sums[env][agent].update({k: float(numbers[k]) for k in self.summed & numbers.keys()})

    def _refuse_misspellings(self) -> None:
        """Refuse a summed key that has never appeared, but only if a similar one has.

        A key may be given only when something happens, so its absence alone proves nothing.
        """
        for key in self.summed - self._seen_keys:
            others = {name.lower(): name for name in sorted(self._seen_keys - self.summed)}
            near = [name for name in others if name.endswith(f"/{key.lower()}")]
            if near := near or get_close_matches(key.lower(), others, n=1, cutoff=0.7):
                raise SetupError(
                    f"env.info_sums has {key}, and the info has only {others[near[0]]}. Correct "
                    f"it; or if {key} is rare, give it as 0 in the other steps."
                )

    def _of_the_step(self, infos: Mapping, env: int) -> Mapping:
        """One environment's `info` from a batch, without the keys of a reset within the step."""
        row = row_of(infos, env)
        if "final_obs" not in row or "final_info" not in infos:
            return row
        added = {key: value for key, value in row.items() if key not in self.reset_keys}
        return added | (row.get("final_info") or {})


def _has_device_tensors(infos: Mapping) -> bool:
    return any(
        not x.is_cpu if isinstance(x, torch.Tensor) else type(x) is dict and _has_device_tensors(x)
        for x in infos.values()
    )


def _without_large_tensors(infos: Mapping, envs: int) -> dict[Any, Any]:
    """An `info` without tensors that have other than one number per environment."""
    return {
        key: _without_large_tensors(x, envs) if isinstance(x, Mapping) else x
        for key, x in infos.items()
        if not isinstance(x, torch.Tensor) or (x.ndim and x.numel() == envs)
    }


def row_of(infos: Mapping, env: int) -> dict[Any, Any]:
    """One environment's part of a vector environment's `info`. `_key` flags who has `key`."""
    row: dict[Any, Any] = {}
    for key, column in infos.items():
        flags = infos.get(f"_{key}")
        if (flags is None or flags[env]) and not (str(key)[:1] == "_" and str(key)[1:] in infos):
            if isinstance(column, Mapping):
                row[key] = row_of(column, env)
            elif isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0:
                row[key] = column[env] if env < len(column) else None
    return row


def _numbers(info: Mapping, prefix: str = "") -> Iterator[tuple[str, float]]:
    """The finite numbers and booleans in an `info`, with nested keys joined by slashes."""
    for key, value in info.items():
        if key in _BOOKKEEPING:
            continue
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
            continue
        if isinstance(value, np.generic | np.ndarray | torch.Tensor) and np.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < 1e300:
            yield f"{prefix}{key}", value if isinstance(value, bool) else float(value)
