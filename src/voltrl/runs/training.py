"""One run, from its folder to its summary."""

import functools
import os
import shlex
import shutil
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_only

from voltrl.collectors.workers.pool import WorkersLost
from voltrl.data.base import EnvDataModule
from voltrl.envs.env_spec import EnvSpec
from voltrl.learning.algorithm import Algorithm
from voltrl.plugins import is_installed
from voltrl.policies.policy import is_large
from voltrl.policies.stored import Checkpoint, read_checkpoint
from voltrl.runs.budget import Budget
from voltrl.runs.checkpoints import BestCheckpoints, LatestCheckpoint
from voltrl.runs.files import lack_of_space
from voltrl.runs.folder import RunFolder, claiming
from voltrl.runs.interruption import SaveOnSignal, Stopped
from voltrl.runs.loggers import Clips, MetricsFile, make_loggers
from voltrl.runs.origins import origins
from voltrl.runs.performance import LearnerThreads
from voltrl.runs.publishing import Publish
from voltrl.runs.records import RunSummary, device_name
from voltrl.runs.trainer import expected_device, make_trainer
from voltrl.runs.warm_start import WarmStart
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.algorithms import describe_new_budget
from voltrl.settings.importing import class_path
from voltrl.settings.run import BUDGETS, RunSettings
from voltrl.settings.trust import lies_with

say = rank_zero_only(functools.partial(print, flush=True))


class Training(NamedTuple):
    """What was built from the folder's `config`, and the folder."""

    run: RunSettings
    algorithm: Algorithm
    data: EnvDataModule
    trainer_arguments: dict[str, Any]
    folder: RunFolder
    owns_process: bool = True
    """If not, a Python program has called for it, and goes on afterwards."""


def train(training: Training, startup_seconds: float) -> bool:
    """Start the folder's run or continue it; or say that it is finished, and return False."""
    run, algorithm, data, _, folder, owns_process = training
    with rank_zero_only(claiming)(folder.path) or nullcontext(), closing(data):
        folder.open()
        data.expected_device = expected_device(training.trainer_arguments)
        algorithm.compiles = run.compile
        budget = Budget(**{name: getattr(run, name) for name in BUDGETS})
        budget.add_seconds(startup_seconds)
        if folder.last_checkpoint.exists():
            checkpoint = read_checkpoint(folder.path)
            _require_same_label(folder, checkpoint, data.env_spec.label)
            EnvSpec.from_plain(checkpoint["voltrl"]["policy"]["env_spec"]).require_compatible(
                data.env_spec
            )
            algorithm.on_load_checkpoint(checkpoint)
        rank_zero_only(folder.warn_of_changes)(
            origins(run, algorithm, data, training.trainer_arguments)
        )
        advice = "To evaluate it: " + (
            _evaluation_command(folder.path, algorithm, data.env)
            if owns_process
            else "voltrl.evaluate(run)"
        )
        if _is_finished(folder, budget):
            if folder.last_checkpoint.exists():
                say(advice)
            return False
        folder.require_nothing_lost()
        rank_zero_only(folder.remove_drafts)()
        _fit(training, budget)

    limit = f" ({budget.stopped_by}={getattr(run, budget.stopped_by)})" if budget.stopped_by else ""
    limit = limit or ", stopped by a callback or a limit of the Trainer's"
    say(f"Finished after {algorithm.progress.env_steps:,} steps and {budget.seconds:.0f} s{limit}.")
    say(advice)
    return True


def _fit(training: Training, budget: Budget) -> None:
    run, algorithm, data, trainer_arguments, folder, owns_process = training
    continuing, start = folder.last_checkpoint.exists(), algorithm.progress.env_steps
    large = algorithm.mixes_precision and is_large(data.env_spec, algorithm.policy_settings)
    latest = LatestCheckpoint(folder.last_checkpoint, run.checkpoint)
    signals, metrics = SaveOnSignal(latest, owns_process), MetricsFile(folder.path, algorithm.axes)
    callbacks: list[Callback] = [budget, LearnerThreads(run.threads)]
    if run.init_from is not None and not continuing:
        callbacks.append(WarmStart(run.init_from, algorithm, folder.given))
    if run.logger.clip_every_steps is not None:
        callbacks.append(Clips(folder.path / "clips", run.logger))
    if run.registry.name is not None:
        callbacks.append(Publish(run.registry, folder))
    # After those, so that nothing is left to do for an update that has been saved.
    callbacks += [RunSummary(folder, budget, metrics, signals), latest, signals]
    callbacks.append(BestCheckpoints(folder.last_checkpoint.parent, run.checkpoint.keep_best))
    loggers = [metrics, *make_loggers(run.logger, folder.path, folder.run_id, start)]
    trainer = make_trainer(trainer_arguments, callbacks, loggers, large)

    say(f"Continuing {folder.path} from {start:,} steps" if continuing else f"Run: {folder.path}")
    say(f"Device: {device_name(trainer)}, in {trainer.precision}")
    if data.env_spec.label:
        say(f"Environment: {data.env_spec.label}")
    if continuing and (before := folder.settings_before.get("total_steps")) != run.total_steps:
        say(describe_new_budget(algorithm.schedules, start, before, run.total_steps))
    try:
        path = folder.last_checkpoint if continuing else None
        with signals.watching(trainer, data), closing(data):
            trainer.fit(algorithm, data, ckpt_path=path, weights_only=True)
    except BaseException as error:
        saved = latest.saved.env_steps if latest.saved else 0
        same = "command" if owns_process else "call"
        sequel = f"The same {same} continues the run from {saved:,} steps."
        # After a signal, whatever else goes wrong is only the other processes going down.
        if signals.received:
            say(f"Interrupted. {sequel}")
            raise SystemExit(
                error.code if isinstance(error, Stopped) else 128 + signals.received
            ) from None
        if isinstance(error, WorkersLost):
            raise WorkersLost(f"{error}\n{sequel}") from None
        if full := lack_of_space(error):
            raise SetupError(f"Cannot save: {full.strerror}. Free some space. {sequel}") from error
        raise


def _require_same_label(folder: RunFolder, checkpoint: Checkpoint, label: str) -> None:
    if (was := checkpoint["voltrl"]["policy"]["env_spec"].get("label", "")) != label:
        raise SetupError(
            f"{folder.path} was trained on the {was}, and its files now give the {label}. "
            "Choose another run_dir, or restore those files."
        )


def _is_finished(folder: RunFolder, budget: Budget) -> bool:
    summary = folder.summary
    if summary.get("status") != "finished":
        return False
    metrics = (summary[key] for key in ("env_steps", "episodes", "wall_seconds", "eval_score"))
    limit = budget.met(*metrics)
    if limit is None:
        return False
    say(
        f"{folder.path} is finished: it met {limit}={getattr(budget, limit)}. Raise {limit} to "
        "extend it, or give another seed or run_dir to start anew."
    )
    return True


def _evaluation_command(run: Path, algorithm: Algorithm, env: EnvSettings) -> str:
    module = env.id_module()
    trust = bool(env.for_eval().user_code()) or algorithm.policy_settings.has_own_encoder
    trust |= not all(is_installed(class_path(cls)) for cls in (algorithm.network_class, type(env)))
    trust |= module is not None and lies_with(module, run.absolute())
    # `make train` runs in an environment that is not activated, where `voltrl` is not on the path.
    beside_python = Path(sys.executable).with_name("voltrl")
    program = "voltrl" if shutil.which("voltrl") else os.path.relpath(beside_python)
    return shlex.join([program, "eval", str(run), *["--trust"] * trust])
