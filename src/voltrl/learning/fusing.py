"""Whether a run fuses its gradient steps, and how much of each step can be fused.

`auto` begins after 1,000 gradient steps, if at least 20,000 more lie ahead; a run that may stop
early begins after 80,000. It never fuses without a compiler, on a GPU, or with a memory, a CNN or a
width of 256 or more. Raising a budget can move that point, and so change the rounding.

Under `optimize(loss)`, only clipping and the optimiser are fused. Under DDP, `16-mixed`, a user's
optimiser or a hook on gradients, only the loss and the backward pass are, so that every hook is
called and counts. Without such hooks, each `grad` is set once for each rollout, before
`on_train_batch_end`. Steps are eager while a module has a forward or a backward hook, or if the
cache cannot be used.
"""

import logging
import math
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from voltrl.learning.fused_step import CannotFuse, FusedStep
from voltrl.learning.kernels import has_compiler
from voltrl.learning.optimizer_step import OptimizerStep, can_fuse
from voltrl.settings import SetupError
from voltrl.utils.workarounds import count_optimizer_step, has_gradient_hooks, has_module_hooks

# Fusing saves more in this many gradient steps than compiling takes. Both grow with the number of
# operations in a step, and both follow the machine's speed.
_STEPS_TO_REPAY = 20_000
# The gradient steps that show how many a run will take. Most runs that are only tried end sooner.
_FEWEST_EAGER_STEPS = 1000
_MOST_RENEWALS = 3
_HOOKS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_zero_grad",
    "on_before_optimizer_step",
)
_log = logging.getLogger(__name__)


class Fusing:
    """Decides from the run's counts alone, so that no clock or cache changes a run's rounding."""

    def __init__(self) -> None:
        self.decision: bool | None = None
        """True once `compile=auto` has begun to fuse, and False once the run has given up."""
        self._step: FusedStep | None = None
        self._form: Any = None
        """What the step was made for."""
        self._checked_at: int | None = None
        self._is_possible = self._is_on = False
        self._renewals = 0

    def begin(self, algorithm: Any) -> None:
        """Called as training starts. Until then, and after `end`, every step is eager."""
        self._is_possible = algorithm.device.type != "cpu" or has_compiler()
        self._step, self._checked_at, self._renewals = None, None, 0
        if algorithm.compiles is True and not self._is_possible:
            raise SetupError(
                "compile=true needs a C++ compiler, and there is none. Install g++, or name one in "
                "the variable CXX, or set compile=auto."
            )
        if algorithm.compiles is True and self.decision is False:
            algorithm.warn_once("this run has given up fusing its gradient steps, and stays eager.")

    def end(self) -> None:
        """Drop the compiled code, which can be neither copied nor pickled."""
        self._step, self._is_possible = None, False

    def step_for(self, algorithm: Any) -> FusedStep | None:
        """The fused step for the present update, or None if that is eager."""
        if self._checked_at != algorithm.progress.env_steps:
            self._checked_at = algorithm.progress.env_steps
            self._is_on = self._is_wanted(algorithm)
            if self._is_on:
                self._renew(algorithm)
        return self._step if self._is_on else None

    def give_up(self, algorithm: Any, error: CannotFuse) -> None:
        self.decision = False
        self.end()
        reason = str(error).strip().partition("\n")[0]
        algorithm.warn_once(f"gradient steps are not fused, so they take longer. {reason}")
        _log.debug("Fusing failed.", exc_info=error)

    def _is_wanted(self, algorithm: Any) -> bool:
        # A traced loss would not notice a hook that is added later.
        if not self._is_possible or self.decision is False or has_module_hooks(algorithm):
            return False
        if algorithm.compiles != "auto":
            return algorithm.compiles
        # Fusing has not been measured on a GPU, so there it must be asked for.
        if algorithm.device.type != "cpu":
            return False
        if self.decision is None and _repays(algorithm):
            self.decision = True
        return bool(self.decision)

    def _renew(self, algorithm: Any) -> None:
        """Keep the step, unless a callback has changed the optimiser or added a hook."""
        trainer, moving = algorithm.trainer, None
        optimizer = trainer.optimizers[0]
        if can_fuse(optimizer) and not _needs_gradients(algorithm):
            limit = algorithm.algo.max_grad_norm or math.inf
            moving = OptimizerStep(optimizer, algorithm.clip_groups, limit)
        weights = moving.weights if moving else [*algorithm.parameters()]
        form = ([*map(id, weights)], moving and moving.constants)

        def after_step(norm: Tensor) -> None:
            algorithm.record(grad_norm=norm)
            count_optimizer_step(trainer)

        if self._step is not None and form == self._form:
            self._step.optimizer = moving
        elif self._renewals == _MOST_RENEWALS:
            self.give_up(algorithm, CannotFuse("The optimiser's settings keep changing."))
        else:
            self._step, self._form = FusedStep(weights, moving, after_step), form
            self._renewals += 1


def _repays(algorithm: Any) -> bool:
    """Whether the rest of the run will save more time than compiling from a cold cache takes."""
    trainer, taken, done = algorithm.trainer, algorithm.global_step, algorithm.progress.env_steps
    # Large networks spend their time on arithmetic, and an unrolled memory compiles for minutes.
    if algorithm.policy.is_large or algorithm.policy_settings.recurrent != "none":
        return False
    has_limit = trainer.max_steps != -1 or trainer.max_epochs not in (None, -1)
    has_limit |= any(isinstance(each, EarlyStopping | Timer) for each in trainer.callbacks)
    may_stop_early = algorithm.may_stop_early or has_limit or algorithm.total_steps is None
    # A run of unknown length waits until compiling is a small part of what it has taken.
    if taken < (4 * _STEPS_TO_REPAY if may_stop_early else _FEWEST_EAGER_STEPS):
        return False
    left = (algorithm.total_steps or math.inf) - done
    return left * algorithm.gradient_steps_per_env_step >= _STEPS_TO_REPAY


def _needs_gradients(algorithm: Any) -> bool:
    """Whether anything must come between the backward pass and the optimiser's step."""
    trainer = algorithm.trainer
    if trainer.world_size > 1 or getattr(trainer.precision_plugin, "scaler", None):
        return True
    methods = (
        getattr(algorithm, name) for name in (*_HOOKS, "optimize", "backward", "manual_backward")
    )
    if any(not x.__module__.startswith(("voltrl.learning.", "lightning.")) for x in methods):
        return True
    hooked = (is_overridden(name, each, Callback) for each in trainer.callbacks for name in _HOOKS)
    return any(hooked) or has_gradient_hooks(trainer.optimizers[0])
