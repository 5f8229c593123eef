"""Print the bridge simulator's calls per CPU-second, through the environment contract.

Each comes with its canonical observation and its mask, and new boards are included. The natural
bidder makes the calls, and its own time is left out.
"""

import time

import torch

from voltrl.envs.env_spec import AGENTS
from voltrl.settings import BridgeSettings
from voltrl.tasks.bridge.env import BridgeEnv
from voltrl.utils.machine import reuse_freed_memory

ENVS, WARM_UP_STEPS, STEPS = 2048, 30, 300


def main() -> None:
    torch.set_num_threads(1)
    reuse_freed_memory()
    env = BridgeEnv(BridgeSettings(), range(ENVS))
    env.use_global_state(central=False)
    step, seconds = env.reset(), []
    for _ in range(WARM_UP_STEPS + STEPS):
        step[AGENTS, "action"] = env.scripted_actions("rules")[AGENTS]
        began = time.process_time()
        step = env.as_tensordict(env.step_and_restart(step)[1])
        seconds.append(time.process_time() - began)
    print(ENVS * STEPS / sum(seconds[WARM_UP_STEPS:]))


if __name__ == "__main__":
    main()
