"""What stands in for the environment of a run that has none."""

from collections.abc import Sequence
from typing import Any, NoReturn

from voltrl.envs.contract import BatchedEnv
from voltrl.settings import SetupError


class NoEnv(BatchedEnv):
    @classmethod
    def from_settings(cls, settings: Any, seeds: Sequence[int]) -> NoReturn:
        raise SetupError(
            "This needs an environment, and the run has none. Name one, as in env=gym env.id=ID, "
            "or in Python as the argument env."
        )
