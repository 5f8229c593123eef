"""Acting for all the workers' environments in batches, on the learner's device.

The workers form two halves, and one pass acts for one half while the other steps. So `workers=auto`
starts two for each core but one, and at most one for every four environments. A half's observations
lie in one block of shared, pinned memory, go up in one copy, and stay on the device for the update.
A thread with a CUDA stream of its own collects up to `rollout.max_lag` rollouts ahead. A rollout in
which a worker fails is collected again.

Evaluations are played on the workers' CPUs, and replay stays on the host. Ray's workers, teachers,
populations and a user's collector always act in the workers.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.direct import inputs_of, stacked, update
from voltrl.collectors.monitor import join_episodes, steps_of
from voltrl.collectors.rollouts import Rollout
from voltrl.collectors.trajectories import TrajectoryBuilder
from voltrl.collectors.workers.pool import RunningJob, Supervisor, WorkerPool, WorkersLost
from voltrl.collectors.workers.processes import WorkerProcess
from voltrl.collectors.workers.stepper import (
    Place,
    SharedArrays,
    Steps,
    answer_arrays,
    input_arrays,
)
from voltrl.envs.contract import Tree, as_tensordict
from voltrl.policies.actor import Actor, EnvShape, NoiseCorrelation, with_turns
from voltrl.policies.policy import Policy
from voltrl.utils.devices import CPU, map_tensors, move, tensors_in

_SECONDS_BETWEEN_LOOKS = 0.05


class _Half:
    """Half of the workers. One pass of the network acts for all their environments."""

    def __init__(self, actor: Actor, shape: EnvShape, policy: Policy, numbers: range) -> None:
        memory = {name: bool(network.memory_size) for name, network in policy.networks.items()}
        self.actor, self.numbers = actor, numbers
        self.inputs = SharedArrays(input_arrays(shape.env_spec), shape.num_envs)
        self.answers = SharedArrays(answer_arrays(shape.env_spec, memory), shape.num_envs)

    def act(self) -> Tree:
        """Answer the workers' inputs. Returns the step's arrays that stay on the device."""
        inputs = self.inputs.upload(self.actor.device)
        records = self.actor.decide(inputs)
        self.answers.download(records)
        step = inputs_of(inputs)
        for name, record in records.items():
            step[name] |= {k: x for k, x in record.items() if k not in ("action", "episode_start")}
        return step


class InferencePool(WorkerPool):
    """A pool whose workers only step. While one half of them does, the policy acts for the other.

    Each rollout covers all the workers, and is made by one version of the weights. Rollouts that
    are requested ahead are collected by a thread, with a copy of the weights.

    Args:
        pool: as for `WorkerPool`.
        seeds: of each worker's environments.
        steps: of each environment, per rollout.
        has_opponents: whether the workers play opponents, and so need the weights for their pools.
    """

    def __init__(
        self,
        *pool: Any,
        seeds: list[list[int]],
        steps: int,
        has_opponents: bool,
        noise_correlation: NoiseCorrelation,
    ) -> None:
        self._steps, self._has_opponents = steps, has_opponents
        self._seeds, self._correlation = seeds, noise_correlation
        self._thread, self._closing = ThreadPoolExecutor(1), False
        self._requested: deque[Future[Rollout]] = deque()
        self._builders: dict[str, TrajectoryBuilder] = {}
        super().__init__(*pool)

    def __post_init__(self) -> None:
        self._acting, spec = deepcopy(self.policy).requires_grad_(False), self.policy.env_spec
        spec = with_turns(spec) if self._has_opponents else spec
        device = self._acting.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._halves: list[_Half] = []
        self._places: list[Place] = []
        middle = (self.count + 1) // 2
        for numbers in filter(None, (range(middle), range(middle, self.count))):
            ends = [0, *accumulate(len(self._seeds[number]) for number in numbers)]
            shape, seed = EnvShape(spec, ends[-1]), self._seeds[numbers[0]][0]
            actor = Actor(self._acting, shape, seed, False)
            self._halves.append(half := _Half(actor, shape, self._acting, numbers))
            self._places += [Place(half.inputs, half.answers, slice(*x)) for x in pairwise(ends)]
        for arrays in self._pinned:
            arrays.pin()
        super().__post_init__()
        self.actors = [half.actor for half in self._halves]

    def start_options(self, number: int) -> dict[str, Any]:
        return {"place": self._places[number]}

    def apply(self, call: Any) -> None:
        # Queued, so that the call does not affect a rollout that was requested before it.
        self._thread.submit(super().apply, call)

    def collect(
        self, version: int, max_lag: int, asynchronous: bool = False
    ) -> list[tuple[int, Any]]:
        self._require_open()
        weights = {name: each.clone() for name, each in self.policy.state_dict().items()}
        while len(self._requested) <= max_lag:
            self._requested.append(self._thread.submit(self._rollout_beside, weights, version))
        return [(0, self._requested.popleft().result())]

    def next_batches(self) -> list[TensorDict]:
        self._finish_requests()
        arrays, batches, _ = self._exchange(self.policy.state_dict(), "invoke", "next")
        start = 0
        for batch in batches:
            rows, start = slice(start, start + len(batch)), start + len(batch)
            for name in self.policy.networks:
                records = {k: x[rows] for k, x in arrays[name].items() if k not in batch[name]}
                batch[name].update(move(records, CPU))
        return batches

    def invoke(self, number: int, method: str, *arguments: Any) -> Any:
        self._finish_requests()
        return super().invoke(number, method, *arguments)

    def begin(self, *job: Any) -> RunningJob:
        self._finish_requests()
        return super().begin(*job)

    def close(self) -> None:
        if self.closed:
            return
        self._closing = True
        self._thread.shutdown(cancel_futures=True)
        for worker in self._workers:
            # A worker that is waiting for actions then gives up its rollout.
            _process(worker).action_pipe.close()
        super().close()
        for arrays in self._pinned:
            arrays.unpin()

    @property
    def busy(self) -> int:
        return self.count * (not all(rollout.done() for rollout in self._requested))

    @property
    def _pinned(self) -> list[SharedArrays]:
        halves = self._halves if self._acting.device.type == "cuda" else []
        return [arrays for half in halves for arrays in (half.inputs, half.answers)]

    def _finish_requests(self) -> None:
        """Wait for the thread, so that only one thread talks to the workers."""
        self._require_open()
        self._thread.submit(lambda: None).result()
        for rollout in self._requested:
            rollout.result()

    def _rollout_beside(self, weights: dict[str, Tensor], version: int) -> Rollout:
        """Collect on a separate CUDA stream, so that no step waits for the learner's work."""
        if self._stream is None:
            return self._rollout(weights, version)
        # A new thread begins on the first GPU, and would take memory there on every rank.
        torch.cuda.set_device(self._acting.device)
        learners = torch.cuda.current_stream(self._acting.device)
        self._stream.wait_stream(learners)
        with torch.cuda.stream(self._stream):
            rollout = self._rollout(weights, version)
        learners.wait_stream(self._stream)
        for tensor in tensors_in([[x.steps, x.global_obs] for x in rollout.groups.values()]):
            if not tensor.is_cpu:
                # Otherwise this stream could reuse the memory while the learner still reads it.
                tensor.record_stream(learners)
        return rollout

    def _rollout(self, weights: dict[str, Tensor], version: int) -> Rollout:
        for actor in self.actors:
            actor.noise_correlation = self._correlation.after(version, actor.rewards_were_flat)
        rollout = self._packed(*self._exchange(weights, "collect", version), version)
        for actor in self.actors if self._correlation.only_while_flat else ():
            actor.rewards_were_flat = rollout.has_flat_rewards
        return rollout

    @torch.no_grad()
    def _exchange(
        self, weights: dict[str, Tensor], method: str, argument: Any
    ) -> tuple[Tree, list[Any], list[Any]]:
        """Act for the workers through a call that takes one rollout's steps.

        If a worker fails, the others' answers are dropped, and all start again. Returns the arrays
        on the device, each worker's answer, and the dropped answers.
        """
        self._acting.load_state_dict(weights)
        theirs = self._share(self._acting) if self._has_opponents else None
        dropped: list[Any] = []
        while True:
            for worker in self._workers:
                worker.request(1, method, theirs, argument)
            arrays, serving = self._serve()
            done = [worker for worker in serving if worker.settles(worker.requests[0])]
            parts = [worker.result(worker.requests.popleft()) for worker in done]
            if len(parts) == self.count:
                return arrays, parts, dropped
            dropped += parts

    def _serve(self) -> tuple[Tree, list[Supervisor]]:
        """The rollout's arrays, and the workers that have not been replaced in the middle of it."""
        serving, steps = list(self._workers), [list[Tree]() for _ in self._halves]
        for step in range(self._steps):
            for half, taken in zip(self._halves, steps, strict=True):
                for worker in [each for each in serving if each.number in half.numbers]:
                    while not self._hears(worker):
                        # The replacement starts the rollout again, so it can join only at step 0.
                        if step:
                            serving.remove(worker)
                            break
                taken.append(half.act())
                for worker in [each for each in serving if each.number in half.numbers]:
                    _process(worker).wake()
        return map_tensors(lambda *halves: torch.cat(halves), *map(stacked, steps)), serving

    def _hears(self, worker: Supervisor) -> bool:
        """Wait until the worker asks for actions. Returns False if it has been replaced."""
        pipe = _process(worker).action_pipe
        try:
            while not pipe.poll(_SECONDS_BETWEEN_LOOKS):
                if self._closing:
                    raise WorkersLost("The run has ended.")
                if not worker.survives_wait(_SECONDS_BETWEEN_LOOKS):
                    return False
            pipe.recv_bytes()
        except (EOFError, OSError):
            return worker.settles(worker.requests[0])
        if self._closing:
            raise WorkersLost("The run has ended.")
        return True

    def _packed(
        self, whole: Tree, parts: list[Steps], dropped: list[Steps], version: int
    ) -> Rollout:
        device = self._acting.device
        flags = _joined([part.flags for part in parts])
        final = _joined([part.final_observation for part in parts])
        closes = torch.from_numpy(np.concatenate([part.closes for part in parts]))
        places, final = move((closes.flatten().nonzero()[:, 0], final), device)

        def spread(rows: Tensor, like: Tensor) -> Tensor:
            """Put final observations at their steps. The other steps' are never read."""
            nothing = like.new_zeros(closes.numel(), *like.shape[2:])
            return nothing.index_copy_(0, places, rows.to(like.dtype)).view_as(like)

        update(flags["next"], map_tensors(spread, final, whole))
        update(flags, whole)
        spec = with_turns(self._acting.env_spec, flags)
        steps = as_tensordict(flags, spec, closes.shape)
        each = zip(parts, self._seeds, strict=True)
        restarted = torch.tensor([part.is_new or bool(dropped) for part, own in each for _ in own])
        groups = {}
        for name, group in spec.groups.items():
            build = self._builders.setdefault(name, TrajectoryBuilder(spec, name))
            build.forget(restarted.repeat_interleave(group.agents))
            groups[name] = build(steps, version)
        episodes = [TensorDict(x.episodes, len(x.episodes["return"])) for x in [*dropped, *parts]]
        times = min(part.began_at for part in parts), max(part.ended_at for part in parts)
        return Rollout(
            groups, join_episodes(episodes), int(steps_of(steps).sum()), *times, restarted
        )


def _process(worker: Supervisor) -> WorkerProcess:
    return cast(WorkerProcess, worker.handle)


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    return torch.from_numpy(np.concatenate(parts))
