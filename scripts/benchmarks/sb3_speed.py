"""Print Stable-Baselines3's steps per second on the work that `benchmark.py` gives voltrl.

python scripts/benchmarks/sb3_speed.py pong|cartpole WARM_UP_ROLLOUTS TIMED_ROLLOUTS [sbx]
"""

import sys
import time
from importlib import import_module

import gymnasium
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

ENVS, STEPS = 8, 128


def main(task: str, warm_up: int, timed: int, library: str = "stable_baselines3") -> None:
    env: VecEnv
    if task == "pong":
        gymnasium.register_envs(import_module("ale_py"))
        policy, env = "CnnPolicy", VecFrameStack(make_atari_env("PongNoFrameskip-v4", ENVS), 4)
    else:
        policy, env = "MlpPolicy", make_vec_env("CartPole-v1", ENVS)
    ppo = import_module(library).PPO
    model = ppo(policy, env, n_steps=STEPS, n_epochs=4, batch_size=256, seed=0, device="cpu")
    model.learn(warm_up * ENVS * STEPS)
    began = time.perf_counter()
    model.learn(timed * ENVS * STEPS, reset_num_timesteps=False)
    print(timed * ENVS * STEPS / (time.perf_counter() - began))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
