"""Train one of d3rlpy's algorithms with its defaults, and print [seconds, return] as it goes.

python d3rlpy_score.py ALGORITHM FILE ENV_ID UPDATES SEED
"""

import json
import sys
import time
from typing import Any

import d3rlpy
import gymnasium
import torch

_UPDATES_BETWEEN_TESTS, _EPISODES = 100, 10


def main(name: str, file: str, env_id: str, updates: int, seed: int) -> None:
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    with open(file, "rb") as opened:  # noqa: PTH123
        episodes = d3rlpy.dataset.load_v1(opened)
    algo = getattr(d3rlpy.algos, f"{name}Config")(**_scalers(env_id)).create()
    fitting = algo.fitter(
        d3rlpy.dataset.create_infinite_replay_buffer(episodes),
        updates,
        _UPDATES_BETWEEN_TESTS,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
    )
    env, curve, seconds, began = gymnasium.make(env_id), [], 0.0, time.monotonic()
    for _ in fitting:
        seconds += time.monotonic() - began
        env.reset(seed=seed)
        curve.append(
            (seconds, d3rlpy.metrics.evaluate_qlearning_with_environment(algo, env, _EPISODES))
        )
        began = time.monotonic()
    print(json.dumps(curve))


def _scalers(env_id: str) -> dict[str, Any]:
    """Its policies act between -1 and 1 unless they are told otherwise."""
    is_box = isinstance(gymnasium.make(env_id).action_space, gymnasium.spaces.Box)
    return {"action_scaler": d3rlpy.preprocessing.MinMaxActionScaler()} if is_box else {}


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
