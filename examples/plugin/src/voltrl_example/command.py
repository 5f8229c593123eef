"""Print the move that a trained policy makes in each cell of the gridworld."""

import argparse

import numpy as np

import voltrl
from voltrl_example.gridworld import ARROWS


def main(arguments):
    parser = argparse.ArgumentParser(prog="voltrl gridworld", description=__doc__)
    parser.add_argument("run", help="a run folder, a checkpoint, or a registry's name@version")
    policy = voltrl.load(parser.parse_args(arguments).run)
    size, _ = policy.env_spec.groups["agents"].observation.nvec
    moves, _ = policy.predict(np.stack(np.indices((size, size)), -1))
    grid = np.array(list(ARROWS))[moves]
    grid[size // 2, size // 2] = "*"
    print("\n".join(map(" ".join, grid)))
