"""Print RICE-N's costs through the environment contract, observations and masks included.

    python scripts/benchmarks/rice_speed.py PROTOCOL REGIONS WORLDS

It prints steps per CPU-second; and for each world, the peak bytes that the process has grown by,
and the bytes of its observations.
"""

import resource
import sys
import time

import psutil
import torch

from voltrl.acting.machine import reuse_freed_memory
from voltrl.envs.layout import AGENTS
from voltrl.settings import RiceSettings
from voltrl.tasks.rice.env import RiceEnv

WARM_UP_STEPS, STEPS = 12, 120


def main(protocol: str, regions: int, worlds: int) -> None:
    torch.set_num_threads(1)
    reuse_freed_memory()
    env = RiceEnv(RiceSettings(protocol=protocol, num_regions=regions), range(worlds))
    env.serve_critic(central=False)
    counts = torch.tensor(env.actions.space.nvec)
    action = torch.randint(2**30, (worlds, regions, len(counts))).remainder_(counts)
    action[..., env.actions.heads["mitigation_rate"]] = env.protocol.levels - 1
    before = psutil.Process().memory_info().rss
    step, seconds = env.reset(), []
    for _ in range(WARM_UP_STEPS + STEPS):
        step[AGENTS, "action"] = action
        began = time.process_time()
        _, step = env.step_and_maybe_reset(step)
        seconds.append(time.process_time() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    seen = step["shared"].nbytes + step[AGENTS, "observation"].nbytes
    print(worlds * STEPS / sum(seconds[WARM_UP_STEPS:]), (peak - before) / worlds, seen / worlds)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
