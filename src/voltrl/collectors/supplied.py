"""Training through a TorchRL collector that the user supplies as `collector=`.

Learning is right only if a batch holds the policy's own decisions in consecutive steps of the
given environments. So the policy logs each of its calls, and every batch is compared with that log.

The function must return a single-process collector of exactly the environments and the policy that
it is given. Each worker calls it for its share, and `frames_per_batch` replaces `rollout.steps`.
Environments on a GPU need `use_buffers=False`. A population of perturbed policies takes none.

A `postproc` may add entries, and change the rewards under `("next", "agents", "reward")`. Random
frames, greedy actions, changed observations or actions, episodes that are cut short, and a
`total_frames` that runs out are refused.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from voltrl.collectors.direct import flags_of, inputs_of, stacked, update
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import GLOBAL_KEYS
from voltrl.policies.actor import Actor
from voltrl.settings import SetupError
from voltrl.utils.devices import CPU, move
from voltrl.utils.workarounds import raised_by_multi_collector

CollectorMaker = Callable[[EnvBase, TensorDictModuleBase], BaseCollector]
"""Takes the environments and the acting policy, and returns a collector of the two."""

_EXAMPLE = "collector=lambda env, policy: Collector(env, policy, frames_per_batch=1024)"
_NO_COPY = (
    "collector= copied the policy or sent it to another process, and a copy would act with stale "
    "weights. Use the policy that the function is given, in one process and without policy_device. "
    "For several processes, set workers=N on the DataModule, and each worker makes a collector."
)
_NO_OTHER_ENV = (
    "collector= must step the very environment that the function is given, since evaluation and "
    "the saved policy use that one. Give your own environment, with any transforms, to the "
    "DataModule. Leave out auto_register_policy_transforms and track_policy_version."
)
_NO_RANDOM_FRAMES = (
    "Random frames have no log-probabilities to learn from, so leave out init_random_frames. An "
    "off-policy algorithm has replay.warmup instead."
)


def require_collector_maker(given: object) -> None:
    """Refuse a value of `collector=` that is neither None nor a function."""
    if isinstance(given, BaseCollector):
        raise SetupError(
            "collector= takes a function, since the environments and the policy are made later: "
            f"{_EXAMPLE}. For a collector that is already made, use voltrl.CollectorDataModule."
        )
    if given is not None and not _takes_two_arguments(given):
        raise SetupError(
            f"collector= cannot be {given!r:.60}. Give a function of the environment and the "
            f"policy, as in {_EXAMPLE}."
        )


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind("env", "policy")
    except TypeError:
        return False
    return not isinstance(function, torch.nn.Module)


class LoggedActor(TensorDictModuleBase):
    """An `Actor` as a TensorDict module, which logs what it saw and decided."""

    def __init__(self, actor: Actor, env: BatchedEnv) -> None:
        super().__init__()
        self.policy, self._groups = actor.policy, list(env.env_spec.groups)
        self._act, self._shape = actor, env.batch_size
        # Behind a function, or the environment would become a submodule.
        self._episode_steps = lambda: env.steps_taken.clone()
        self.in_keys = [(name, "observation") for name in self._groups]
        self.out_keys = [(name, "action") for name in self._groups]
        self.calls = 0
        self.latest: Any = None
        """The latest step, into which the environment then writes its `next`."""
        self.log: list[tuple[Tree, Tensor]] | None = None
        """If it is a list, each call appends its step and the lengths of the episodes so far."""

    @torch.no_grad()
    def forward(self, step: Any) -> Any:
        if interaction_type() not in (None, InteractionType.RANDOM) and self.log is not None:
            raise SetupError(
                f"collector= asks for {interaction_type()} actions, and training needs sampled "
                "ones. Leave out exploration_type."
            )
        if step.shape != self._shape or (self._groups[0], "reset_rnn") not in step:
            raise SetupError(_NO_OTHER_ENV)
        self.calls += 1
        self.latest = self._act(step)
        if self.log is not None:
            entries = step.select(*self._groups, *GLOBAL_KEYS, strict=False).clone().to_dict()
            self.log.append((entries, self._episode_steps()))
        return step

    def __getstate__(self) -> NoReturn:
        raise SetupError(_NO_COPY)


class SuppliedCollector:
    """Gives the batches of the user's collector in the form that `DirectCollector.rollout` has."""

    def __init__(self, make: CollectorMaker, env: BatchedEnv, actor: Actor) -> None:
        require_collector_maker(make)
        self._make, self._env, self._actor = make, env, actor
        self._module = LoggedActor(actor, env)
        self._start()

    @property
    def frames(self) -> int:
        """The environment steps for which the policy has acted, at anyone's request."""
        return self._module.calls * self._env.num_envs

    def rollout(self) -> Any:
        episode_steps = self._env.steps_taken.clone()
        log = self._module.log = []
        try:
            batch = next(self._batches)
        except StopIteration:
            raise SetupError(
                f"collector= ran out after {self.frames:,} frames, before the end of training. "
                "Leave out total_frames, since the run's budget decides when to stop."
            ) from None
        finally:
            self._module.log = None
        self._require_shape(batch)
        if len(log) != self.steps:
            raise SetupError(
                f"collector= gave {self.steps} steps, for which it called the policy {len(log)} "
                f"times. Let the policy that the function is given choose every action, once. "
                f"{_NO_RANDOM_FRAMES}"
            )
        flags = [("next", name, "blind") for name in self._env.env_spec.groups]
        if any(key in self._module.latest and key not in batch for key in flags):
            raise SetupError(
                "collector= dropped the environment's `blind` flags, which its specs do not list. "
                "Set may_be_blind = True in the environment's class."
            )
        rollout = batch.exclude("collector").to_dict()
        update(rollout, move(flags_of(rollout), CPU))
        decisions, lengths = (stacked(column) for column in zip(*log, strict=True))
        _require_same(decisions, rollout, "the policy saw or chose")
        self._require_consecutive(rollout, episode_steps, lengths)
        return self._env.as_tensordict(rollout, self.steps)

    def reset(self) -> None:
        if hasattr(self.collector, "reset"):
            self.collector.reset()
        else:
            self.collector.shutdown(close_env=False)
            self._start()

    def shutdown(self) -> None:
        self.collector.shutdown()
        self._env.close()

    def _start(self) -> None:
        # TorchRL calls the policy once to see what it writes, which must leave no trace.
        actors = [x for x in (self._actor, self._actor.teacher) if isinstance(x, Actor)]
        states = [actor.state_dict() for actor in actors]
        collector = self._made()
        for actor, state in zip(actors, states, strict=True):
            actor.load_state_dict(state)
        self._module.calls = 0
        if not isinstance(collector, BaseCollector):
            raise SetupError(
                f"collector= returned a {type(collector).__name__}. Return a TorchRL collector, "
                f"as in {_EXAMPLE}."
            )
        try:
            self.steps = self._steps_per_batch(collector)
        except SetupError:
            collector.shutdown()
            raise
        self.collector, self._batches = collector, iter(collector)

    def _made(self) -> Any:
        with warnings.catch_warnings():
            # TorchRL advises an InitTracker for every module. The actor reads `reset_rnn` instead.
            warnings.filterwarnings("ignore", r".*required by the policy \(InitTracker\)")
            try:
                return self._make(self._env, self._module)
            except Exception as error:
                if raised_by_multi_collector(error):
                    raise SetupError(_NO_COPY) from error
                raise

    def _steps_per_batch(self, collector: Any) -> int:
        """The length of a rollout. Settings that are known to spoil training are refused here."""
        if hasattr(collector, "num_workers"):
            raise SetupError(_NO_COPY)
        if (getattr(collector, "max_frames_per_traj", None) or 0) > 0:
            raise SetupError(
                "collector= would cut episodes short in training, but not in evaluation. Leave out "
                "max_frames_per_traj, and set env.max_episode_steps."
            )
        if getattr(collector, "env", self._env) is not self._env:
            raise SetupError(_NO_OTHER_ENV)
        if self._env.tensor_device != CPU and getattr(collector, "_use_buffers", False):
            raise SetupError(
                "collector= would copy steps from the environments' device into buffers on the "
                "CPU. Give it use_buffers=False."
            )
        if getattr(collector, "init_random_frames", None):
            raise SetupError(f"collector= takes random actions at first. {_NO_RANDOM_FRAMES}")
        # TorchRL's single collector overwrites `frames_per_batch` with the steps of each env.
        names = ("requested_frames_per_batch", "frames_per_batch")
        frames = next((getattr(collector, name) for name in names if hasattr(collector, name)), 0)
        if frames < 1:
            raise SetupError("collector= made a collector with no frames_per_batch. Give it one.")
        return -(-frames // self._env.num_envs)

    def _require_shape(self, batch: Any) -> None:
        shape = [self._env.num_envs, self.steps]
        found = list(batch.shape) if isinstance(batch, TensorDictBase) else batch
        if not isinstance(batch, TensorDictBase) or found != shape or "next" not in batch:
            raise SetupError(
                f"collector= gave {found!r:.60}, and training needs a TensorDict [envs, steps] = "
                f"{shape} with `next`. Leave out split_trajs, trajs_per_batch, replay_buffer and "
                "any postproc that reshapes."
            )

    def _require_consecutive(self, rollout: Tree, before: Tensor, lengths: Tensor) -> None:
        """Refuse a batch whose endings and next observations are not the environments' own.

        Args:
            before: [envs], the lengths of the episodes when the batch was requested.
            lengths: [envs, steps], their lengths at each call of the policy.
        """
        done = rollout["next"]["done"]
        after = lengths + rollout["next"].get("repeats", 1)
        expected = torch.cat([before[:, None], after * ~done], 1)
        if not torch.equal(expected, torch.cat([lengths, self._env.steps_taken[:, None]], 1)):
            raise SetupError(
                "collector= cuts episodes short, or steps another environment than the one that "
                "the function is given. Leave out reset_at_each_iter, and leave `done` as it is. "
                "For a time limit, set env.max_episode_steps."
            )
        # After a restart, all the environments are observed again.
        unbroken = (~done[:, :-1].any(0)).nonzero()[:, 0]
        following, outcomes = (
            _columns(inputs_of(steps), index)
            for steps, index in ((rollout, unbroken + 1), (rollout["next"], unbroken))
        )
        _require_same(following, outcomes, "the environment gave", ("next",))


def _columns(steps: Any, index: Tensor) -> Any:
    if isinstance(steps, dict):
        return {key: _columns(part, index) for key, part in steps.items()}
    return steps.index_select(1, index.to(steps.device))


def _require_same(truth: Any, given: Any, source: str, path: tuple[str, ...] = ()) -> None:
    """Refuse a batch in which any tensor of `truth` is missing or has other values."""
    if isinstance(truth, dict):
        for key, part in truth.items():
            entry = given.get(key) if isinstance(given, dict) else None
            _require_same(part, entry, source, (*path, key))
    elif not (
        isinstance(given, Tensor)
        and given.shape == truth.shape
        and ((given.to(truth.device) == truth) | truth.isnan()).all()
    ):
        raise SetupError(
            f"In a batch from collector=, {'.'.join(path)} is not what {source}, so learning from "
            "it would be wrong. A postproc may change rewards and add entries. Leave out "
            "compact_obs, and any module or postproc that changes observations or actions."
        )
