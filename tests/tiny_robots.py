"""Stand-ins with the interfaces of ManiSkill 3.0.1, mjlab 1.6.1 and Isaac Lab 3.0.0."""

import math
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv

EVENTS = []
"""What the libraries have been asked to do, in order."""


class Reach(gymnasium.Env):
    """ManiSkill's rules: no reset of its own, and an ending at success, until which it pays well.

    An action above 0.5 succeeds and pays 1. Any other pays up to 0.8, the more the nearer it is.
    """

    single_observation_space, single_action_space = Box(0, 9, (1,)), Box(-1, 1, (1,))
    observation_space, action_space = single_observation_space, single_action_space

    def __init__(self, num_envs=1, obs_mode=None, sim_backend="auto", render_backend="gpu"):
        EVENTS.append(("made", num_envs, sim_backend))
        self.num_envs, self.elapsed = num_envs, torch.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        self.elapsed[(options or {}).get("env_idx", slice(None))] = 0
        return self.elapsed[:, None].clone(), {"success": self.elapsed < 0}

    def step(self, action):
        self.elapsed += 1
        success = action[:, 0] > 0.5
        reward = torch.where(success, 1, 0.8 * (action[:, 0] + 1) / 1.5)
        seen = self.elapsed[:, None].clone()
        return seen, reward, success.clone(), self.elapsed >= 8, {"success": success}


class ManiSkillVectorEnv(VectorEnv):
    def __init__(self, env, ignore_terminations=False, record_metrics=False):
        self._env, self.ignore_terminations = env, ignore_terminations
        self.num_envs, self.metadata = (
            env.unwrapped.num_envs,
            {"autoreset_mode": AutoresetMode.SAME_STEP},
        )
        self.single_observation_space = env.unwrapped.single_observation_space
        self.single_action_space = env.unwrapped.single_action_space

    @property
    def unwrapped(self):
        return self._env.unwrapped

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        seen, reward, terminated, truncated, infos = self._env.step(actions)
        terminated = terminated & (not self.ignore_terminations)
        if (done := terminated | truncated).any():
            last = {"final_observation": seen, "final_info": infos, "_final_info": done}
            seen, infos = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            infos |= last
        return seen, reward, terminated, truncated, infos


@dataclass
class Cfg:
    scene: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(num_envs=4))
    rewards: dict = field(default_factory=lambda: {"push": SimpleNamespace(weight=1.0, func="a:b")})
    seed: int | None = None
    is_finite_horizon: bool = False
    auto_reset: bool = True
    compute_final_obs: bool = False


class _Managed:
    """Shows each episode's steps, and pays for pushing. Environment n is timed out after 3 + n."""

    is_vector_env, group = True, "policy"

    def __init__(self, cfg, **_):
        EVENTS.append(("made", cfg.scene.num_envs))
        self.cfg, self.num_envs, self.extras = cfg, cfg.scene.num_envs, {}
        self.seen, self.common_step_counter = torch.zeros(self.num_envs, 1), 0

    def reset(self, *, seed=None, env_ids=slice(None), options=None):
        self.extras["log"] = {"Episode_Reward/push": self.seen[env_ids].mean(), "resets": 7}
        self.seen[env_ids] = 0
        return {self.group: self.seen, "critic": self.seen}, self.extras

    def step(self, action):
        self.seen += 1
        self.common_step_counter += 1
        self.extras["clock"] = torch.full((self.num_envs,), float(self.common_step_counter))
        late = self.seen[:, 0] >= 3 + torch.arange(self.num_envs)
        if self.cfg.auto_reset and late.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {
                    self.group: self.seen.clone(),
                    "critic": self.seen.clone(),
                }
            self.reset(env_ids=late)
        reward = self.cfg.rewards["push"].weight * action[:, 0]
        seen = {self.group: self.seen, "critic": self.seen}
        return seen, reward, torch.zeros_like(late), late, self.extras


@dataclass
class MjBox:
    shape: tuple = ()
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf


@dataclass
class MjDict:
    spaces: dict


class ManagerBasedRlEnv(_Managed):
    """mjlab's, which knows nothing of Gymnasium."""

    group, metadata = "actor", {"render_modes": [None, "rgb_array"]}
    single_observation_space = MjDict({"actor": MjBox((1,)), "critic": MjBox((1,))})
    single_action_space = MjBox((1,))
    unwrapped = property(lambda self: self)

    def __init__(self, cfg, device, render_mode=None):
        super().__init__(cfg)

    def close(self):
        pass


class DirectRLEnv(_Managed, gymnasium.Env):
    """Isaac Lab's, which cannot be made a second time, even after it was closed."""

    observation_space = action_space = single_action_space = Box(-np.inf, np.inf, (1,))
    single_observation_space = Dict(policy=observation_space, critic=observation_space)

    def __init__(self, cfg, render_mode=None):
        if any(event[0] == "made" for event in EVENTS):
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        super().__init__(cfg)


@contextmanager
def launch_simulation(cfg, launcher_args=None):
    EVENTS.append(("launched", launcher_args["device"]))
    status = 0
    try:
        yield
    except SystemExit as error:
        status = error.code
        raise
    finally:
        EVENTS.append(("ended the process", status))


def install(monkeypatch):
    modules = {
        "mani_skill.envs": {},
        "mani_skill.vector.wrappers.gymnasium": {"ManiSkillVectorEnv": ManiSkillVectorEnv},
        "mjlab.envs": {"ManagerBasedRlEnv": ManagerBasedRlEnv},
        "mjlab.tasks": {
            "registry": SimpleNamespace(list_tasks=lambda: ["Push"], load_env_cfg=lambda _: Cfg())
        },
        "isaaclab": {},
        "isaaclab.app": {"launch_simulation": launch_simulation},
        "isaaclab_tasks": {},
        "isaaclab_tasks.utils": {"parse_env_cfg": lambda task, device=None: Cfg()},
    }
    for name, members in modules.items():
        vars(module := ModuleType(name)).update(members)
        monkeypatch.setitem(sys.modules, name, module)
    for name, cls in {"Reach-v1": Reach, "Isaac-Push": DirectRLEnv}.items():
        spec = gymnasium.envs.registration.EnvSpec(name, cls, disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    EVENTS.clear()
