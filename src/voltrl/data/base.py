"""What every DataModule over an environment shares: its layout, its seeds and its evaluation."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property
from threading import Event
from typing import Any, Generic, Protocol, TypeVar, cast

from lightning.pytorch import LightningDataModule
from tensordict import TensorDict

from voltrl.acting.machine import usable_cores
from voltrl.acting.rivals import check_rivals
from voltrl.envs.contract import make_env
from voltrl.envs.layout import Layout
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.on_workers import WorkerEvaluator
from voltrl.policies.policy import Policy
from voltrl.settings import EnvSettings, EvalSettings
from voltrl.settings.envs import env_to_plain
from voltrl.settings.games import GameSettings

Batch = TypeVar("Batch")


class Learner(Protocol):
    """What a DataModule needs of the LightningModule."""

    policy: Policy

    @property
    def version(self) -> int: ...


class Batches(Generic[Batch]):
    """Makes each batch when it is asked for.

    It has a length because Lightning reads one batch ahead from an iterable without one, which
    would silently make on-policy data an update old.
    """

    def __init__(self, make: Callable[[], Batch], length: int) -> None:
        self._make = make
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return (self._make() for _ in range(self._length))


class EnvDataModule(LightningDataModule):
    """Its validation set is one batch: the figures of this rank's evaluation episodes."""

    def __init__(self, env: EnvSettings, eval: EvalSettings | None, seed: int) -> None:
        super().__init__()
        self.env = env
        self.evaluation = eval or EvalSettings()
        self.seed = seed
        self.seconds = {"acting": 0.0, "waiting": 0.0}
        """Of the latest batch: how long it took to collect, and the learner stood idle for it."""
        self.hurry = Event()
        """Set it when the run is about to be stopped, and workers are no longer waited long for."""
        self._seeds_used = {purpose.name: 0 for purpose in Purpose}
        self._evaluator: Evaluator | WorkerEvaluator | None = None

    @cached_property
    def layout(self) -> Layout:
        # Ranks are not known yet, and nothing depends on this seed.
        seeds = env_seeds(self.seed, Purpose.PROBE, os.getpid(), 1)
        if (held_out := self.env.held_out()) != self.env:
            # So that a fault in evaluation's data shows now, and not after an epoch.
            make_env(held_out, seeds).close()
        probe = make_env(self.env, seeds)
        if isinstance(self.env, GameSettings):
            check_rivals(self.env, probe)
        probe.close()
        return probe.layout

    @property
    def cores(self) -> int:
        """This rank's share of the machine."""
        return max(1, usable_cores() // self.trainer.num_devices) if self.trainer else 1

    @property
    def busy_cores(self) -> int:
        """How many of those its workers are using at this moment."""
        return 0

    def val_dataloader(self) -> Batches[TensorDict]:
        return Batches(self.evaluate, 1)

    def evaluate(self) -> TensorDict:
        if self._evaluator is None:
            count = env_count(self._evaluation_episodes, self.env.num_envs)
            self._evaluator = self._make_evaluator(self._new_seeds(Purpose.VALIDATION, count))
        return self._evaluator.play(self._learner.policy, self._evaluation_episodes)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch.to(device)

    def state_dict(self) -> dict[str, Any]:
        return {"seeds_used": dict(self._seeds_used)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seeds_used = dict(state_dict["seeds_used"])

    def bulky_state(self) -> dict[str, Any] | None:
        """This rank's own state, if it has some that is too large to go into every checkpoint."""
        return None

    def load_bulky_state(self, state: dict[str, Any], share: slice | None = None) -> None:
        """Called after `load_state_dict`, if there is such state.

        If the number of ranks has changed, each rank is given a `share` of each earlier one's.
        """

    def describe(self) -> dict[str, Any]:
        """What `voltrl eval` needs in order to make the same test, as plain data."""
        evaluation = asdict(self.evaluation)
        return {"env": env_to_plain(self.env.held_out()), "eval": evaluation, "seed": self.seed}

    def teardown(self, stage: str) -> None:
        self.close()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips `teardown` after an exception.
        self.close()

    def close(self) -> None:
        if isinstance(self._evaluator, Evaluator):
            self._evaluator.close()
        self._evaluator = None

    @property
    def _learner(self) -> Learner:
        assert self.trainer is not None
        return cast(Learner, self.trainer.lightning_module)

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _ranks(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def _evaluation_episodes(self) -> int:
        # Rounded up, so that no rank is left without an episode.
        return math.ceil(self.evaluation.episodes / self._ranks)

    def _evaluator_state(self) -> dict[str, Any] | None:
        if isinstance(self._evaluator, Evaluator) and (state := self._evaluator.state_dict()):
            return state | {"settings": asdict(self.evaluation)}
        return None

    def _restore_evaluator(self, state: dict[str, Any] | None) -> None:
        if state is not None and state["settings"] == asdict(self.evaluation):
            self._evaluator = self._make_evaluator(state["seeds"])
            cast(Evaluator, self._evaluator).load_state_dict(state)

    def _new_seeds(self, purpose: Purpose, count: int) -> list[int]:
        """This rank's next seeds. Every rank asks for as many, so all keep the same tally."""
        first = self._seeds_used[purpose.name] + self._rank * count
        self._seeds_used[purpose.name] += self._ranks * count
        return env_seeds(self.seed, purpose, first, count)

    def _make_evaluator(self, seeds: list[int]) -> Evaluator | WorkerEvaluator:
        return Evaluator(self.env, seeds, self.evaluation, len(seeds) * self._ranks)
