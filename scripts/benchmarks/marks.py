"""The tasks that PPO's defaults are held to, and how Stable-Baselines3 is set up for them."""

from typing import Any, NamedTuple

STEPS = 500_000


class Task(NamedTuple):
    mark: float
    """The mean return of a greedy policy that has learned it."""
    episodes: int = 100
    """In the final evaluation."""
    module: str = ""
    """What registers its id."""


TASKS = {
    "CartPole-v1": Task(475, 30),
    "Acrobot-v1": Task(-100),
    "Pendulum-v1": Task(-200),
    "MountainCarContinuous-v0": Task(90, 30),
    "FrozenLake-v1": Task(0.7, 2000),
    "Taxi-v4": Task(7, 1000),
    "LunarLander-v3": Task(200, 50),
    "InvertedDoublePendulum-v5": Task(9100),
    "Reacher-v5": Task(-6),
    "Hopper-v5": Task(2500, 20),
    "MiniGrid-DoorKey-5x5-v0": Task(0.9, module="minigrid:"),
}

# PPO's settings in RL Baselines3 Zoo 2.9.2. Those for MuJoCo were tuned on earlier versions.
# Hopper is left out, since the Zoo trains it for longer than `STEPS`.
_NAMES = ("n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda")
_VALUES = {
    "CartPole-v1": (8, 32, 256, 20, 1e-3, 0.98, 0.8),
    "Acrobot-v1": (16, 256, 64, 4, 3e-4, 0.99, 0.94),
    "Pendulum-v1": (4, 1024, 64, 10, 1e-3, 0.9, 0.95),
    "MountainCarContinuous-v0": (1, 8, 256, 10, 7.77e-5, 0.9999, 0.9),
    "LunarLander-v3": (16, 1024, 64, 4, 3e-4, 0.999, 0.98),
    "InvertedDoublePendulum-v5": (1, 128, 512, 10, 1.55454e-4, 0.98, 0.8),
    "Reacher-v5": (1, 512, 32, 5, 1.04019e-4, 0.9, 1.0),
    "MiniGrid-DoorKey-5x5-v0": (8, 128, 64, 10, 2.5e-4, 0.99, 0.95),
    "Walker2d-v5": (1, 512, 32, 20, 5.05041e-5, 0.99, 0.95),
    "Ant-v5": (1, 2048, 64, 10, 3e-4, 0.99, 0.95),
    "Swimmer-v5": (4, 1024, 256, 10, 6e-4, 0.9999, 0.98),
    "BipedalWalker-v3": (32, 2048, 64, 10, 3e-4, 0.999, 0.95),
    "LunarLanderContinuous-v3": (16, 1024, 64, 4, 3e-4, 0.999, 0.98),
    "MountainCar-v0": (16, 16, 64, 4, 3e-4, 0.99, 0.98),
}
_OTHERS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"normalize": False, "linear_until": 100_000},
    "Pendulum-v1": {"normalize": False, "use_sde": True, "sde_sample_freq": 4},
    "MountainCarContinuous-v0": {
        "ent_coef": 0.00429,
        "clip_range": 0.1,
        "max_grad_norm": 5,
        "vf_coef": 0.19,
        "use_sde": True,
        "policy_kwargs": {"log_std_init": -3.29, "ortho_init": False},
    },
    "LunarLander-v3": {"normalize": False, "ent_coef": 0.01},
    "InvertedDoublePendulum-v5": {"ent_coef": 1.05057e-6, "clip_range": 0.4, "vf_coef": 0.695929},
    "Reacher-v5": {
        "ent_coef": 7.52585e-8,
        "clip_range": 0.3,
        "max_grad_norm": 0.9,
        "vf_coef": 0.950368,
    },
    "Walker2d-v5": {
        "ent_coef": 0.000585045,
        "clip_range": 0.1,
        "max_grad_norm": 1,
        "vf_coef": 0.871923,
    },
    "BipedalWalker-v3": {"clip_range": 0.18},
    "LunarLanderContinuous-v3": {"normalize": False, "ent_coef": 0.01},
}
ZOO: dict[str, dict[str, Any]] = {
    name: dict(zip(_NAMES, values, strict=True)) | {"normalize": True} | _OTHERS.get(name, {})
    for name, values in _VALUES.items()
}
