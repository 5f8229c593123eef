"""From a player and an environment, as a program gives them, to what is needed to play."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from voltrl.envs.detecting import as_env_settings
from voltrl.evaluation.episodes import TRAINED_ON, require_same_rivals
from voltrl.evaluation.players import is_player
from voltrl.policies.policy import Policy
from voltrl.policies.stored import policy_from, read_checkpoint
from voltrl.runs.received import stored_env
from voltrl.runs.stored import require_no_wrappers
from voltrl.settings import EnvSettings, EvalSettings, SetupError
from voltrl.utils.errors import suggest
from voltrl.utils.flat import texts
from voltrl.utils.imports import GIVEN, class_path
from voltrl.utils.objects import as_plain, same_object, with_named_paths
from voltrl.utils.trust import require_trust

# The settings that say how an environment is measured and shown to the policy, not what it is.
_OF_THE_RUN = {"score", "info_sums", "max_items", "critic_only", "obey_observed_mask"}


class Play(NamedTuple):
    """A player, where it is to play, and how."""

    player: Any
    env: EnvSettings
    seed: int
    settings: EvalSettings


def prepare(
    given: Any,
    env: Any,
    episodes: int,
    deterministic: bool | None,
    seed: int | None,
    settings: Mapping[str, Any] | None,
    trust: bool,
) -> Play:
    """The arguments are those of `voltrl.evaluate`. A run fills in what they leave out."""
    changes = dict(settings or {})
    cut = changes.pop("eval.max_episode_steps", EvalSettings.max_episode_steps)
    if other := [key for key in changes if not key.startswith("env.")]:
        raise SetupError(f"{other[0]} cannot be changed here. Give only keys that begin with env.")
    typed = texts(as_plain(changes))
    named = {*typed, *(str(Path(text).absolute()) for text in typed), *GIVEN}
    source, own = given, None
    if isinstance(getattr(given, "policy", None), Policy):
        source, own = given.policy, getattr(given, "env", None)
    player = source
    if not is_player(source):
        if not isinstance(source, str | os.PathLike):
            raise SetupError(
                f"A {type(source).__name__} cannot play. Give a run, a policy, a path, 'random', "
                "an object with predict, or a function choose(observation, mask)."
            )
        player = policy_from(read_checkpoint(source), trust or named)
    elif env is None and own is None:
        raise SetupError("Only a run knows its environment. Give one as the argument env.")

    is_policy = isinstance(player, Policy)
    run = player.run_settings if is_policy else {}
    own = own or (TRAINED_ON.get(player) if is_policy else None)
    stored = run.get("env") or {"class_path": "", "init_args": {}, "lost": []}
    if env is not None:
        made = _given_env(env, stored, own, changes)
    else:
        made = own or stored_env(source, stored, as_plain(changes), trust or named)
    chosen = set() if env is None else {f"env.{name}" for name in made.given_fields()}
    named.update(made.user_code(), own.user_code() if own else ())
    made = replace(made, **_changed(made, _inherited(made, stored, own, chosen, changes), changes))
    if getattr(made, "wrappers", None) == [] and "env.wrappers" not in {*chosen, *changes}:
        require_no_wrappers(stored, "The policy")
    for path in made.user_code():
        require_trust(path, trust or {*named, *GIVEN})
    if is_policy:
        require_same_rivals(player, made, {*chosen, *changes})
    usual = (run.get("eval") or {}).get("deterministic", EvalSettings.deterministic)
    evaluation = EvalSettings(
        episodes=episodes,
        deterministic=usual if deterministic is None else deterministic,
        max_episode_steps=cut,
    )
    return Play(player, made, run.get("seed", 0) if seed is None else seed, evaluation)


def is_run(given: Any) -> bool:
    """Whether a player was trained by voltrl, and so brings its environment's settings."""
    return isinstance(getattr(given, "policy", given), Policy) or not is_player(given)


def kwargs_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The environment's arguments among dotted settings."""
    each = ((key.partition("env.kwargs."), value) for key, value in settings.items())
    return settings.get("env.kwargs", {}) | {name: x for (_, _, name), x in each if name}


def _given_env(
    env: Any, stored: dict[str, Any], own: EnvSettings | None, changes: dict[str, Any]
) -> EnvSettings:
    """Settings for the caller's environment. The run's own function gets the run's arguments."""
    then, kwargs = vars(own) if own else stored["init_args"], kwargs_in(changes)
    is_named = isinstance(env, str) or hasattr(env, "__name__")
    is_own = is_named and same_object(as_plain(env), then.get("id", ""))
    if is_own and "env.kwargs" not in changes:
        kwargs = then.get("kwargs", {}) | kwargs
    chosen = {key.removeprefix("env."): value for key, value in changes.items()}
    return as_env_settings(env, kwargs, (then if is_own else {}) | chosen)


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
    """The values of the environment's fields, with the caller's changes."""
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
