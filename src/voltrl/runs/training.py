"""Training one run: placing it in a folder, building its parts, and fitting them."""

import functools
import json
import logging
import os
import shlex
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.utilities import rank_zero_only

from voltrl.collectors.workers.pool import WorkersLost
from voltrl.data.progress import Progress
from voltrl.envs.env_spec import EnvSpec
from voltrl.learning.algorithm import Algorithm
from voltrl.plugins import is_installed, offered
from voltrl.policies.policy import is_large
from voltrl.policies.stored import read_checkpoint, user_code
from voltrl.runs import origins
from voltrl.runs.beside import EvaluateBeside
from voltrl.runs.budget import Budget
from voltrl.runs.building import Parts, build, completed, validated_config
from voltrl.runs.checkpoints import BestCheckpoints, LatestCheckpoint
from voltrl.runs.continuing import can_continue, defaults_in, kept_settings, numbered_players
from voltrl.runs.diagnosis import diagnose, in_lines
from voltrl.runs.failures import lack_of_space
from voltrl.runs.folder import RunFolder, holds_work
from voltrl.runs.interruption import SaveOnSignal, Stopped
from voltrl.runs.keys import BUDGETS, put
from voltrl.runs.performance import LearnerThreads
from voltrl.runs.placing import (
    Place,
    claiming,
    leaving_no_empty_folders,
    place_run,
    tell_launched_ranks,
)
from voltrl.runs.publishing import Publish
from voltrl.runs.received import require_harmless
from voltrl.runs.records import (
    Clips,
    MetricsFile,
    RunSummary,
    device_name,
    finishing_wandb,
    make_loggers,
)
from voltrl.runs.resolver import Command, Defaults
from voltrl.runs.surveys import Surveys
from voltrl.runs.trainer import expected_device, listed, make_trainer, rank_of
from voltrl.runs.warm_start import WarmStart, inherited_settings
from voltrl.settings import EnvSettings, SetupError
from voltrl.utils.flat import Flat, flatten
from voltrl.utils.imports import as_recorded, class_path, import_object
from voltrl.utils.printing import wrapped
from voltrl.utils.references import REGISTRY_VARIABLE
from voltrl.utils.schedules import describe_new_budget
from voltrl.utils.trust import lies_with
from voltrl.utils.workarounds import lightning_rank, release_callbacks

say = rank_zero_only(functools.partial(print, flush=True))


class Caller(NamedTuple):
    """A Python program that asks for a run, and goes on afterwards."""

    give_objects: Callable[[Parts], None]
    """Puts the program's own objects among the parts that were built."""
    accepts_finished: bool
    """Whether a run that was already finished is a result for it, and not an error."""


class Training(NamedTuple):
    """A run that is ready to be trained."""

    parts: Parts
    folder: RunFolder
    rank: int
    owns_process: bool
    """Whether a command started the run, and not a `Caller`."""

    def how_to_continue(self) -> str:
        """What the user is told to do after an interruption."""
        path, trust = self.folder.path, self.parts.data.needs_trust
        if not self.owns_process:
            return (
                f"repeat the call with run_dir={str(path)!r}, resume=True" + ", trust=True" * trust
            )
        if not (path / "config.yaml").exists():
            return "repeat the command."
        try:
            require_harmless(self.folder.config, path, False)
        except SetupError:
            trust = True
        return f"run: {_command_line('resume', path, trust)}"


class _AlreadyFinished(SetupError):
    """The folder's run has met its budget."""


def train(command: Command, began: float, caller: Caller | None = None) -> Training:
    """Start the command's run, or continue it. `began` is its `time.monotonic`."""
    _quiet_libraries()
    command = completed(command)
    if (registry := command.config["registry"]["dir"]) is not None:
        # The variable makes `name@latest` be looked for there too.
        os.environ[REGISTRY_VARIABLE] = registry
    rank = rank_of(command.config["trainer"])
    with lightning_rank(rank), ExitStack() as stack:
        place = place_run(command.config, rank, functools.partial(can_continue, command))
        if rank == 0:
            stack.enter_context(leaving_no_empty_folders(place.path, not command.config["run_dir"]))
        config, folder = _settle_in(place, command)
        parts = build(config, _chosen_keys(command, flatten(config), folder.defaults))
        if caller:
            caller.give_objects(parts)
        seed_everything(parts.run.seed, verbose=False)
        parts.data.trust = command.trust
        training = Training(parts, folder, rank, owns_process=caller is None)
        found = origins.origins(flatten(config), listed(parts.trainer_arguments["callbacks"]))
        try:
            _train_in_folder(training, found, time.monotonic() - began)
        except _AlreadyFinished as finished:
            if caller and not (caller.accepts_finished or place.found_again):
                raise SetupError(f"{finished} To get that run, pass resume=True.") from None
            say(finished)
        else:
            _run_closing_commands(parts.algorithm, parts.data.env, folder.path)
    return training


def _settle_in(place: Place, command: Command) -> tuple[Flat, RunFolder]:
    """The config, with what the run keeps from its folder or takes from `init_from`."""
    path, config = place.path, deepcopy(command.config)
    defaults = defaults_in(path, command)
    kept = kept_settings(path, command, defaults)
    inherited = {} if holds_work(path) else inherited_settings(command)
    # Inherited values become the run's defaults, so that it continues once its source has gone.
    defaults = replace(defaults, plain=defaults.plain | inherited, tuned=defaults.tuned | inherited)
    for choice, values in defaults.groups.items():
        defaults.groups[choice] = values | {k: x for k, x in inherited.items() if k in values}
    if changed := kept | inherited | numbered_players(path, command):
        for key, value in changed.items():
            put(config, key, value)
        config = validated_config(config)
    _announce("Tuned settings (tuned=none turns them off)", command.tuned_in(flatten(config)))
    _announce("From init_from it has", inherited)
    _announce("Defaults have changed since this run began. It keeps", kept)
    keeps_defaults = holds_work(path) and not command.tuned_family
    return config, RunFolder(path, as_recorded(config), defaults, keeps_defaults, place.slurm_job)


def _chosen_keys(command: Command, settings: Flat, defaults: Defaults) -> list[str]:
    """The keys that the user decided on. A config lists every key, so there the values tell."""
    if command.tuned_family:
        return command.own
    usual = (defaults.plain, defaults.tuned, *defaults.groups.values())
    return [key for key, value in settings.items() if all(value != x.get(key, ...) for x in usual)]


def _announce(heading: str, settings: Flat) -> None:
    if settings:
        pairs = (f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in settings.items())
        say(wrapped(f"{heading}: {' '.join(pairs)}".replace('"', "")))


def _train_in_folder(training: Training, found: dict[str, str], startup_seconds: float) -> None:
    """Claim the folder, check that its run can go on, and train. `found` are the run's origins."""
    (run, algorithm, data, trainer_arguments), folder, _, owns_process = training
    with rank_zero_only(claiming)(folder.path) or nullcontext(), closing(data):
        folder.open()
        # A requeued job has written that folder itself.
        data.trust |= bool(folder.slurm_job) and folder.summary.get("slurm_job") == folder.slurm_job
        data.expected_device = expected_device(trainer_arguments)
        algorithm.compiles = run.compile
        budget = Budget(**{name: getattr(run, name) for name in BUDGETS})
        budget.add_seconds(startup_seconds)
        folder.add_contents(origins.contents(data))
        folder.add_origins(found, origins.CALLBACKS)
        if folder.last_checkpoint.exists():
            checkpoint = read_checkpoint(folder.path)
            stored = EnvSpec.from_plain(checkpoint["voltrl"]["policy"]["env_spec"])
            _require_same_task(folder, stored, data.env_spec)
            algorithm.on_load_checkpoint(checkpoint)
        _require_unfinished(folder, budget, algorithm.progress)
        folder.require_nothing_lost()
        rank_zero_only(folder.remove_drafts)()
        _fit(training, budget)

    limit = f" ({budget.stopped_by}={getattr(run, budget.stopped_by)})" if budget.stopped_by else ""
    limit = limit or ", stopped by a callback or a limit of the Trainer's"
    count = f"{algorithm.progress.env_steps:,} {'updates' if data.steps_are_updates else 'steps'}"
    say(f"Finished after {count} and {budget.seconds:.0f} s{limit}.")
    rank_zero_only(_say_findings)(folder, algorithm.progress.eval_score)
    advice = "voltrl.evaluate(run)" if data.evaluates else "voltrl.evaluate(run, env)"
    if owns_process:
        advice = _evaluation_command(folder.path, algorithm, data.env)
        advice += "" if data.evaluates else " env.id=ID"
    say(f"To evaluate it: {advice}")


def _say_findings(folder: RunFolder, score: float | None) -> None:
    random = folder.surveys.get("random", {})
    if (
        score is not None
        and (chance := random.get("score")) is not None
        and not random["is_opposed"]
    ):
        say(f"It scores {score:.4g} in evaluation, where random play scores {chance:.4g}.")
    # The run is whole, even if a callback has left its metrics in a form that cannot be read.
    with suppress(SetupError):
        for line in in_lines(diagnose(folder.path)):
            say(line)


def _fit(training: Training, budget: Budget) -> None:
    """Make the Trainer with the run's callbacks and loggers, and call its `fit`."""
    (run, algorithm, data, trainer_arguments), folder, _, owns_process = training
    continuing, start = folder.last_checkpoint.exists(), algorithm.progress.env_steps
    large = algorithm.mixes_precision and is_large(data.env_spec, algorithm.policy_settings)
    latest = LatestCheckpoint(folder.last_checkpoint, run.checkpoint)
    signals = SaveOnSignal(latest, training.how_to_continue, owns_process)
    metrics = MetricsFile(folder.path, algorithm.axes)
    best = BestCheckpoints(folder.last_checkpoint.parent, run.checkpoint.keep_best)
    callbacks: list[Callback] = [budget, EvaluateBeside(best, latest), LearnerThreads(run.threads)]
    if run.init_from is not None and not continuing:
        callbacks.append(WarmStart(run.init_from, algorithm))
        folder.origins |= origins.starting_weights(run.init_from)
    if run.logger.clip_every_steps is not None:
        callbacks.append(Clips(folder.path / "clips", run.logger))
    if run.registry.name is not None:
        callbacks.append(Publish(run.registry, folder))
    # Saving comes after the other callbacks, so that a saved update leaves them nothing to do.
    callbacks += [RunSummary(folder, budget, metrics, signals), latest, signals, best]
    callbacks.append(Surveys(folder))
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
        sequel = f"To go on from {saved:,} steps, {training.how_to_continue()}"
        # After a signal, whatever else goes wrong is only the other processes going down.
        if signals.received:
            say(f"Interrupted. {sequel}")
            raise SystemExit(
                error.code if isinstance(error, Stopped) else 128 + signals.received
            ) from None
        if isinstance(error, WorkersLost):
            text = f"{error}\n{sequel}"
            raise (SystemExit(f"Error: {text}") if owns_process else WorkersLost(text)) from None
        if full := lack_of_space(error):
            raise SetupError(f"Cannot save: {full.strerror}. Free some space. {sequel}") from error
        if saved and not isinstance(error, SetupError):
            error.add_note(sequel)
        raise
    finally:
        release_callbacks(listed(trainer_arguments["callbacks"]))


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


def _require_unfinished(folder: RunFolder, budget: Budget, progress: Progress) -> None:
    """A finished run goes on only if what stopped it has changed, and no other limit is met."""
    summary = folder.summary
    if summary.get("status") != "finished":
        return
    stopped_by, changed = summary.get("stopped_by"), folder.changed_settings()
    done = replace(progress, env_steps=summary["env_steps"], episodes=summary["episodes"])
    limit = (
        stopped_by
        if stopped_by in BUDGETS and stopped_by not in changed
        else budget.met(done, summary["wall_seconds"])
    )
    # A callback or the Trainer may have stopped it.
    if limit is None and any(key in BUDGETS or key.startswith("trainer.") for key in changed):
        return
    extend = f"Raise {limit or 'a budget'}"
    raise _AlreadyFinished(
        f"{folder.path} is finished: it has {summary['env_steps']:,} steps, and ended on "
        f"{folder.ended_at():%Y-%m-%d at %H:%M}. {extend} to extend it, or give another run_dir "
        "to start anew."
    )


def _evaluation_command(run: Path, algorithm: Algorithm, env: EnvSettings) -> str:
    module = env.id_module()
    trust = bool(env.for_eval().user_code()) or algorithm.policy_settings.has_own_encoder
    trust |= not all(is_installed(class_path(cls)) for cls in (algorithm.network_class, type(env)))
    trust |= module is not None and lies_with(module, run.absolute())
    return _command_line("eval", run, trust)


def _command_line(command: str, run: Path, trust: bool) -> str:
    """A voltrl command on a run, as the user can paste it into a shell."""
    # `make train` runs in an environment that is not activated, where `voltrl` is not on the path.
    beside_python = Path(sys.executable).with_name("voltrl")
    program = "voltrl" if shutil.which("voltrl") else os.path.relpath(beside_python)
    return shlex.join([program, command, str(run), *["--trust"] * trust])


@rank_zero_only
def _run_closing_commands(algorithm: Algorithm, env: EnvSettings, folder: Path) -> None:
    for words in env.closing_commands:
        # Only code that this command named is trusted. The checkpoint may be a stranger's.
        named = [class_path(type(env)), env.id, *env.user_code()]
        named += user_code(algorithm.policy.describe())
        whole = [*words, str(folder.absolute())]
        try:
            import_object(offered("commands")[whole[0]][1])(
                [*whole[1:], *(f"--named={name}" for name in named)]
            )
        except SetupError as error:
            print(f"{error}\nThe run is saved. Then run: voltrl {shlex.join(whole)}")


def _quiet_libraries() -> None:
    """Drop the libraries' advice that does not apply here."""
    for library in ("lightning.pytorch", "lightning.fabric", "torchrl"):
        logging.getLogger(library).setLevel(logging.WARNING)
    for advice in (
        "Checkpoint directory .* exists and is not empty",
        "You're resuming from a checkpoint that ended before the epoch ended",
        r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    ):
        warnings.filterwarnings("ignore", advice)
