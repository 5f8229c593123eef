"""Acting for all the workers' environments in batches, on the learner's device."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.monitor import join_episodes
from voltrl.collectors.noise import NoiseCorrelation
from voltrl.collectors.rollouts import Rollout
from voltrl.collectors.runner import EnvShape, PolicyRunner
from voltrl.collectors.stepping import arrays_of, stacked, update
from voltrl.collectors.trajectories import TrajectoryBuilder
from voltrl.collectors.workers.pool import Supervisor, WorkerPool, WorkersLost
from voltrl.collectors.workers.processes import WorkerProcess
from voltrl.collectors.workers.shared_arrays import SharedArrays, answer_arrays, shown_arrays
from voltrl.collectors.workers.stepper import Place, Steps
from voltrl.collectors.workers.worker import Job
from voltrl.envs.contract import Tree, as_tensordict
from voltrl.envs.env_spec import EnvSpec
from voltrl.policies.policy import Policy
from voltrl.utils.devices import map_tensors, move, tensors_in

_SECONDS_BETWEEN_LOOKS = 0.05


class _Half:
    """Some of the workers, for which one pass of the network acts."""

    def __init__(
        self, runner: PolicyRunner, shape: EnvShape, policy: Policy, numbers: range
    ) -> None:
        memory = {name: bool(network.memory_size) for name, network in policy.networks.items()}
        self.runner, self.numbers = runner, numbers
        self.shown = SharedArrays(shown_arrays(shape.env_spec), shape.num_envs)
        self.answers = SharedArrays(answer_arrays(shape.env_spec, memory), shape.num_envs)

    def act(self) -> Tree:
        """The arrays of the step that stay on the device."""
        shown = self.shown.upload(self.runner.device)
        records = self.runner.decide(shown)
        self.answers.download(records)
        step = arrays_of(shown)
        for name, record in records.items():
            step[name] |= {k: x for k, x in record.items() if k not in ("action", "episode_start")}
        return step


class InferencePool(WorkerPool):
    """Its workers only step. While one half of them does, the policy acts for the other.

    It gives whole rollouts, each made by one version of the weights. Those that are requested ahead
    are collected by a thread, with a copy of the weights, while the learner learns.

    Args:
        pool: as for `WorkerPool`.
        seeds: of each worker's environments.
        steps: of each environment, per rollout.
        has_opponents: whether they may play some of the agents, with weights of earlier selves.
    """

    def __init__(
        self,
        *pool: Any,
        seeds: list[list[int]],
        steps: int,
        has_opponents: bool,
        noise_correlation: NoiseCorrelation,
        compile: bool,
    ) -> None:
        self._steps, self._has_opponents = steps, has_opponents
        self._seeds, self._correlation, self._compile = seeds, noise_correlation, compile
        self._thread, self._closing = ThreadPoolExecutor(1), False
        self._requested: deque[Future[Rollout]] = deque()
        self._builders: dict[str, TrajectoryBuilder] = {}
        super().__init__(*pool)

    def __post_init__(self) -> None:
        self._acting, spec = deepcopy(self.policy).requires_grad_(False), self.policy.env_spec
        if self._has_opponents:
            groups = {name: replace(own, takes_turns=True) for name, own in spec.groups.items()}
            spec = replace(spec, groups=groups)
        device = self._acting.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._halves: list[_Half] = []
        self._places: list[Place] = []
        middle = (self.count + 1) // 2
        for numbers in filter(None, (range(middle), range(middle, self.count))):
            ends = [0, *accumulate(len(self._seeds[number]) for number in numbers)]
            shape, seed = EnvShape(spec, ends[-1]), self._seeds[numbers[0]][0]
            runner = PolicyRunner(self._acting, shape, seed, False, compile=self._compile)
            self._halves.append(half := _Half(runner, shape, self._acting, numbers))
            self._places += [Place(half.shown, half.answers, slice(*x)) for x in pairwise(ends)]
        for arrays in self._pinned:
            arrays.pin()
        super().__post_init__()

    def start_options(self, number: int) -> dict[str, Any]:
        return {"place": self._places[number]}

    def apply(self, call: Any) -> None:
        # In its turn, so that it does not reach a rollout which was requested before it.
        self._thread.submit(super().apply, call)

    def collect(self, version: int, max_lag: int, freely: bool = False) -> list[tuple[int, Any]]:
        weights = {name: each.clone() for name, each in self.policy.state_dict().items()}
        # torch's compiler and CUDA graphs do not bear a second thread.
        if self._compile:
            self._thread.submit(lambda: None).result()
            return [(0, self._rollout(weights, version))]
        while len(self._requested) <= max_lag:
            self._requested.append(self._thread.submit(self._rollout_beside, weights, version))
        return [(0, self._requested.popleft().result())]

    def map(self, job: Job, policy: Policy, shares: Sequence[tuple]) -> list[Any]:
        for rollout in self._requested:
            rollout.result()
        return super().map(job, policy, shares)

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown(cancel_futures=True)
        for worker in self._workers:
            # One that waits for actions then gives up its rollout.
            _process(worker).line.close()
        super().close()
        for arrays in self._pinned:
            arrays.unpin()

    @property
    def busy(self) -> int:
        return self.count * (not all(rollout.done() for rollout in self._requested))

    @property
    def _pinned(self) -> list[SharedArrays]:
        halves = self._halves if self._acting.device.type == "cuda" else []
        return [arrays for half in halves for arrays in (half.shown, half.answers)]

    def _rollout_beside(self, weights: dict[str, Tensor], version: int) -> Rollout:
        """On a stream of its own, or every step would wait for what the learner has queued."""
        if self._stream is None:
            return self._rollout(weights, version)
        learners = torch.cuda.current_stream(self._acting.device)
        self._stream.wait_stream(learners)
        with torch.cuda.stream(self._stream):
            rollout = self._rollout(weights, version)
        learners.wait_stream(self._stream)
        for tensor in tensors_in([[x.steps, x.global_obs] for x in rollout.groups.values()]):
            if not tensor.is_cpu:
                # Or its memory could be written to here while the learner still reads it.
                tensor.record_stream(learners)
        return rollout

    @torch.no_grad()
    def _rollout(self, weights: dict[str, Tensor], version: int) -> Rollout:
        """If a worker fails, all the others' steps are dropped too, and they collect anew."""
        self._acting.load_state_dict(weights)
        for half in self._halves:
            half.runner.noise_correlation = self._correlation.after(version)
        theirs = self._share(self._acting) if self._has_opponents else None
        dropped: list[Steps] = []
        while True:
            for worker in self._workers:
                worker.request_rollouts(1, theirs, version)
            arrays, serving = self._serve()
            done = [worker for worker in serving if worker.settles(worker.requests[0])]
            parts = [worker.result(worker.requests.popleft()) for worker in done]
            if len(parts) == self.count:
                return self._packed(arrays, parts, dropped, version)
            dropped += parts

    def _serve(self) -> tuple[Tree, list[Supervisor]]:
        """The rollout's arrays, and the workers that have not been replaced in the middle of it."""
        serving, steps = list(self._workers), [list[Tree]() for _ in self._halves]
        for step in range(self._steps):
            for half, taken in zip(self._halves, steps, strict=True):
                for worker in [each for each in serving if each.number in half.numbers]:
                    while not self._hears(worker):
                        # Its successor starts the rollout again, which at first is no loss.
                        if step:
                            serving.remove(worker)
                            break
                taken.append(half.act())
                for worker in [each for each in serving if each.number in half.numbers]:
                    _process(worker).wake()
        return map_tensors(lambda *halves: torch.cat(halves), *map(stacked, steps)), serving

    def _hears(self, worker: Supervisor) -> bool:
        """Wait until it asks for actions; or return False once it has been replaced."""
        line = _process(worker).line
        try:
            while not line.poll(_SECONDS_BETWEEN_LOOKS):
                if self._closing:
                    raise WorkersLost("The run has ended.")
                if not worker.outlasts(_SECONDS_BETWEEN_LOOKS):
                    return False
            line.recv_bytes()
        except (EOFError, OSError):
            return worker.settles(worker.requests[0])
        if self._closing:
            raise WorkersLost("The run has ended.")
        return True

    def _packed(
        self, whole: Tree, parts: list[Steps], dropped: list[Steps], version: int
    ) -> Rollout:
        device = self._acting.device
        flags, last = (_joined([getattr(x, key) for x in parts]) for key in ("flags", "last"))
        closes = torch.from_numpy(np.concatenate([part.closes for part in parts]))
        places, last = move((closes.flatten().nonzero()[:, 0], last), device)

        def spread(rows: Tensor, like: Tensor) -> Tensor:
            """The other steps' next observations are never read."""
            nothing = like.new_zeros(closes.numel(), *like.shape[2:])
            return nothing.index_copy_(0, places, rows.to(like.dtype)).view_as(like)

        update(flags["next"], map_tensors(spread, last, whole))
        update(flags, whole)
        spec = self._spec_of(flags)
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
        return Rollout(groups, join_episodes(episodes), steps.numel(), *times, restarted)

    def _spec_of(self, steps: Tree) -> EnvSpec:
        spec = self._acting.env_spec
        turns = {name: "active_mask" in steps[name] for name in spec.groups}
        groups = {name: replace(own, takes_turns=turns[name]) for name, own in spec.groups.items()}
        return replace(spec, groups=groups)


def _process(worker: Supervisor) -> WorkerProcess:
    return cast(WorkerProcess, worker.handle)


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    return torch.from_numpy(np.concatenate(parts))
