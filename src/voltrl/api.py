"""`voltrl.train`, `voltrl.evaluate` and the other commands, as Python functions."""

import gc
import math
import os
import signal
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from voltrl import presets
from voltrl.envs.detecting import as_env_settings
from voltrl.evaluation.checking import EnvChecker
from voltrl.evaluation.episodes import TRAINED_ON, measure, own_streams
from voltrl.evaluation.metrics import without_nan
from voltrl.policies.policy import Policy
from voltrl.policies.stored import policy_from, read_checkpoint
from voltrl.runs import comparing, matching
from voltrl.runs.continuing import resumed
from voltrl.runs.diagnosis import Finding, diagnose
from voltrl.runs.failures import explaining_failures
from voltrl.runs.folder import holds_work, recorded_defaults, stored_settings
from voltrl.runs.keys import ALIASES, OBJECT_KEYS, as_stored, unknown_setting
from voltrl.runs.playing import is_run, kwargs_in, prepare
from voltrl.runs.resolver import Command, resolve_call
from voltrl.runs.stored import read_record
from voltrl.settings import AlgoSettings, EnvSettings, SetupError
from voltrl.settings.ranges import Settings
from voltrl.utils.flat import Flat, flatten, scalars
from voltrl.utils.imports import class_path, untagged
from voltrl.utils.machine import one_torch_thread, usable_cores
from voltrl.utils.objects import as_plain, forget, name_of, with_named_paths
from voltrl.utils.printing import wrapped

# Only `train` imports Lightning, which takes seconds.
if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from voltrl.runs.building import Parts
    from voltrl.runs.search.searching import Search
    from voltrl.runs.training import Training

_DEFAULT: Any = ...
# What a small policy and the collector cost for each step of a whole batch.
_SECONDS_PER_BATCH_STEP = 4e-4
_FEWEST_ENVS_EACH, _MOST_ENVS_EACH = 4, 64


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    dir: Path
    """The run folder."""
    score: float | None
    """The score of the last evaluation, whose episodes took no part in deciding when to stop."""
    policy: Policy = field(repr=False)
    """The last policy."""
    env: EnvSettings = field(repr=False)
    """The environment that it was trained on, which `voltrl.evaluate` plays by default."""

    def __post_init__(self) -> None:
        TRAINED_ON[self.policy] = self.env

    def __fspath__(self) -> str:
        return os.fspath(self.dir)

    def diagnose(self) -> list[Finding]:
        """Why the policy is not better: each finding has a `kind`, `evidence` and `advice`."""
        return diagnose(self.dir)

    def plot(self, *metrics: str) -> Any:
        """A Matplotlib figure with a row for each metric, or else for `eval/score`."""
        from voltrl.runs import curves

        rows = [
            (metric, comparing.group_runs(comparing.read_runs([self.dir], metric)))
            for metric in metrics or ["eval/score"]
        ]
        figure: Any = curves.figure_of(rows)
        figure.savefig(png := BytesIO(), format="png")
        # A notebook shows it by this, whether or not pyplot has been imported.
        figure._repr_png_ = png.getvalue
        return figure


def train(
    env: Any,
    algo: str | AlgoSettings = _DEFAULT,
    total_steps: int | None = _DEFAULT,
    seed: int = _DEFAULT,
    run_dir: str | os.PathLike[str] | None = _DEFAULT,
    callbacks: "Sequence[Callback] | Callback | None" = (),
    settings: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    trust: bool = False,
    **top_level: Any,
) -> Run:
    """Train as `voltrl train` does, with the same tuned settings and run folder.

    A class or a function makes `env.num_envs` environments with `env.kwargs`; a function is first
    called twice, to see what it makes, except that under `env.single_instance` it is called only
    once in all. An instance is copied as it is at that moment, and is not stepped
    itself. One that cannot be copied serves as a single instance, and is left open.

    An interruption saves the run and raises `KeyboardInterrupt`. A finished `run_dir` raises
    `SetupError` unless its budget is raised or `resume` is set, and refuses an instance or a
    function with other arguments than it had. The program's random streams are left as they were,
    and the replay buffers are freed. A `ModelCheckpoint` without a `dirpath` writes to
    `metrics/checkpoints/` in the run folder.

    A folder does not store a notebook's class, a lambda or an instance. So `voltrl eval` needs a
    replacement for it as `env.id=`, and `voltrl resume` refuses such a run, and one that had
    callbacks.

    Args:
        env: a Gymnasium id or a choice of `env=`; a Gymnasium, PettingZoo or TorchRL environment,
            its class, or a function that makes one; or an `EnvSettings`; or None, with a `dataset`.
        algo: a choice of `algo=`, or its settings. `configs/python.yaml` has the default.
        total_steps, seed, run_dir: as on the command line, and with its defaults.
        callbacks: Lightning callbacks.
        settings: any keys of the command line, such as `{"algo.lr": 1e-3, "policy": "lstm"}`. A
            class or a function may stand where the command takes an import path.
        resume: go on with the run in `run_dir`, under its stored settings where none are given, and
            return it even if it is finished. If the folder holds no run, one is started.
        trust: let that folder's settings and checkpoint run the code that they name.
        top_level: settings without a dot, such as `workers=2` or `init_from=run`. `collector`,
            `replay_buffer` and `dataset` go to the DataModule.
    """
    from voltrl.runs import training

    began = time.monotonic()
    if "callback" in top_level:
        raise SetupError("callback is not a setting. Did you mean callbacks?")
    named = {"algo": algo, "total_steps": total_steps, "seed": seed, "run_dir": run_dir}
    with _leaving_the_process_as_it_was(), explaining_failures(), ExitStack() as stack:
        choices, values = _choices_and_keys(env, settings or {}, named | top_level)
        for key in (key for key in OBJECT_KEYS if not isinstance(values.get(key), str | None)):
            values[key] = name_of(values[key])
            stack.callback(forget, values[key])
        if not isinstance(values.get("dataset"), str | os.PathLike | None):
            values["dataset"] = name_of(values["dataset"])
            stack.callback(forget, values["dataset"])
        # Objects for the Trainer say how to watch a run, so they are not recorded as its settings.
        objects = {k: v for k, v in values.items() if k.startswith("trainer.") and _has_objects(v)}
        keys = {key: as_plain(value) for key, value in values.items() if key not in objects}
        command = resolve_call(choices, keys)
        if keys.get("replay_buffer") and "algo.n_step" in command.defaults.plain:
            # A TorchRL buffer gives single transitions, so targets are of one step by default.
            command = resolve_call(choices, {"algo.n_step": 1} | keys)
        command = replace(command, trust=bool(trust))
        if resume:
            command = _with_stored_settings(command, choices, values)
        give_objects = partial(_give_objects, values, objects, callbacks)
        caller = training.Caller(give_objects, accepts_finished=resume)
        return _finished_run(training.train(command, began, caller))


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 100,
    deterministic: bool | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """What `voltrl eval --json` prints: `episodes`, `return_mean`, `return_sem` and other metrics.

    Another environment than the run's own, which includes any instance or lambda, takes from the
    run only `env.score`, `env.info_sums`, `env.max_items`, `env.critic_only` and
    `env.obey_observed_mask`. If the run had wrappers, give `env.wrappers` with it, even as `[]`. A
    fixed list of episodes is played at most once, and `episodes` is the true count.

    Args:
        policy: a player. That is a policy, a run, an algorithm or whatever `voltrl.load` takes;
            "random"; an object with `predict`; or a function `choose(observation, mask)`.
        env: whatever `voltrl.train` takes. A run or a path has its own. Given the run's own id,
            class or function, it is made with the run's settings, arguments and wrappers.
        episodes: how many to play.
        deterministic: take the likeliest action. By default, as the run's evaluations did.
        seed: chooses the episodes. By default it is the run's.
        settings: keys of the command line that begin with `env.`, and `eval.max_episode_steps`.
        trust: allow importing the classes and functions that a stored run names.
    """
    with own_streams():
        play = prepare(policy, env, episodes, deterministic, seed, settings, trust)
        return without_nan(measure(play.player, play.env.for_eval(), play.seed, play.settings))


def compare(
    players: Mapping[str, Any],
    env: Any = None,
    episodes: int = 100,
    deterministic: bool | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> dict[str, dict[str, Any]]:
    """Play all the players on the same seeds, print which are better, and return their results.

    Each name gets what `evaluate` gives, with the `difference` of its score from the first
    player's, that difference's standard error as `difference_sem`, and a `verdict`: "better",
    "worse" or "within noise". All play with the environment's settings of the first run among them.
    The arguments are those of `evaluate`.
    """
    if not isinstance(players, Mapping):
        raise SetupError("Give the players by name, as in {'rule': choose, 'trained': run}.")
    options = (episodes, deterministic, seed, settings, trust)
    with own_streams(), explaining_failures():
        runs = {name: prepare(x, env, *options) for name, x in players.items() if is_run(x)}
        # The others play where the runs do, and not in the environment with its default arguments.
        place = next((play.env for play in runs.values()), env)
        plays = {name: runs.get(name) or prepare(x, place, *options) for name, x in players.items()}
        print(matching.in_words(results := matching.compare(plays)))
    return results


def collect(
    player: Any,
    env: Any,
    episodes: int,
    path: str | os.PathLike[str],
    deterministic: bool | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Path:
    """Record episodes as a Minari data set in a new folder, and return that folder's path.

    The other arguments are those of `evaluate`.
    """
    from voltrl.evaluation import collecting

    with own_streams(), explaining_failures():
        play = prepare(player, env, episodes, deterministic, seed, settings, trust)
        collecting.collect(*play, folder := Path(path).expanduser())
    return folder


def tune(
    env: Any,
    algo: str | AlgoSettings = _DEFAULT,
    trials: int = 30,
    total_steps: int | None = _DEFAULT,
    seed: int = _DEFAULT,
    run_dir: str | os.PathLike[str] | None = _DEFAULT,
    settings: Mapping[str, Any] | None = None,
    *,
    space: Mapping[str, Any] | None = None,
    seeds: int = 5,
    jobs: int | None = None,
    sampler: Any = None,
    **top_level: Any,
) -> "Search":
    """Search for better settings, as `voltrl tune` does. The result's `settings` go to `train`.

    Args:
        env, algo, total_steps, seed, settings, top_level: as for `train`, for each trial. The
            search leaves alone whatever they set.
        trials: how many runs to try in all. The first has the defaults.
        run_dir: the search's folder. Given again, the search goes on.
        space: for each setting to vary, a list of values, or Optuna's `FloatDistribution` or
            `IntDistribution`. By default it is the algorithm's own.
        seeds: on how many new seeds the winner and the defaults are then compared.
        jobs: how many runs train at a time. By default there is one for each core.
        sampler: one of Optuna's, in place of its TPE.
    """
    from voltrl.runs.search.searching import Task, search

    named = {"algo": algo, "total_steps": total_steps, "seed": seed, "run_dir": run_dir}
    given = {key: value for key, value in (named | top_level).items() if value is not _DEFAULT}
    arguments = (env, {**(settings or {}), **given})
    task = Task(partial(_command_of_trial, *arguments), partial(_train_trial, *arguments))
    with _leaving_the_process_as_it_was(), explaining_failures():
        return search(task, trials, space, seeds, jobs, sampler)


def check(env: Any, steps: int = 2500, seconds: float = 20) -> list[str]:
    """Print what `voltrl check` would, and return the problems that are certain.

    Args:
        env: whatever `voltrl.train` takes.
        steps, seconds: how long each of a few copies is played, at most.
    """
    with explaining_failures(), one_torch_thread():
        checker = EnvChecker(as_env_settings(env), steps, seconds)

    for name, group in checker.env_spec.groups.items() if checker.env_spec else ():
        _say(f"{name} ({group.agents}): sees {group.observation}, and chooses {group.action}.")
    _say(f"Played {checker.steps:,} steps and {len(checker.lengths):,} whole episodes.")
    if each := checker.seconds_per_step:
        advice = "" if checker.single_instance else f" Try {_suggestion(each)}."
        _say(f"It takes {1 / each:,.0f} steps a second on one core.{advice}")
    for certain, text in checker.findings:
        _say(f"{'Problem' if certain else 'Warning'}: {text}")
    if not checker.findings:
        _say("Nothing is amiss.")
    return [text for certain, text in checker.findings if certain]


# Training


@contextmanager
def _leaving_the_process_as_it_was() -> Iterator[None]:
    threads, variables = torch.get_num_threads(), dict(os.environ)
    try:
        with own_streams():
            yield
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        torch.set_num_threads(threads)
        for name in os.environ.keys() - variables:
            del os.environ[name]
        os.environ.update(variables)
        # The Trainer, the algorithm and the replay buffers refer to one another.
        gc.collect()


def _command_of_trial(env: Any, given: Flat, settings: Flat) -> Command:
    choices, values = _choices_and_keys(env, given, settings)
    watching = [k for k, x in values.items() if k.startswith("trainer.") and _has_objects(x)]
    keys = {key: value for key, value in values.items() if key not in (*watching, "callbacks")}
    if not isinstance(keys.get("dataset"), str | os.PathLike | None):
        keys["dataset"] = name_of(keys["dataset"])
    return resolve_call(choices, {key: as_plain(value) for key, value in keys.items()})


def _train_trial(env: Any, given: Flat, settings: Flat) -> None:
    given = dict(given)
    train(env, callbacks=given.pop("callbacks", ()), settings=given | settings)


def _finished_run(training: "Training") -> Run:
    algorithm, folder = training.parts.algorithm, training.folder.path
    checkpoint = read_checkpoint(folder)
    named_here = [algorithm.policy_settings.encoder, class_path(algorithm.network_class)]
    stored = checkpoint["voltrl"]["policy"]["settings"]
    if untagged(stored["encoder"]) == untagged(named_here[0]):
        # A finished run's checkpoint has the name that an earlier process gave the encoder.
        stored["encoder"] = named_here[0]
    score = read_record(folder / "summary.json")["eval_score"]
    policy = policy_from(checkpoint, named_here)
    return Run(folder.absolute(), score, policy, training.parts.data.env)


def _with_stored_settings(command: Command, choices: presets.Choices, values: Flat) -> Command:
    """The settings of the run in `run_dir`, and over them all that the call has chosen."""
    if not command.config["run_dir"]:
        raise SetupError("resume=True needs the run to go on with. Name its folder as run_dir.")
    if not holds_work(folder := Path(command.config["run_dir"]).expanduser()):
        return command
    keys = {*as_stored(values), "env.class_path"}
    for choice, preset in command.defaults.groups.items():
        keys |= preset.keys() if choice.partition("=")[0] in choices else set()
    keys |= {"model.class_path", "data.class_path"} if "algo" in choices else set()
    keys |= {"model.class_path"} if "module" in values else set()
    starts, stored = tuple(f"{key}." for key in keys), stored_settings(folder)
    chosen = {key: x for key, x in flatten(command.config).items() if f"{key}.".startswith(starts)}
    began_with = recorded_defaults(folder) or command.defaults
    other_algo = "algo" in choices and began_with.classes[0] != command.defaults.classes[0]
    if other_algo or any(chosen[k] != stored.get(k) for k in chosen if k.endswith("class_path")):
        # The folder will refuse this command, and name the differences.
        return command
    return resumed(folder, chosen, command.trust)


def _choices_and_keys(
    env: Any, settings: Mapping[str, Any], named: Flat
) -> tuple[presets.Choices, Flat]:
    """The choice for each group, and the other settings under their dotted keys."""
    given = [*settings.items(), *(pair for pair in named.items() if pair[1] is not _DEFAULT)]
    pairs = [pair for key, value in given for pair in _spread(key, value)]
    if "env" in dict(pairs):
        raise SetupError("The environment is train's first argument. Take env out of settings.")
    if env is None or (isinstance(env, str) and env in presets.names("env")):
        pairs.insert(0, ("env", env or "none"))
    else:
        chosen = {key.removeprefix("env."): value for key, value in pairs}
        pairs[:0] = _spread("env", as_env_settings(env, kwargs_in(dict(pairs)), chosen))
    values = dict(pairs)
    choices = {group: values.pop(group) for group in presets.GROUPS if group in values}
    if isinstance(module := values.get("module"), type):
        values["module"] = f"{module.__module__}.{module.__qualname__}"
    if isinstance(run := values.get("init_from"), Run) and run.policy.settings.has_own_encoder:
        # The program has imported that encoder already, so it needs no trust.
        values.setdefault("policy.encoder", run.policy.settings.encoder)
    return choices, values


def _spread(key: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The dotted keys that a settings object or a nested dict stands for."""
    key = ALIASES.get(key := str(key).lstrip("+"), key)
    if isinstance(value, AlgoSettings | EnvSettings):
        yield key, type(value)
    if isinstance(value, Settings):
        value = {name: getattr(value, name) for name in value.given_fields()}
    is_whole = "kwargs." in key or key.startswith("trainer.") or key in (*OBJECT_KEYS, "dataset")
    if isinstance(value, Mapping) and not is_whole:
        yield from (pair for name, x in value.items() for pair in _spread(f"{key}.{name}", x))
    elif key in presets.GROUPS and not isinstance(value, str | None):
        policy = "init_from" if isinstance(value, Policy | Run) else None
        instead = {"algo": "module", "logger": "trainer.logger", "policy": policy}.get(key)
        other = f", or pass this as {instead}" if instead else ""
        if key == "policy" and isinstance(value, torch.nn.Module) and not instead:
            other = ", or name an encoder's class as policy.encoder"
        raise SetupError(f"{key} cannot take {value!r:.60}. Give the name of a choice{other}.")
    else:
        yield key, value


def _has_objects(value: Any) -> bool:
    return not all(isinstance(x, str | int | float | None) for x in scalars(value))


def _give_objects(values: Flat, for_trainer: Flat, callbacks: Any, parts: "Parts") -> None:
    """Put in the program's own objects, for which the config has only names."""
    from lightning.pytorch import Callback

    from voltrl.runs.trainer import listed

    if wrong := [each for each in listed(callbacks) if not isinstance(each, Callback)]:
        kind = type(wrong[0]).__name__
        raise SetupError(f"callbacks has a {kind}. Give instances of lightning.Callback.")
    env: Any = parts.data.env
    algorithm: Any = parts.algorithm
    trainer = parts.trainer_arguments
    if kwargs := kwargs_in(values):
        env.kwargs = env.kwargs | kwargs
    if "env.wrappers" in values:
        env.wrappers = with_named_paths(values["env.wrappers"])
    if "algo.extensions" in values:
        algorithm.algo.extensions = with_named_paths(values["algo.extensions"])
    for key, value in for_trainer.items():
        if (name := key.removeprefix("trainer.")) not in trainer:
            raise unknown_setting(key)
        trainer[name] = value
    trainer["callbacks"] = [*listed(trainer["callbacks"]), *listed(callbacks)]
    devices = trainer["devices"]
    several = len(devices) > 1 if isinstance(devices, list) else str(devices) not in ("1", "auto")
    if several and not hasattr(sys.modules["__main__"], "__file__"):
        raise SetupError(
            "Each device runs the program again, which a notebook cannot. Use a script."
        )


# Checking


def _suggestion(seconds_per_step: float) -> str:
    """Settings with enough environments to outweigh the policy's cost, and workers to run them."""
    each = 2 ** math.ceil(math.log2(_SECONDS_PER_BATCH_STEP / seconds_per_step))
    each, cores = min(max(each, _FEWEST_ENVS_EACH), _MOST_ENVS_EACH), usable_cores()
    workers = cores if each == _FEWEST_ENVS_EACH else cores // 2
    return f"workers={workers if cores > 1 else 0} env.num_envs={each * max(workers, 1)}"


def _say(text: str) -> None:
    print(wrapped(textwrap.shorten(text, 600)))
