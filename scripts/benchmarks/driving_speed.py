"""Print the driving simulator's agent-steps per CPU-second, through the environment contract.

    python scripts/benchmarks/driving_speed.py compact|full [SCENES]

Only vehicles that act are counted, and restarts are included. They all do nothing.
"""

import sys
import time

import torch

from voltrl.envs.env_spec import AGENTS
from voltrl.settings import DrivingSettings
from voltrl.tasks.driving import DrivingEnv
from voltrl.tasks.driving.motion import DO_NOTHING
from voltrl.utils.machine import reuse_freed_memory

WARM_UP_STEPS = 80


def main(full: bool, scenes: str | None) -> None:
    torch.set_num_threads(1)
    reuse_freed_memory()
    envs, steps = (8, 320) if full else (64, 1280)
    settings = DrivingSettings(scenes=scenes, observation="full" if full else "compact")
    env = DrivingEnv(settings, range(envs))
    action = torch.tensor(DO_NOTHING).repeat(envs, settings.max_vehicles, 1)
    step, agent_steps, began = env.reset(), 0, 0.0
    for number in range(WARM_UP_STEPS + steps):
        if number == WARM_UP_STEPS:
            agent_steps, began = 0, time.process_time()
        agent_steps += int(step[AGENTS, "active_mask"].sum())
        step = env.as_tensordict(env.step_and_restart(step.set((AGENTS, "action"), action))[1])
    print(agent_steps / (time.process_time() - began))


if __name__ == "__main__":
    main(sys.argv[1] == "full", sys.argv[2] if len(sys.argv) > 2 else None)
