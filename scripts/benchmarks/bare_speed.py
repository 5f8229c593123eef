"""Print the steps per second of a Gymnasium environment under random actions, on every core.

python scripts/benchmarks/bare_speed.py ID
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium

from voltrl.utils.machine import usable_cores

SECONDS = 10


def rate(name: str) -> float:
    env = gymnasium.make(name)
    actions = [env.action_space.sample() for _ in range(1000)]
    env.reset(seed=0)
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        steps += len(actions)
    return steps / (time.perf_counter() - began)


if __name__ == "__main__":
    with ProcessPoolExecutor(usable_cores()) as pool:
        print(sum(pool.map(rate, [sys.argv[1]] * usable_cores())))
