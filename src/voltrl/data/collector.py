"""Any TorchRL collector, with or without a replay buffer, as a DataModule of plain TensorDicts."""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from voltrl.data.base import DataModule
from voltrl.data.progress import Progress
from voltrl.envs.seeds import seed_global_streams
from voltrl.migrations import current_format
from voltrl.objectives.ranks import gather
from voltrl.replay.torchrl_buffers import (
    require_torchrl_buffer,
    restore_items,
    saved_items,
    set_priorities,
)
from voltrl.settings import Range, SetupError
from voltrl.utils.reading import upgraded

_log = logging.getLogger(__name__)


class CollectorDataModule(DataModule[TensorDictBase]):
    """Yields the collector's batches; or, with a buffer, stores them and yields samples from it.

    Under DDP, each rank's collector and global random streams are seeded differently, and each has
    a buffer of its own. Every checkpoint holds the counts, the buffer's rows and priorities, and
    the state of a single-process collector's transforms, so keep few of a large buffer. A continued
    run starts new episodes, and marks the newest stored step as truncated.

    Args:
        collector: or a function that makes one for the rank that it is given. The function is
            called once the model is on its device and any checkpoint has been loaded.
        replay_buffer: one that has a `batch_size`. By default it is the collector's own, if any.
        updates_per_step: samples to yield for each environment step that is stored.
        warmup: steps to store before the first sample. By default, the collector's
            `init_random_frames`, and at least one batch of the buffer's.
        epoch_steps: environment steps of each rank in one of Lightning's epochs.
    """

    def __init__(
        self,
        collector: BaseCollector | Callable[[int], BaseCollector],
        replay_buffer: ReplayBuffer | None = None,
        *,
        updates_per_step: float = 1.0,
        warmup: int | None = None,
        epoch_steps: int = 10_000,
    ) -> None:
        super().__init__()
        if not (isinstance(collector, BaseCollector) or _is_factory(collector)):
            raise _not_a_collector(collector)
        _require_usable(replay_buffer)
        Range(above=0).require("updates_per_step", updates_per_step)
        Range(at_least=1).require("epoch_steps", epoch_steps)
        self._source, self.replay_buffer = collector, replay_buffer
        self._has_given_buffer = replay_buffer is not None
        self.collector = collector if isinstance(collector, BaseCollector) else None
        """The collector. One that a function makes is here from the start of training."""
        self.progress = Progress()
        """Counts over all ranks. The `Budget` callback reads them."""
        self._updates_per_step, self._warmup = updates_per_step, warmup
        self._epoch_steps = epoch_steps
        self._collected: Iterator[TensorDictBase | None] | None = None
        """The collector's iterator, which lasts from one fit to the next if the collector does."""
        self._batches: Iterator[TensorDictBase] | None = None
        self._is_exhausted, self._samples_owed = False, 0.0
        self._returns: dict[int, float] = defaultdict(float)
        """The return so far of each episode that is under way, by its trajectory's id."""
        self._saved: list[dict[str, Any]] = []
        """Each rank's own state, from a checkpoint."""

    def next_batch(self) -> TensorDictBase:
        assert self._batches is not None
        return next(self._batches)

    @property
    def batches_per_epoch(self) -> int:
        batches = math.ceil(self._epoch_steps / self._frames_per_batch)
        if self.replay_buffer is None:
            return batches
        return max(1, round(batches * self._frames_per_batch * self._updates_per_step))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch.to(device)

    def update_priority(self, sample: TensorDictBase) -> None:
        """Pass on the `td_error` that a loss has written into a sample, for prioritized replay."""
        buffer = self.replay_buffer
        if buffer is None or (key := getattr(buffer, "priority_key", "td_error")) not in sample:
            return
        if isinstance(buffer, TensorDictReplayBuffer):
            buffer.update_tensordict_priority(sample.select("index", key).cpu())
        elif "index" in sample:
            index, errors = (sample[k].cpu().reshape(len(sample), -1) for k in ("index", key))
            set_priorities(buffer, index[:, 0], errors.amax(1))

    def state_dict(self) -> dict[str, Any]:
        items = {} if self.replay_buffer is None else saved_items(self.replay_buffer)
        own = {"items": items, "transforms": self._transforms_state()}
        # Lightning keeps only the first rank's state, so that one carries everyone's.
        state = {"progress": asdict(self.progress), "ranks": gather(own)}
        return {"format": current_format("collector"), **state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        upgraded("collector", state_dict, "The checkpoint")
        self.progress.load_state_dict(state_dict["progress"])
        self._saved = state_dict["ranks"]

    def close(self) -> None:
        """Shut down a collector that was made here. One that was given is its owner's to close."""
        self._batches = None
        if self._collected is not None and self.collector is not self._source:
            cast(BaseCollector, self.collector).shutdown()
            self._collected, self._is_exhausted = None, False

    @property
    def _frames_per_batch(self) -> int:
        collector: Any = self.collector
        return getattr(collector, "requested_frames_per_batch", None) or collector.frames_per_batch

    def start(self) -> None:
        if self._batches is not None:
            return
        if self._is_exhausted:
            raise SetupError(
                "The collector has given all its total_frames. To train on, make a new one."
            )
        is_new = self._collected is None
        if is_new:
            self._open_collector()
        collector: Any = self.collector
        if self._saved or (is_new and (self.ranks > 1 or self.progress.env_steps)):
            # Or every rank would collect the same steps, and a continued run its first ones again.
            entropy = (torch.initial_seed(), self.rank, self.progress.env_steps)
            seed_global_streams(seed := int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            collector.set_seed(seed // 2)
            getattr(collector, "reset", tuple)()
            self._returns.clear()
        if is_new and getattr(collector, "init_random_frames", None):
            taken = self.progress.env_steps // (len(self._saved) or self.ranks)
            collector.init_random_frames = max(0, collector.init_random_frames - taken)
        if self._saved:
            self._restore(collector)
        if is_new:
            self._collected = iter(collector)
        self._batches = self._flow(collector)

    def _open_collector(self) -> None:
        """Make the collector if a function was given, and take over any buffer of its own."""
        source = self._source
        collector = source if isinstance(source, BaseCollector) else source(self.rank)
        if not isinstance(collector, BaseCollector):
            raise _not_a_collector(collector)
        self.collector, own = collector, getattr(collector, "replay_buffer", None)
        if own is None or own is self.replay_buffer:
            return
        if self._has_given_buffer:
            raise SetupError(
                "The collector fills another buffer than replay_buffer. Give only one."
            )
        _require_usable(own)
        if self.replay_buffer is not None:
            # The buffer of an earlier fit's collector hands its rows on.
            restore_items(own, _cut_off(saved_items(self.replay_buffer)))
        self.replay_buffer = own

    def _flow(self, collector: Any) -> Iterator[TensorDictBase]:
        assert self._collected is not None
        buffer = self.replay_buffer
        warmup = self._warmup or getattr(collector, "init_random_frames", None) or 0
        # Only a module has weights to update. A policy of None is a module that workers make.
        has_weights = isinstance(getattr(collector, "policy", None), torch.nn.Module | None)
        while True:
            if has_weights:
                collector.update_policy_weights_()
            batch: Any = next(self._collected, ...)
            if batch is ...:
                break
            self._count(batch)
            if buffer is None:
                yield batch
                continue
            if batch is not None:
                _store(batch, buffer)
            least = min(max(warmup, buffer.batch_size), buffer.storage.max_size)
            if min(gather(len(buffer))) >= least:
                owed = self._samples_owed + self._updates_per_step * self._frames_per_batch
                samples, self._samples_owed = divmod(round(owed, 9), 1)
                yield from (_sample(buffer) for _ in range(int(samples)))
        self._is_exhausted = True
        rank_zero_only(_log.warning)("Training stops, since the collector gave its total_frames.")
        if self.trainer:
            self.trainer.should_stop = True

    def _count(self, batch: TensorDictBase | None) -> None:
        """Count a batch's steps and episodes. A collector that fills its own buffer gives None."""
        rows = None if batch is None else valid_rows(batch)
        own = (
            (self._frames_per_batch, []) if rows is None else (len(rows), self._ended(batch, rows))
        )
        steps, returns = zip(*gather(own), strict=True)
        self.progress.add(sum(steps), {"return": [x for each in returns for x in each]})

    def _ended(self, batch: Any, rows: TensorDictBase) -> list[float]:
        """The returns of the episodes that end in a batch, averaged over any agents."""
        keys = rows["next"].keys(include_nested=True, leaves_only=True)
        rewards = [
            rows["next", k] for k in keys if (k if isinstance(k, str) else k[-1]) == "reward"
        ]
        if not rewards or ("next", "done") not in rows.keys(include_nested=True):
            return []
        reward = torch.cat([each.reshape(len(rows), -1) for each in rewards], 1).mean(1)
        ids = rows.get(("collector", "traj_ids"), torch.arange(len(rows)) // batch.shape[-1])
        done, ended = rows["next", "done"].reshape(len(rows), -1).all(1), []
        for trajectory, paid, is_last in zip(
            ids.tolist(), reward.tolist(), done.tolist(), strict=True
        ):
            self._returns[trajectory] += paid
            if is_last:
                ended.append(self._returns.pop(trajectory))
        return ended

    def _transforms_state(self) -> dict[str, Any] | None:
        """The state of the environment's transforms. The collector's own call can hang workers."""
        transform = getattr(getattr(self.collector, "env", None), "transform", None)
        return None if transform is None else dict(transform.state_dict())

    def _restore(self, collector: Any) -> None:
        saved, self._saved, rank, ranks = self._saved, [], self.rank, self.ranks
        if (state := saved[rank % len(saved)]["transforms"]) is not None:
            collector.env.transform.load_state_dict(state)
        if (buffer := self.replay_buffer) is None:
            return
        buffer.empty()
        if len(saved) == ranks:
            restore_items(buffer, _cut_off(saved[rank]["items"]))
        else:
            for own in saved:
                restore_items(buffer, _cut_off(own["items"]), slice(rank, None, ranks))


def valid_rows(batch: TensorDictBase) -> TensorDictBase:
    """A batch's steps, environment after environment, without the padding of `split_trajs`."""
    mask = batch.get(("collector", "mask"), None)
    return batch.reshape(-1) if mask is None else batch[mask]


def _store(batch: TensorDictBase, buffer: ReplayBuffer) -> None:
    if (ndim := buffer.storage.ndim) > batch.ndim:
        raise SetupError(
            f"The buffer's storage has ndim={ndim}, and the collector's batches have the shape "
            f"{list(batch.shape)}. Give the storage ndim={batch.ndim}."
        )
    buffer.extend(batch if ndim > 1 else valid_rows(batch))


def _sample(buffer: ReplayBuffer) -> TensorDictBase:
    """A sample with its indices and importance weights, which only some buffers add themselves."""
    if isinstance(buffer, TensorDictReplayBuffer):
        return buffer.sample()
    sample, info = buffer.sample(return_info=True)
    for key in ("index", "priority_weight"):
        if isinstance(values := info.get(key), torch.Tensor) and values.shape == sample.shape:
            sample[key] = values
    return sample


def _cut_off(items: dict[str, Any]) -> dict[str, Any]:
    """Mark the newest saved step as truncated, since its episode will never go on."""
    outcome = items.get("rows", {}).get("next", {})
    if "done" in outcome:
        newest, done = items["oldest"] - 1, outcome["done"]
        if "truncated" in outcome:
            outcome["truncated"][newest] |= ~done[newest]
        done[newest] = True
    return items


def _is_factory(given: Any) -> bool:
    if not callable(given) or isinstance(given, torch.nn.Module | ReplayBuffer):
        return False
    try:
        inspect.signature(given).bind(0)
    except TypeError:
        raise SetupError(
            "CollectorDataModule calls its function with one argument, the rank. Give "
            "lambda rank: Collector(env, policy, frames_per_batch=256)."
        ) from None
    return True


def _not_a_collector(given: object) -> SetupError:
    return SetupError(
        f"A {type(given).__name__} is not a TorchRL collector. Give one, such as "
        "torchrl.collectors.Collector(env, policy, frames_per_batch=256), or a function of the "
        "rank that makes one."
    )


def _require_usable(buffer: Any) -> None:
    if buffer is None:
        return
    require_torchrl_buffer(buffer)
    if buffer.batch_size is None:
        raise SetupError("The replay buffer does not say how much to sample. Give it a batch_size.")
