"""Every place where voltrl relies on a library's internals, because the library has no other way.

Each names the version that needs it. A library is imported only when its workaround is used.
"""

import inspect
import os
import traceback
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def hydras_help_unchecked() -> Iterator[None]:
    """Let Hydra 1.3 build its argument parser.

    From Python 3.14, argparse checks each help text, and one of Hydra's is not a string.
    """
    if not hasattr(ArgumentParser, "_check_help"):
        yield
        return
    with _replaced(ArgumentParser, "_check_help", lambda *_: None):
        yield


@contextmanager
def lightning_rank(rank: int) -> Iterator[None]:
    """Make `rank_zero_only` take this process for that rank.

    Lightning 2.6 reads the rank from SLURM's task number when it is imported. A task that trains
    alone would then write no files unless it were task 0.
    """
    from lightning.pytorch.utilities import rank_zero_only

    with _replaced(rank_zero_only, "rank", rank):
        yield


def release_callbacks(callbacks: list[Any]) -> None:
    """Cut the link from each callback to the model, after `fit`.

    Lightning 2.6 gives a callback the model's `log` methods and never takes them back. A callback
    that the program keeps would then keep the model and its replay buffers in memory.
    """
    for callback in callbacks:
        for name in ("log", "log_dict"):
            vars(callback).pop(name, None)


def run_validation_now(trainer: Any) -> None:
    """Run the validation loop in the middle of `fit`, such as just after resuming.

    Lightning 2.6 skips the validation that a checkpoint was saved just ahead of.
    """
    trainer.validating, loop = True, trainer.fit_loop.epoch_loop.val_loop
    loop.run()
    # Without a reset, the resumed epoch would take this validation for its own, and never end.
    loop.reset()
    trainer.training = True


@contextmanager
def ray_on_loopback() -> Iterator[None]:
    """Start Ray inside this, so that it listens only on loopback and contacts no other host.

    Ray 2.61 reads its loopback switch once, on import. Even with the dashboard and the usage
    statistics off, it starts a process that queries three clouds' metadata services, and it has no
    setting against that.
    """
    from ray._private import node, ray_constants

    def no_api_server(self: Any, **_: Any) -> None:
        self._webui_url = ""

    with (
        environment_variables(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
        _replaced(node.Node, "start_api_server", no_api_server),
    ):
        yield


@contextmanager
def vmas_random_stream(state: list[Any]) -> Iterator[None]:
    """Make VMAS draw from this random state, which is updated in place. An empty one takes VMAS's.

    VMAS 1.5 keeps one state for the whole process, so an evaluation would reseed training.
    """
    from vmas.simulator.environment import Environment

    Environment.vmas_random_state[:] = state or Environment.vmas_random_state
    yield
    state[:] = Environment.vmas_random_state


def swap_time_limit(wrapper: Any, limit: int) -> int:
    """Give a `TimeLimit` wrapper this limit, and return its old one.

    Gymnasium 1.4 takes the limit only when the wrapper is made.
    """
    before, wrapper._max_episode_steps = wrapper._max_episode_steps, limit
    return before


def count_optimizer_step(trainer: Any) -> None:
    """Add to `trainer.global_step`, for a step that did not go through Lightning's optimiser.

    Lightning 2.6 counts only in that optimiser's `step`, which is slow beside a fused step.
    """
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def has_module_hooks(module: Any) -> bool:
    """Whether a hook waits for a forward or a backward pass through any part of this module.

    torch 2.14 can add and remove hooks, and has no public way to list them.
    """
    return any(
        x._forward_hooks or x._forward_pre_hooks or x._backward_hooks or x._backward_pre_hooks
        for x in module.modules()
    )


def has_gradient_hooks(optimizer: Any) -> bool:
    """Whether a hook waits for this optimiser's step, or for the gradient of one of its weights.

    torch 2.14 cannot list these either.
    """
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    on_weights = any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights)
    on_step = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(on_weights or on_step)


def reset_without_waiting(env: Any, step: Any) -> Any:
    """Reset the flagged copies of a TorchRL environment. The caller must merge the result.

    TorchRL 0.15's `reset` reads the flags six times, and each time the host waits for the device.
    """
    return env._reset(step)


def calling_env() -> Any:
    """The TorchRL environment whose rollout or collector is on the call stack, or None.

    TorchRL 0.15 tells a policy nothing about its environment. Guessing is not safe, since a one-hot
    environment silently takes any index for action 0.
    """
    from torchrl.collectors import BaseCollector
    from torchrl.envs import EnvBase

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("torchrl."):
            caller = frame.f_locals.get("self")
            caller = getattr(caller, "env", None) if isinstance(caller, BaseCollector) else caller
            if isinstance(caller, EnvBase):
                return caller
    return None


def raised_by_multi_collector(error: Exception) -> bool:
    """Whether the error comes from making a TorchRL collector with workers.

    In TorchRL 0.15 that may fail in many ways, and none of the errors names the workers.
    """
    from torchrl.collectors import MultiCollector

    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(isinstance(frame.f_locals.get("self"), MultiCollector) for frame in frames)


@contextmanager
def environment_variables(**values: str) -> Iterator[None]:
    """Set these variables for a library that takes an option in no other form."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
