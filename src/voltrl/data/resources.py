"""Fitting an environment to the machine: what a trial of it shows, and how many workers it gets."""

import logging
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from voltrl.collectors.opponents import check_opponents
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.env_spec import EnvSpec
from voltrl.envs.making import (
    SingleInstance,
    allows_another,
    follow_learner,
    make_env,
    make_only_instance,
    makes_batches,
    trial_seeds,
)
from voltrl.settings import EnvSettings, GameSettings, SetupError
from voltrl.utils.devices import CPU

# With fewer environments, a worker spends its time on the fixed cost of a step.
_ENVS_PER_WORKER = 8
# The same limit for a worker that runs no network.
_ENVS_PER_STEPPER = 4
_log = logging.getLogger(__name__)


class Probe(NamedTuple):
    """What a trial environment has shown."""

    spec: EnvSpec
    single_instance: bool
    processes: int | None
    """The processes that `env.num_envs` takes, if each holds a fixed number of environments."""
    made_on: torch.device
    """The device of a new environment's tensors."""
    moved_to: torch.device
    """Their device after it has followed the learner, as it does in the learner's process."""


def probe(settings: EnvSettings, seed: int, workers: int | str, learner: torch.device) -> Probe:
    """Make a trial environment. A single instance stays open, since there may be no second."""
    # Ranks are not known yet, and nothing depends on this seed.
    seeds = trial_seeds(settings, seed, os.getpid())
    if (for_eval := settings.for_eval()) != settings:
        # Evaluation's environment is made too, so that its faults show before the first epoch.
        make_env(for_eval, seeds, learner).close()
    with ExitStack() as closing:
        if settings.single_instance and workers in ("auto", 0):
            env = make_only_instance(settings, seed, learner)
        else:
            env = make_env(settings, seeds, learner)
        closing.callback(env.close)
        unknown = makes_batches(settings) and not settings.single_instance
        if unknown and not allows_another(settings, env):
            closing.close()
            return probe(replace(settings, single_instance=True), seed, workers, learner)
        made_on = env.tensor_device
        if isinstance(settings, GameSettings):
            check_opponents(settings, env)
        follow_learner(settings, env, learner)
        _require_placed(settings, env, learner)
        # A trial of the size that was asked for says nothing of a fixed size.
        size = 1 if env.num_envs == len(seeds) and not settings.single_instance else env.num_envs
        processes = settings.num_envs // size
        # With one instance in each process, only evaluation would find that no second is allowed.
        untried = processes in (1, workers) and not unknown
        if single := settings.single_instance or (untried and not allows_another(settings, env)):
            SingleInstance(settings, env)
            closing.pop_all()
    fixed = processes if single or size > 1 else None
    return Probe(env.env_spec, single, fixed, made_on, env.tensor_device)


def required_workers(
    env: EnvSettings, found: Probe, asked: int | Literal["auto"], on_ray: bool
) -> int | None:
    """The number of workers that the user or the environment dictates, if either does."""
    if env.device == "learner" or found.made_on != CPU:
        if asked not in ("auto", 0) or on_ray:
            raise SetupError(
                "Environments on the learner's device are stepped by the learner. "
                "Set workers=0 backend=process, or env.device=cpu."
            )
        return 0
    if found.processes == 1 and found.single_instance:
        if asked not in ("auto", 0):
            _log.warning("Warning: workers=0 is used, since there can be only one %s.", env.id)
        return 0
    return (found.processes or None) if asked == "auto" else asked


def useful_workers(num_envs: int, most: int, only_step: bool = False) -> int:
    """As many workers as so many environments can keep busy, up to `most`."""
    return min(most, math.ceil(num_envs / (_ENVS_PER_STEPPER if only_step else _ENVS_PER_WORKER)))


def _require_placed(settings: EnvSettings, env: BatchedEnv, learner: torch.device) -> None:
    wanted = {"auto": env.tensor_device, "cpu": CPU, "learner": learner}[settings.device]
    if env.tensor_device != wanted:
        raise SetupError(
            f"{settings.id or settings.family} runs on {env.tensor_device}, and env.device="
            f"{settings.device} means {wanted}. Only a batched simulator of tensors can be told "
            "its device, by an argument `device`. Give it one, or set env.device=auto."
        )
