"""The seconds of training that voltrl and Stable-Baselines3 take to reach a task's mark."""

import io
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv
from lightning.pytorch import Callback, Trainer

import voltrl
from benchmarks.marks import STEPS, TASKS, ZOO

NEVER = math.inf
UNTUNED = {"tuned": "none", "accelerator": "cpu", "trainer.enable_progress_bar": False}
_EPISODES, _FIRST_SEED = 20, 10**6
_LEAST_GAP, _GROWTH = 2048, 1.15


class Referee:
    """Tests either library's greedy policy on the same episodes, with the clock stopped."""

    def __init__(self, name: str, make: Callable[[], gymnasium.Env], limit: float = NEVER) -> None:
        self.reached_at, self.seconds = NEVER, 0.0
        self._mark, self._limit = TASKS[name].mark, limit
        self._envs, self._due = copies(make), _LEAST_GAP

    def start(self) -> None:
        self._began = time.perf_counter()

    def is_over(self, steps: int, act: Callable[[Any], np.ndarray], last: bool = False) -> bool:
        self.seconds = time.perf_counter() - self._began
        last |= self.seconds > self._limit
        if steps >= self._due or last:
            self._due = max(steps + _LEAST_GAP, int(steps * _GROWTH))
            if mean_return(self._envs, act) >= self._mark:
                self.reached_at = self.seconds
            self._began = time.perf_counter() - self.seconds
        return self.reached_at < NEVER or last


def copies(make: Callable[[], gymnasium.Env]) -> SyncVectorEnv:
    return SyncVectorEnv([make] * _EPISODES)


def mean_return(envs: SyncVectorEnv, act: Callable[[Any], np.ndarray]) -> float:
    """Over one fixed episode in each copy."""
    observation, _ = envs.reset(seed=_FIRST_SEED)
    playing, returns = np.ones(_EPISODES, bool), np.zeros(_EPISODES)
    while playing.any():
        observation, reward, terminated, truncated, _ = envs.step(act(observation))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def with_voltrl(name: str, seed: int) -> float:
    env_id = TASKS[name].module + name
    referee = Referee(name, lambda: gymnasium.make(env_id))

    class Race(Callback):
        def on_train_start(self, *_: Any) -> None:
            referee.start()

        def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
            steps, policy = module.progress.env_steps, module.policy
            trainer.should_stop |= referee.is_over(
                steps, lambda seen: policy.predict(seen)[0], steps >= STEPS
            )

    settings = UNTUNED | {"eval.every_steps": STEPS, "eval.episodes": 1}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        options: dict[str, Any] = {"run_dir": folder, "callbacks": [Race()], "settings": settings}
        voltrl.train(env_id, "ppo", total_steps=STEPS, seed=seed, **options)
    return referee.reached_at


def zoo_ppo(name: str, seed: int) -> tuple[Any, int | None, Callable[[Any], np.ndarray]]:
    """SB3's PPO with the Zoo's settings, the steps of its schedules, and its greedy policy."""
    # Only here, since `gpu` runs without these.
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.utils import LinearSchedule
    from stable_baselines3.common.vec_env import VecNormalize

    settings = dict(ZOO[name])
    env: Any = make_vec_env(partial(_as_in_the_zoo, name), settings.pop("n_envs"), seed)
    if normalized := settings.pop("normalize"):
        env = VecNormalize(env, gamma=settings["gamma"])
    steps = settings.pop("linear_until", None)
    if steps:
        settings["learning_rate"] = LinearSchedule(settings["learning_rate"], 0, 1)
        settings["clip_range"] = LinearSchedule(0.2, 0, 1)
    model = PPO("MlpPolicy", env, seed=seed, device="cpu", **settings)

    def act(seen: np.ndarray) -> np.ndarray:
        return model.predict(env.normalize_obs(seen) if normalized else seen, deterministic=True)[0]

    return model, steps, act


def _as_in_the_zoo(name: str) -> gymnasium.Env:
    from minigrid.wrappers import FlatObsWrapper

    env = gymnasium.make(name)
    return FlatObsWrapper(env) if name.startswith("MiniGrid") else env


def with_sb3(name: str, seed: int, limit: float) -> tuple[float, bool]:
    """Its seconds, and whether it reached the mark in them."""
    from stable_baselines3.common.callbacks import BaseCallback

    referee = Referee(name, partial(_as_in_the_zoo, name), limit)
    model, steps, act = zoo_ppo(name, seed)

    class Race(BaseCallback):
        over = False

        def _on_training_start(self) -> None:
            referee.start()

        def _on_rollout_start(self) -> None:
            self.over = referee.is_over(self.num_timesteps, act)

        def _on_training_end(self) -> None:
            self.over = self.over or referee.is_over(self.num_timesteps, act, last=True)

        def _on_step(self) -> bool:
            return not self.over

    model.learn(steps or STEPS, Race())
    return referee.seconds, referee.reached_at < NEVER
