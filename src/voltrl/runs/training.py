"""One run, from its folder to its summary."""

import functools
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from voltrl.algorithms.base import Algorithm
from voltrl.data.base import EnvDataModule
from voltrl.policies.policy import is_large
from voltrl.policies.stored import Checkpoint, read_checkpoint
from voltrl.runs.budget import Budget
from voltrl.runs.checkpoints import BestCheckpoints, LatestCheckpoint
from voltrl.runs.clips import Clips
from voltrl.runs.folder import RunFolder
from voltrl.runs.interruption import Interrupted, SaveOnSignal
from voltrl.runs.loggers import make_loggers
from voltrl.runs.records import Records, StartFrom
from voltrl.runs.threads import LearnerThreads
from voltrl.runs.trainer import make_trainer
from voltrl.settings import SetupError
from voltrl.settings.run import BUDGETS, RunSettings

say = rank_zero_only(functools.partial(print, flush=True))


def train(
    run: RunSettings,
    algorithm: Algorithm,
    data: EnvDataModule,
    trainer_arguments: dict[str, Any],
    config: dict[str, Any],
    seconds_spent: float,
) -> Path | None:
    """Start the run that `config` describes, continue it, or say that it is finished.

    Args:
        run, algorithm, data, trainer_arguments: built from `config`.
        config: what `config.yaml` is to hold.
        seconds_spent: on starting up, which counts against `max_seconds`.

    Returns:
        The run's folder, unless it had been finished before.
    """
    folder = RunFolder(config)
    folder.require_same_run()
    budget = Budget(**{name: getattr(run, name) for name in BUDGETS})
    budget.add_seconds(seconds_spent)
    continuing = folder.last_checkpoint.exists()
    if continuing:
        checkpoint = read_checkpoint(folder.path)
        _require_same_label(folder, checkpoint, data.layout.label)
        algorithm.on_load_checkpoint(checkpoint)
    if _is_finished(folder, budget):
        return None
    start = algorithm.progress.env_steps

    latest = LatestCheckpoint(folder.last_checkpoint, run.checkpoint)
    callbacks = [
        budget,
        LearnerThreads(run.threads),
        Records(folder, budget, config),
        latest,
        SaveOnSignal(latest),
        BestCheckpoints(folder.last_checkpoint.parent, run.checkpoint.keep_best),
    ]
    if run.logger.clip_every_steps is not None:
        callbacks.append(Clips(folder.path / "clips", run.logger))
    if run.init_from is not None and not continuing:
        callbacks.insert(0, StartFrom(run.init_from))
    loggers = make_loggers(run.logger, folder.path, folder.run_id, start)
    large = algorithm.mixes_precision and is_large(data.layout, algorithm.policy_settings)
    trainer = make_trainer(trainer_arguments, callbacks, loggers, large)

    say(f"Continuing {folder.path} from {start:,} steps" if continuing else f"Run: {folder.path}")
    if data.layout.label:
        say(f"Environment: {data.layout.label}")
    try:
        path = folder.last_checkpoint if continuing else None
        trainer.fit(algorithm, data, ckpt_path=path, weights_only=True)
    except Interrupted as stop:
        saved = f"Saved at {algorithm.progress.env_steps:,} steps" if stop.saved else "Stopped"
        say(f"{saved}. The same command continues the run from its last checkpoint.")
        raise
    reason = (
        f" ({budget.stopped_by}={getattr(run, budget.stopped_by)})" if budget.stopped_by else ""
    )
    say(
        f"Finished after {algorithm.progress.env_steps:,} steps and {budget.seconds:.0f} s{reason}."
    )
    say(f"To evaluate it: {_evaluation_command(folder)}")
    return folder.path


def _require_same_label(folder: RunFolder, checkpoint: Checkpoint, label: str) -> None:
    if (was := checkpoint["voltrl"]["policy"]["layout"].get("label", "")) != label:
        raise SetupError(
            f"{folder.path} was trained on the {was}, and its files now give the {label}. "
            "Choose another run_dir, or restore those files."
        )


def _is_finished(folder: RunFolder, budget: Budget) -> bool:
    summary = folder.summary
    if summary.get("status") != "finished":
        return False
    figures = (summary[key] for key in ("env_steps", "episodes", "wall_seconds", "eval_score"))
    limit = budget.met(*figures)
    if limit is None:
        return False
    say(
        f"{folder.path} is finished: it met {limit}={getattr(budget, limit)}. Raise {limit} to "
        "extend it, or give another seed or run_dir to start anew.\n"
        f"To evaluate it: {_evaluation_command(folder)}"
    )
    return True


def _evaluation_command(folder: RunFolder) -> str:
    # `make train` runs in an environment that is not activated, where `voltrl` is not on the path.
    beside_python = Path(sys.executable).with_name("voltrl")
    program = "voltrl" if shutil.which("voltrl") else os.path.relpath(beside_python)
    return shlex.join([program, "eval", str(folder.path)])
