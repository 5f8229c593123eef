"""One run, from its folder to its summary."""

import functools
import os
import shlex
import shutil
import sys
from collections.abc import Callable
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
from voltrl.policies.stored import read_checkpoint
from voltrl.runs import origins
from voltrl.runs.budget import Budget
from voltrl.runs.checkpoints import BestCheckpoints, LatestCheckpoint
from voltrl.runs.files import lack_of_space
from voltrl.runs.folder import RunFolder, claiming
from voltrl.runs.interruption import SaveOnSignal, Stopped
from voltrl.runs.loggers import Clips, MetricsFile, finishing_wandb, make_loggers
from voltrl.runs.performance import LearnerThreads
from voltrl.runs.placing import tell_launched_ranks
from voltrl.runs.publishing import Publish
from voltrl.runs.records import RunSummary, device_name
from voltrl.runs.trainer import expected_device, listed, make_trainer
from voltrl.runs.warm_start import WarmStart
from voltrl.settings import EnvSettings, SetupError
from voltrl.settings.algorithms import describe_new_budget
from voltrl.settings.run import BUDGETS, RunSettings
from voltrl.utils.imports import class_path
from voltrl.utils.trust import lies_with

say = rank_zero_only(functools.partial(print, flush=True))


class Training(NamedTuple):
    """What was built from the folder's `config`, and the folder."""

    run: RunSettings
    algorithm: Algorithm
    data: EnvDataModule
    trainer_arguments: dict[str, Any]
    folder: RunFolder
    origins: dict[str, str]
    """What the command has that is in no setting; see `runs.origins`."""
    how_to_continue: Callable[[], str]
    """What the user is told to do after an interruption."""
    owns_process: bool = True
    """If not, a Python program has called for it, and goes on afterwards."""


class AlreadyFinished(SetupError):
    """The folder's run has met its budget."""


def train(training: Training, startup_seconds: float) -> None:
    """Start the folder's run, or continue it."""
    run, algorithm, data, trainer_arguments, folder, _, _, owns_process = training
    with rank_zero_only(claiming)(folder.path) or nullcontext(), closing(data):
        folder.open()
        # A requeued job has written that folder itself.
        data.trust |= bool(folder.slurm_job) and folder.summary.get("slurm_job") == folder.slurm_job
        data.expected_device = expected_device(trainer_arguments)
        algorithm.compiles = run.compile
        budget = Budget(**{name: getattr(run, name) for name in BUDGETS})
        budget.add_seconds(startup_seconds)
        folder.add_contents(origins.contents(data))
        folder.add_origins(training.origins, origins.CALLBACKS)
        if folder.last_checkpoint.exists():
            checkpoint = read_checkpoint(folder.path)
            stored = EnvSpec.from_plain(checkpoint["voltrl"]["policy"]["env_spec"])
            _require_same_task(folder, stored, data.env_spec)
            algorithm.on_load_checkpoint(checkpoint)
        _require_unfinished(folder, budget, algorithm.progress.confirmed_score)
        folder.require_nothing_lost()
        rank_zero_only(folder.remove_drafts)()
        _fit(training, budget)

    limit = f" ({budget.stopped_by}={getattr(run, budget.stopped_by)})" if budget.stopped_by else ""
    limit = limit or ", stopped by a callback or a limit of the Trainer's"
    say(f"Finished after {algorithm.progress.env_steps:,} steps and {budget.seconds:.0f} s{limit}.")
    advice = _evaluation_command(folder.path, algorithm, data.env) if owns_process else None
    say(f"To evaluate it: {advice or 'voltrl.evaluate(run)'}")


def _fit(training: Training, budget: Budget) -> None:
    run, algorithm, data, trainer_arguments, folder, _, how_to_continue, owns_process = training
    continuing, start = folder.last_checkpoint.exists(), algorithm.progress.env_steps
    large = algorithm.mixes_precision and is_large(data.env_spec, algorithm.policy_settings)
    latest = LatestCheckpoint(folder.last_checkpoint, run.checkpoint)
    signals, metrics = (
        SaveOnSignal(latest, how_to_continue, owns_process),
        MetricsFile(folder.path, algorithm.axes),
    )
    callbacks: list[Callback] = [budget, LearnerThreads(run.threads)]
    if run.init_from is not None and not continuing:
        callbacks.append(WarmStart(run.init_from, algorithm))
        folder.origins |= origins.starting_weights(run.init_from)
    if run.logger.clip_every_steps is not None:
        callbacks.append(Clips(folder.path / "clips", run.logger))
    if run.registry.name is not None:
        callbacks.append(Publish(run.registry, folder))
    # After those, so that nothing is left to do for an update that has been saved.
    callbacks += [RunSummary(folder, budget, metrics, signals), latest, signals]
    callbacks.append(BestCheckpoints(folder.last_checkpoint.parent, run.checkpoint.keep_best))
    loggers = [metrics, *make_loggers(run.logger, folder.path, folder.run_id, start)]
    trainer = make_trainer(trainer_arguments, callbacks, loggers, large)
    if trainer.world_size > 1:
        tell_launched_ranks()

    say(f"Continuing {folder.path} from {start:,} steps" if continuing else f"Run: {folder.path}")
    say(f"Device: {device_name(trainer)}, in {trainer.precision}")
    if data.env_spec.label:
        say(f"Environment: {data.env_spec.label}")
    if continuing and (before := folder.settings_before.get("total_steps")) != run.total_steps:
        say(describe_new_budget(algorithm.schedules, start, before, run.total_steps))
    try:
        path = folder.last_checkpoint if continuing else None
        with finishing_wandb(loggers), signals.watching(trainer, data), closing(data):
            trainer.fit(algorithm, data, ckpt_path=path, weights_only=True)
    except BaseException as error:
        saved = latest.saved.env_steps if latest.saved else 0
        sequel = f"To go on from {saved:,} steps, {how_to_continue()}"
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
        if saved and not isinstance(error, SetupError):
            error.add_note(sequel)
        raise
    finally:
        # Through these, a callback that the program keeps would keep the replay buffers too.
        for callback in listed(trainer_arguments["callbacks"]):
            for name in ("log", "log_dict"):
                vars(callback).pop(name, None)


def _require_same_task(folder: RunFolder, stored: EnvSpec, now: EnvSpec) -> None:
    if stored.label != now.label:
        raise SetupError(
            f"{folder.path} was trained on the {stored.label}, and its files now give the "
            f"{now.label}. Choose another run_dir, or restore those files."
        )
    stored.require_compatible(now)
    if changed := [
        name for name, x in stored.groups.items() if x.masked != now.groups[name].masked
    ]:
        was = "with" if stored.groups[changed[0]].masked else "without"
        raise SetupError(
            f"{folder.path} was trained {was} action masks. Restore the environment and its "
            f"settings, or start in another run_dir with init_from={folder.path}."
        )


def _require_unfinished(folder: RunFolder, budget: Budget, confirmed_score: float | None) -> None:
    """A finished run goes on only if what stopped it has changed, and no other limit is met."""
    summary = folder.summary
    if summary.get("status") != "finished":
        return
    stopped_by, changed = summary.get("stopped_by"), folder.changed_settings()
    steps, episodes, seconds = (summary[key] for key in ("env_steps", "episodes", "wall_seconds"))
    limit = (
        stopped_by
        if stopped_by in BUDGETS and stopped_by not in changed
        else budget.met(steps, episodes, seconds, confirmed_score)
    )
    # A callback or the Trainer may have stopped it.
    if limit is None and any(key in BUDGETS or key.startswith("trainer.") for key in changed):
        return
    extend = f"Raise {limit or 'a budget'}"
    raise AlreadyFinished(
        f"{folder.path} is finished: it has {summary['env_steps']:,} steps, and ended on "
        f"{folder.ended_at():%Y-%m-%d at %H:%M}. {extend} to extend it, or give another run_dir "
        "to start anew."
    )


def _evaluation_command(run: Path, algorithm: Algorithm, env: EnvSettings) -> str:
    module = env.id_module()
    trust = bool(env.for_eval().user_code()) or algorithm.policy_settings.has_own_encoder
    trust |= not all(is_installed(class_path(cls)) for cls in (algorithm.network_class, type(env)))
    trust |= module is not None and lies_with(module, run.absolute())
    return command_line("eval", run, trust)


def command_line(command: str, run: Path, trust: bool) -> str:
    """A voltrl command on a run, as the user can paste it into a shell."""
    # `make train` runs in an environment that is not activated, where `voltrl` is not on the path.
    beside_python = Path(sys.executable).with_name("voltrl")
    program = "voltrl" if shutil.which("voltrl") else os.path.relpath(beside_python)
    return shlex.join([program, command, str(run), *["--trust"] * trust])
