"""Train the SAC of Stable-Baselines3 or of SBX until it has a score, or its time is up.

python scripts/benchmarks/sb3_sac.py stable_baselines3|sbx ENV_ID SCORE SECONDS SEED

It prints its seconds of training, its steps and its last score. The settings are RL Baselines3
Zoo's for MuJoCo, which are the library's defaults with 10,000 random steps.
"""

import sys
import time
from importlib import import_module

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

EVERY_STEPS, EPISODES = 10_000, 3


class Referee(BaseCallback):
    """Evaluates with the clock stopped."""

    def __init__(self, env_id: str, mark: float, limit: float) -> None:
        super().__init__()
        self.seconds, self.score = 0.0, 0.0
        self._env, self._mark, self._limit = make_vec_env(env_id, EPISODES, 10**6), mark, limit

    def _on_training_start(self) -> None:
        self._began = time.perf_counter()

    def _on_step(self) -> bool:
        self.seconds = time.perf_counter() - self._began
        late = self.seconds > self._limit
        if late or not self.num_timesteps % EVERY_STEPS:
            self.score = float(evaluate_policy(self.model, self._env, EPISODES)[0])  # type: ignore[arg-type]
            self._began = time.perf_counter() - self.seconds
        return not late and self.score < self._mark


def main(library: str, env_id: str, mark: float, limit: float, seed: int) -> None:
    kind, referee = import_module(library).SAC, Referee(env_id, mark, limit)
    model = kind("MlpPolicy", env_id, learning_starts=10_000, seed=seed, device="cpu")
    model.learn(10**7, referee)
    print(referee.seconds, model.num_timesteps, referee.score)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5]))
