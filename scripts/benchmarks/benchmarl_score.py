"""Train BenchMARL's MAPPO with its defaults on a VMAS task, and print its time and return.

python benchmarl_score.py TASK STEPS SEED EPISODES
"""

import json
import sys
import tempfile
import time

import torch
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models.mlp import MlpConfig
from torchrl.envs import ExplorationType, set_exploration_type


def main(task: str, steps: int, seed: int, episodes: int) -> None:
    torch.set_num_threads(1)
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames, config.evaluation_episodes = steps, episodes
    config.evaluation = config.render = config.create_json = False
    config.loggers = []
    with tempfile.TemporaryDirectory() as config.save_folder:
        began = time.monotonic()
        experiment = Experiment(
            task=VmasTask[task.upper()].get_from_yaml(),
            algorithm_config=MappoConfig.get_from_yaml(),
            model_config=MlpConfig.get_from_yaml(),
            seed=seed,
            config=config,
        )
        experiment.run()
        seconds = time.monotonic() - began
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        played = experiment.test_env.rollout(
            experiment.max_steps, experiment.policy, break_when_any_done=False
        )["next"]
    # Only each environment's first episode counts.
    done = played["done"][..., 0].long()
    counts = done.cumsum(1) - done == 0
    returns = (played["agents", "reward"].mean((2, 3)) * counts).sum(1)
    print(json.dumps({"seconds": seconds, "return_mean": float(returns.mean())}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
