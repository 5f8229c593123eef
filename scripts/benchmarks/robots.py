"""Training on the real mjlab and ManiSkill, on a CPU. Their versions clash with the tests'."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.measuring import ROOT, TRAINED, Result, output, with_puzzles

_TASKS = {
    "mjlab": "env.id=Mjlab-Cartpole-Balance env.num_envs=64 env.kwargs.episode_length_s=10 "
    "rollout.steps=32 total_steps=40960",
    "maniskill": "env.id=maniskill_task:Turn-v0 env.num_envs=1 rollout.steps=512 total_steps=8192",
}


def robots(options: argparse.Namespace) -> Iterator[Result]:
    for library, settings in _TASKS.items():
        if not (python := getattr(options, library)):
            continue
        TRAINED.commands.append(command := f"algo=ppo env={library} {settings} accelerator=cpu")
        TRAINED.seeds.add(seed := options.seeds[0])
        path = patch.dict(os.environ, PYTHONPATH=with_puzzles())
        with path, tempfile.TemporaryDirectory() as folder:
            words = (*command.split(), f"seed={seed}", f"run_dir='{folder}'")
            output(ROOT / "train.py", *words, python=python)
            summary = json.loads(Path(folder, "summary.json").read_text())
        score, chance = summary["eval_score"], summary["random_score"]
        measured = f"{score:.4g} after {summary['env_steps']:,} steps; random play has {chance:.4g}"
        yield Result(library, measured, "more than random play", score > chance)
