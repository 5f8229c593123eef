"""Print RLtools' steps per CPU-second on the Pendulum work that `benchmark.py` gives voltrl.

python scripts/benchmarks/rltools_speed.py ppo|sac TIMED_STEPS
"""

import sys
import time

import gymnasium
import numpy as np
import rltools

ENVS, STEPS, BATCH, UNTIMED_STEPS = 8, 128, 256, 2048


def pendulum() -> gymnasium.Env:
    env = gymnasium.wrappers.RescaleAction(
        gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1)
    )
    env.reset(seed=0)
    return env


def main(algo: str, steps: int) -> None:
    if algo == "ppo":
        sizes = {"N_ENVIRONMENTS": ENVS, "ON_POLICY_RUNNER_STEPS_PER_ENV": STEPS, "N_EPOCHS": 4}
        sizes |= {"BATCH_SIZE": BATCH, "EPISODE_STEP_LIMIT": 200}
        trainer, per_call = rltools.PPO, ENVS * STEPS
    else:
        trainer, per_call = rltools.SAC, 1
        sizes = {"ACTOR_BATCH_SIZE": BATCH, "CRITIC_BATCH_SIZE": BATCH}
    state, clock = trainer(pendulum, enable_evaluation=False, **sizes).State(0), []
    for count in (UNTIMED_STEPS, steps):
        for _ in range(count // per_call):
            state.step()
        clock.append(time.process_time())
    print(steps / (clock[1] - clock[0]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
