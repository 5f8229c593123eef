"""Finding out what an environment is like, by making one before training does."""

import os
from contextlib import ExitStack
from typing import NamedTuple

from voltrl.collectors.opponents import check_opponents
from voltrl.envs.env_spec import EnvSpec
from voltrl.envs.instances import SingleInstance
from voltrl.envs.making import allows_another, make_env
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.settings import EnvSettings, GameSettings
from voltrl.settings.objects import code_digest, innermost


class Probe(NamedTuple):
    spec: EnvSpec
    code: str
    """A digest that changes when the user edits the environment's class."""
    single_instance: bool
    processes: int | None
    """How many it takes to hold `env.num_envs`, if the number in each is fixed."""


def probe(settings: EnvSettings, seed: int, workers: int | str) -> Probe:
    """A single instance is kept open, since it may not be possible to make it again."""
    # Ranks are not known yet, and nothing depends on this seed.
    seeds = env_seeds(seed, Purpose.PROBE, os.getpid(), 1)
    if (for_eval := settings.for_eval()) != settings:
        # So that a fault in evaluation's data shows now, and not after an epoch.
        make_env(for_eval, seeds).close()
    with ExitStack() as closing:
        closing.callback((env := make_env(settings, seeds)).close)
        if isinstance(settings, GameSettings):
            check_opponents(settings, env)
        code, processes = (
            code_digest(type(innermost(env.simulators()[0]))),
            settings.num_envs // env.num_envs,
        )
        # With one in each process, evaluation would be the first to ask for a second.
        untried = processes in (1, workers)
        if single := settings.single_instance or (untried and not allows_another(settings, env)):
            SingleInstance(settings, env)
            closing.pop_all()
    return Probe(env.env_spec, code, single, processes if single or env.num_envs > 1 else None)
