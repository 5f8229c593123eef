"""Train Stable-Baselines3's PPO on an Atari game for a while, and print its score and steps.

python scripts/benchmarks/sb3_score.py GAME SECONDS SEED EPISODES

The settings are the ones that RL Baselines3 Zoo publishes for Atari.
"""

import sys
import time

import ale_py
import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

ENVS, SCHEDULED_STEPS = 8, 10_000_000


class Deadline(BaseCallback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._at = time.monotonic() + seconds

    def _on_step(self) -> bool:
        return time.monotonic() < self._at


def games(name: str, seed: int) -> VecEnv:
    return VecFrameStack(make_atari_env(f"{name.title()}NoFrameskip-v4", ENVS, seed), 4)


def main(game: str, seconds: int, seed: int, episodes: int) -> None:
    deadline = Deadline(seconds)
    gymnasium.register_envs(ale_py)
    model = PPO(
        "CnnPolicy",
        games(game, seed),
        learning_rate=LinearSchedule(2.5e-4, 0, 1),
        clip_range=LinearSchedule(0.1, 0, 1),
        n_steps=128,
        n_epochs=4,
        batch_size=256,
        ent_coef=0.01,
        seed=seed,
        device="cpu",
    )
    model.learn(SCHEDULED_STEPS, deadline)
    # It counts whole games and raw points, which the Monitor inside the Atari wrappers reports.
    score, _ = evaluate_policy(model, games(game, seed + 1000), episodes, deterministic=False)
    print(score, model.num_timesteps)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
