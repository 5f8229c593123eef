"""Any TorchRL collector, with or without a replay buffer, as a DataModule of plain TensorDicts."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from voltrl.data.base import DataModule
from voltrl.data.progress import Progress
from voltrl.envs.seeds import seed_global_streams
from voltrl.migrations import current_format
from voltrl.objectives.ranks import gather
from voltrl.replay.torchrl_buffers import require_torchrl_buffer, restore_items, saved_items
from voltrl.settings import Range, SetupError
from voltrl.utils.reading import upgraded


class CollectorDataModule(DataModule[TensorDictBase]):
    """Yields the collector's batches; or, with a buffer, stores them and yields samples from it.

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
        self.collector = collector if isinstance(collector, BaseCollector) else None
        self.progress = Progress()
        """Counts over all ranks. The `Budget` callback reads them."""
        self._updates_per_step, self._warmup = updates_per_step, warmup
        self._epoch_steps = epoch_steps
        self._batches: Iterator[TensorDictBase] | None = None
        self._returns: dict[int, float] = defaultdict(float)
        """The return so far of each episode that is under way, by its trajectory's id."""
        self._saved: list[dict[str, Any]] = []
        """Each rank's own state, from a checkpoint."""

    def next_batch(self) -> TensorDictBase:
        assert self._batches is not None
        return next(self._batches)

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self._epoch_steps / self._frames_per_batch) * self._samples_per_batch

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch.to(device)

    def update_priority(self, sample: TensorDictBase) -> None:
        """Pass on the `td_error` that a loss has written into a sample, for prioritized replay."""
        buffer = self.replay_buffer
        if isinstance(buffer, TensorDictReplayBuffer) and buffer.priority_key in sample:
            buffer.update_tensordict_priority(sample.select("index", buffer.priority_key).cpu())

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
        if self.collector is not None and self.collector is not self._source:
            self.collector.shutdown()
            self.collector = self._batches = None

    @property
    def _frames_per_batch(self) -> int:
        collector: Any = self.collector
        return getattr(collector, "requested_frames_per_batch", None) or collector.frames_per_batch

    @property
    def _samples_per_batch(self) -> int:
        if self.replay_buffer is None:
            return 1
        return max(1, round(self._updates_per_step * self._frames_per_batch))

    def start(self) -> None:
        if self._batches is not None:
            return
        rank, ranks = self.rank, self.ranks
        collector = self._source if isinstance(self._source, BaseCollector) else self._source(rank)
        if not isinstance(collector, BaseCollector):
            raise _not_a_collector(collector)
        self.collector, own = collector, getattr(collector, "replay_buffer", None)
        if self.replay_buffer is None:
            _require_usable(own)
            self.replay_buffer = own
        elif own is not None and own is not self.replay_buffer:
            raise SetupError(
                "The collector fills another buffer than replay_buffer. Give only one."
            )
        if ranks > 1 or self._saved:
            # Or every rank would collect the same steps, and a continued run its first ones again.
            entropy = (torch.initial_seed(), rank, self.progress.env_steps)
            seed_global_streams(seed := int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            collector.set_seed(seed // 2)
            getattr(collector, "reset", tuple)()
        if self._saved:
            self._restore(collector, rank, ranks)
        self._batches = self._flow(collector)

    def _flow(self, collector: BaseCollector) -> Iterator[TensorDictBase]:
        batches, buffer = iter(collector), self.replay_buffer
        warmup = self._warmup or getattr(collector, "init_random_frames", None) or 0
        # A random policy or a function has no weights. None stands for one that workers make.
        has_weights = isinstance(getattr(collector, "policy", None), torch.nn.Module | None)
        while True:
            if has_weights:
                collector.update_policy_weights_()
            batch = next(batches, ...)
            if batch is ...:
                break
            self._count(batch)
            if buffer is None:
                yield batch
                continue
            if batch is not None:
                buffer.extend(batch if buffer.storage.ndim > 1 else valid_rows(batch))
            least = min(max(warmup, buffer.batch_size), buffer.storage.max_size)
            if min(gather(len(buffer))) >= least:
                yield from (buffer.sample() for _ in range(self._samples_per_batch))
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

    def _restore(self, collector: Any, rank: int, ranks: int) -> None:
        saved, self._saved = self._saved, []
        if (state := saved[rank % len(saved)]["transforms"]) is not None:
            collector.env.transform.load_state_dict(state)
        if getattr(collector, "init_random_frames", None):
            steps = self.progress.env_steps // len(saved)
            collector.init_random_frames = max(0, collector.init_random_frames - steps)
        if (buffer := self.replay_buffer) is None:
            return
        buffer.empty()
        if len(saved) == ranks:
            restore_items(buffer, saved[rank]["items"])
        else:
            for own in saved:
                restore_items(buffer, own["items"], slice(rank, None, ranks))


def valid_rows(batch: TensorDictBase) -> TensorDictBase:
    """A batch's steps, environment after environment, without the padding of `split_trajs`."""
    mask = batch.get(("collector", "mask"), None)
    return batch.reshape(-1) if mask is None else batch[mask]


def _is_factory(given: object) -> bool:
    return callable(given) and not isinstance(given, torch.nn.Module | ReplayBuffer)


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
