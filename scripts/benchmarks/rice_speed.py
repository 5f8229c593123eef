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

from voltrl.envs.env_spec import AGENTS
from voltrl.settings import RiceSettings
from voltrl.tasks.rice.env import RiceEnv
from voltrl.utils.machine import reuse_freed_memory

WARM_UP_STEPS, STEPS = 12, 120


def main(protocol: str, regions: int, worlds: int) -> None:
    torch.set_num_threads(1)
    env = RiceEnv(RiceSettings(protocol=protocol, num_regions=regions), range(worlds))
    env.use_global_state(central=False)
    counts = torch.tensor(env.actions.space.nvec)
    action = torch.randint(2**30, (worlds, regions, len(counts))).remainder_(counts)
    action[..., env.actions.heads["mitigation_rate"]] = env.protocol.levels - 1
    before, peak = psutil.Process().memory_info().rss, 0
    step, seconds = env.reset(), []
    for number in range(2 * WARM_UP_STEPS + STEPS):
        if number == WARM_UP_STEPS:
            # Only now, since the gaps that this leaves in the heap vary twofold from run to run.
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            reuse_freed_memory()
        step[AGENTS, "action"] = action
        began = time.process_time()
        step = env.as_tensordict(env.step_and_restart(step)[1])
        seconds.append(time.process_time() - began)
    seen = step["shared"].nbytes + step[AGENTS, "observation"].nbytes
    print(worlds * STEPS / sum(seconds[-STEPS:]), (peak - before) / worlds, seen / worlds)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
