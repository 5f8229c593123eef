"""`voltrl.evaluate`: the twin of `voltrl eval`, for a script or a notebook."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from voltrl.cli.stored_run import env_settings, require_trusted_env
from voltrl.envs.detecting import as_env_settings
from voltrl.evaluation.measuring import TRAINED_ON, measure, require_same_rivals
from voltrl.evaluation.metrics import without_nan
from voltrl.evaluation.streams import own_streams
from voltrl.plugins import is_installed
from voltrl.policies.policy import Policy
from voltrl.policies.stored import policy_from, read_checkpoint
from voltrl.settings import EnvSettings, EvalSettings, SetupError
from voltrl.settings.envs import require_no_wrappers
from voltrl.utils.errors import suggest
from voltrl.utils.flat import kwargs_in, texts
from voltrl.utils.imports import GIVEN, class_path
from voltrl.utils.objects import as_plain, same_object, with_named_paths
from voltrl.utils.trust import Trust, received_with, require_trust

# How a run measured its environment and showed it to the policy, as opposed to what that was.
_OF_THE_RUN = {"score", "info_sums", "max_items", "critic_only", "obey_observed_mask"}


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

    Args:
        policy: or a run, an algorithm, or whatever `voltrl.load` takes.
        env: whatever `voltrl.train` takes. A run or a path has its own. Given the run's own id,
            class or function, it is made with the run's settings, arguments and wrappers.
        episodes: how many to play.
        deterministic: take the likeliest action. By default, as the run's evaluations did.
        seed: chooses the episodes. By default it is the run's.
        settings: keys of the command line that begin with `env.`, and `eval.max_episode_steps`.
        trust: allow importing the classes and functions that a stored run names.
    """
    changes = dict(settings or {})
    cut = changes.pop("eval.max_episode_steps", EvalSettings.max_episode_steps)
    if other := [key for key in changes if not key.startswith("env.")]:
        raise SetupError(f"{other[0]} cannot be changed here. Give only keys that begin with env.")
    typed = texts(as_plain(changes))
    named = {*typed, *(str(Path(text).absolute()) for text in typed), *GIVEN}
    source, own = getattr(policy, "policy", policy), getattr(policy, "env", None)
    if not isinstance(source, Policy | str | os.PathLike):
        raise SetupError(
            f"A {type(source).__name__} cannot be evaluated. Give a run, a policy or a path."
        )
    if env is None and own is None and isinstance(source, Policy):
        raise SetupError("Only a run knows its environment. Call evaluate(policy, env).")
    with own_streams():
        policy = source
        if not isinstance(source, Policy):
            policy = policy_from(read_checkpoint(source), trust or named)
        run, own = policy.run_settings, own or TRAINED_ON.get(policy)
        stored = run.get("env", {"class_path": "", "init_args": {}, "lost": []})
        if env is not None:
            made = _given_env(env, stored, own, changes)
        else:
            made = own or _stored_env(source, stored, changes, trust or named)
        given = set() if env is None else {f"env.{name}" for name in made.given_fields()}
        named.update(made.user_code(), own.user_code() if own else ())
        made = replace(
            made, **_changed(made, _inherited(made, stored, own, given, changes), changes)
        )
        if getattr(made, "wrappers", None) == [] and "env.wrappers" not in {*given, *changes}:
            require_no_wrappers(stored, "The policy")
        for path in made.user_code():
            require_trust(path, trust or {*named, *GIVEN})
        require_same_rivals(policy, made, {*given, *changes})
        usual = run.get("eval", {}).get("deterministic", EvalSettings.deterministic)
        evaluation = EvalSettings(
            episodes=episodes,
            deterministic=usual if deterministic is None else deterministic,
            max_episode_steps=cut,
        )
        seed = run.get("seed", 0) if seed is None else seed
        return without_nan(measure(policy, made.for_eval(), seed, evaluation))


def _given_env(
    env: Any, stored: dict[str, Any], own: EnvSettings | None, changes: dict[str, Any]
) -> EnvSettings:
    """A function is called to see what it makes, and the run's own needs the run's arguments."""
    then, kwargs = vars(own) if own else stored["init_args"], kwargs_in(changes)
    is_named = isinstance(env, str) or hasattr(env, "__name__")
    if is_named and "env.kwargs" not in changes and same_object(as_plain(env), then.get("id", "")):
        kwargs = then.get("kwargs", {}) | kwargs
    return as_env_settings(env, kwargs)


def _stored_env(
    run: Any, stored: dict[str, Any], changes: dict[str, Any], trusted: Trust
) -> EnvSettings:
    if not is_installed(stored["class_path"]):
        require_trust(stored["class_path"], trusted)
    env = env_settings(stored, as_plain(changes))
    # Archives are passed around, so one may not even choose a module that is installed.
    if Path(run).suffix.lower() == ".zip" and env.id_module():
        require_trust(env.id, trusted)
    require_trusted_env(env, received_with(run), trusted)
    return env


def _inherited(
    env: EnvSettings,
    stored: dict[str, Any],
    own: EnvSettings | None,
    given: set[str],
    changes: dict[str, Any],
) -> dict[str, Any]:
    """The run's values of the settings that the caller has left alone."""
    then = stored["init_args"]
    names = then.keys() & {each.name for each in fields(env)}
    if stored["class_path"] != class_path(type(env)) or not same_object(then["id"], env.id):
        names &= _OF_THE_RUN
    values = {name: then[name] for name in names if f"env.{name}" not in {*given, *changes}}
    for key in stored["lost"]:
        if (name := key.split(".")[1]) in values and own:
            values[name] = getattr(own, name)
        elif name in values and not any(f"{key}.".startswith(f"{each}.") for each in changes):
            raise SetupError(
                f"{key} was an object that a checkpoint cannot hold. Give it in settings."
            )
    return values


def _changed(env: EnvSettings, values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    known, values = {each.name for each in fields(env)}, dict(values)
    for key, value in changes.items():
        if (name := key.split(".")[1]) not in known:
            raise SetupError(
                f"{key} cannot be changed here. {suggest(key, (f'env.{n}' for n in known))}"
            )
        if name == "kwargs":
            before = {} if "env.kwargs" in changes else values.get(name, vars(env)[name])
            values[name] = before | kwargs_in(changes)
        else:
            values[name] = with_named_paths(value) if name == "wrappers" else as_plain(value)
    return values
