"""A protocol of a user's own, and short ways to play RICE-N."""

from pathlib import Path

import torch

from voltrl.settings import RiceSettings
from voltrl.tasks.rice.env import RiceEnv
from voltrl.tasks.rice.files import world_files
from voltrl.tasks.rice.world import synthetic_world

TREATY = """
from pathlib import Path

import torch

from voltrl.tasks.rice import Protocol

Path("treaty-ran").touch()


class Treaty(Protocol):
    def allowed(self, state):
        return {"mitigation_rate": self.at_least(torch.full_like(state["capital"], 0.9))}
"""


def small(worlds=1, regions=3, **settings):
    return RiceEnv(RiceSettings(num_regions=regions, **settings), range(worlds))


def step(env, **levels):
    """Every world makes these choices, each [regions, ...] or less. The others are 0."""
    action = env.full_action_spec["agents", "action"].zero()
    for name, chosen in levels.items():
        shape = (env.world.regions, *env.actions.choices[name].shape)
        action[..., env.actions.heads[name]] = (
            torch.tensor(chosen).expand(shape).reshape(shape[0], -1)
        )
    return env.step_envs({"agents": action})


def lowest_allowed(env, name):
    flags = env.observe()["agents"]["action_mask"][0, :, env.actions.flags[name]]
    return flags.unflatten(1, (*env.actions.choices[name].shape, -1)).int().argmax(-1).tolist()


def write_world(regions=3):
    folder = Path("world").absolute()
    folder.mkdir()
    for name, text in world_files(synthetic_world(regions, 0)).items():
        (folder / name).write_text(text.replace("synthetic: true\n", ""))
    return folder
