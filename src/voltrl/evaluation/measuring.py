"""A trained policy's results on episodes whose seeds training never used."""

import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

from voltrl.envs.detecting import as_env_settings
from voltrl.envs.making import sharing_if_needed
from voltrl.envs.saving import GlobalStreams
from voltrl.envs.seeds import Purpose, env_seeds, seed_global_streams
from voltrl.evaluation.episodes import Evaluator, env_count
from voltrl.evaluation.metrics import summarize, without_nan
from voltrl.policies.policy import Policy
from voltrl.policies.stored import load
from voltrl.settings import EnvSettings, EvalSettings, SetupError
from voltrl.settings.checks import suggest
from voltrl.settings.defaults import kwargs_in, texts
from voltrl.settings.importing import GIVEN, class_path
from voltrl.settings.objects import as_plain, keeping_names, with_named_paths
from voltrl.settings.trust import require_trust

# How a run measured its environment and showed it to the policy, as opposed to what that was.
_OF_THE_RUN = ("score", "info_sums", "max_items", "critic_only", "obey_observed_mask")
_OF_THE_CALL = ("kwargs", "wrappers")


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int = 100,
    deterministic: bool | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """What `voltrl eval --json` prints: `episodes`, `return_mean`, `return_sem` and other metrics.

    Args:
        policy: or a run, an algorithm, or whatever `voltrl.load` takes.
        env: whatever `voltrl.train` takes. A run has its own, with its arguments and wrappers.
        episodes: how many to play.
        deterministic: take the likeliest action. By default, as the run's evaluations did.
        seed: chooses the episodes. By default it is the run's.
        settings: keys of the command line that begin with `env.`, and `eval.max_episode_steps`.
    """
    if env is None and (env := getattr(policy, "env", None)) is None:
        raise SetupError("Only a run knows its environment. Call evaluate(policy, env).")
    policy = getattr(policy, "policy", policy)
    if not isinstance(policy, Policy | str | os.PathLike):
        raise SetupError(
            f"A {type(policy).__name__} cannot be evaluated. Give a run, a policy or a path."
        )
    policy = policy if isinstance(policy, Policy) else load(policy)
    changes, run = dict(settings or {}), policy.run_settings
    cut = changes.pop("eval.max_episode_steps", EvalSettings.max_episode_steps)
    if deterministic is None:
        deterministic = run.get("eval", {}).get("deterministic", True)
    made = _changed(as_env_settings(env, kwargs_in(changes)), changes, run.get("env", {}))
    evaluation = EvalSettings(episodes=episodes, deterministic=deterministic, max_episode_steps=cut)
    # A callback may call this in the middle of a run.
    before = GlobalStreams().state_dict()
    try:
        with keeping_names([made.id]):
            found = measure(
                policy, made.for_eval(), run.get("seed", 0) if seed is None else seed, evaluation
            )
    finally:
        GlobalStreams().load_state_dict(before)
    return without_nan(found)


def _changed(env: EnvSettings, changes: dict[str, Any], stored: dict[str, Any]) -> EnvSettings:
    known, then = {setting.name for setting in fields(env)}, stored.get("init_args", {})
    same = then.get("id") == env.id and stored["class_path"] == class_path(type(env))
    names = known - {*_OF_THE_CALL} if same else {*_OF_THE_RUN}
    values = {name: then[name] for name in names & known & then.keys() - {*env.given_fields()}}
    for key, value in changes.items():
        section, name, *_ = (*key.split("."), "")
        if section != "env" or name not in known:
            raise SetupError(
                f"{key} cannot be changed here. {suggest(key, (f'env.{n}' for n in known))}"
            )
        values[name] = with_named_paths(value) if name == "wrappers" else as_plain(value)
    if "kwargs" in values:
        values["kwargs"] = vars(env)["kwargs"] | kwargs_in(changes)
    named, env = {*env.user_code(), *texts(as_plain(changes)), *GIVEN}, replace(env, **values)
    for path in env.user_code():
        require_trust(path, named, "name it in settings")
    for name in _OF_THE_CALL if same else ():
        if then.get(name) and not getattr(env, name, True):
            text = f"The run had env.{name}={then[name]}, and this environment has none. "
            warnings.warn(text + "To play the run's own, call evaluate(run).", stacklevel=3)
    return env


def measure(policy: Policy, env: EnvSettings, seed: int, settings: EvalSettings) -> dict[str, Any]:
    return sharing_if_needed(env, lambda env: _measure(policy, env, seed, settings))


def _measure(policy: Policy, env: EnvSettings, seed: int, settings: EvalSettings) -> dict[str, Any]:
    seeds = env_seeds(seed, Purpose.TEST, 0, env_count(settings.episodes, env.num_envs))
    seed_global_streams(seeds[0])
    with closing(Evaluator(env, seeds, settings, learner=policy.device)) as evaluator:
        policy.env_spec.require_compatible(spec := evaluator.env_spec)
        if (trained := policy.env_spec.label) != spec.label:
            print(
                f"Note: it was trained on the {trained}, and this is the {spec.label}.",
                file=sys.stderr,
            )
        episodes = evaluator.play(policy, settings.episodes)
    metrics = summarize(episodes, spec.score)
    return {
        **({"label": spec.label} if spec.label else {}),
        "episodes": len(episodes),
        "return_mean": metrics.pop("return"),
        "return_sem": metrics.pop("return_sem"),
        **metrics,
    }
