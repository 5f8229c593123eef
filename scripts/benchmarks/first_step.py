"""An environment that notes when it is first stepped."""

import time
from pathlib import Path
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv


class Stamping(CartPoleEnv):
    def __init__(self, file: str) -> None:
        super().__init__()
        self._file = Path(file)

    def step(self, action: Any) -> Any:
        if not self._file.exists():
            self._file.write_text(str(time.time()))
        return super().step(action)
