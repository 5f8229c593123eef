"""The keys of settings: which exist, their other names, and where `config.yaml` has them.

A user types `algo.lr`. A *config*, which is what `config.yaml` holds, is in the Lightning CLI's
format, and has that setting at `model.init_args.algo.lr`.
"""

from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from voltrl.plugins import offered
from voltrl.presets import GROUPS
from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.run import MachineSettings, RunSettings
from voltrl.utils.errors import SetupError
from voltrl.utils.flat import Flat, Tree, defaults_of

ALIASES = {"env.eval_opponent": "env.rival", "env.eval_opponents": "env.other_rivals"}
"""Other names under which a setting may be given."""
STABLE_BASELINES = {
    "learning_rate": "algo.lr",
    "n_steps": "rollout.steps",
    "batch_size": "algo.minibatch_size",
    "n_epochs": "algo.epochs",
    "clip_range": "algo.clip",
    "clip_range_vf": "algo.value_clip",
    "ent_coef": "algo.entropy_weight",
    "vf_coef": "algo.value_weight",
    "normalize_advantage": "algo.normalize_advantages",
    "n_envs": "env.num_envs",
    "total_timesteps": "total_steps",
    "net_arch": "policy.hidden",
    "activation_fn": "policy.activation",
    "features_extractor_class": "policy.encoder",
    "log_std_init": "policy.initial_std",
    "lstm_hidden_size": "policy.memory_size",
    "norm_obs": "policy.normalize_vectors",
    "buffer_size": "replay.capacity",
    "learning_starts": "replay.warmup",
    "gradient_steps": "replay.updates_per_step",
    "train_freq": "rollout.steps",
    "target_update_interval": "algo.target_every",
    "exploration_fraction": "algo.epsilon_steps",
    "exploration_initial_eps": "algo.initial_epsilon",
    "exploration_final_eps": "algo.final_epsilon",
    "eval_freq": "eval.every_steps",
    "n_eval_episodes": "eval.episodes",
    "device": "accelerator",
}
"""Stable-Baselines3's names, each with our nearest setting, whose units may differ."""
BUDGETS = ("total_steps", "total_episodes", "total_updates", "max_seconds", "stop_at_score")
MACHINE_KEYS = tuple(setting.name for setting in fields(MachineSettings))
"""Arguments of the Trainer that a user may give without `trainer.`."""
OBJECT_KEYS = ("collector", "replay_buffer")
"""Arguments of a DataModule that take a TorchRL object. A config has its name or import path."""
_TOP_LEVEL = ("model", "data", "trainer", *(setting.name for setting in fields(RunSettings)))
_MAY_CHANGE = (
    *("run_dir", "name", *BUDGETS, "accelerator", "strategy", "devices", "num_nodes"),
    *("threads", "workers", "backend", "worker", "trainer", "compile", "env.device"),
    *("logger", "checkpoint", "registry", "eval", "replay.memmap_dir"),
    # If this setting changes which actions are allowed, the check of the spaces refuses the run.
    "env.obey_observed_mask",
)


def sections(algo: type[AlgoSettings] = AlgoSettings, *envs: type) -> list[tuple[str, type]]:
    """The classes that declare a command's settings, each after the prefix of its keys."""
    top = (("", cls) for cls in (RunSettings, MachineSettings, algo.data_settings))
    return [*top, ("policy.", algo.policy_settings), ("algo.", algo), *(("env.", x) for x in envs)]


def all_defaults(*classes: Any) -> Flat:
    """The default of every setting under an algorithm's and some environments' settings classes."""
    return {k: v for prefix, cls in sections(*classes) for k, v in defaults_of(cls, prefix).items()}


def known_keys() -> set[str]:
    """The settings of all algorithms and environments."""
    keys = set(all_defaults(AlgoSettings, *offered("envs").values()))
    algos = [kind for algo in offered("algos").values() for kind in (algo, algo.with_dataset())]
    return keys.union(["module"], *map(all_defaults, algos))


def may_change(key: str) -> bool:
    """Whether a run may continue with another value of this setting."""
    # The optimiser's state is of a kind that suits the precision.
    return key != "trainer.precision" and not {key, key.partition(".")[0]}.isdisjoint(_MAY_CHANGE)


def as_stored(values: Flat) -> Flat:
    """Settings under the keys that `flatten` gives them in a config."""
    return {
        "trainer." * (key in MACHINE_KEYS) + key.removeprefix("module_kwargs."): value
        for key, value in values.items()
    }


def put(config: Tree, key: str, value: Any) -> None:
    """Change a setting in a config, by the key that `flatten` gives it."""
    section, _, rest = key.partition(".")
    if section == "env":
        within = "" if rest == "class_path" else "init_args."
        whole = f"data.init_args.env.{within}{rest}"
    elif section in _TOP_LEVEL:
        whole = key
    else:
        of_model = section in ("algo", "policy", *config.get("model", {}).get("init_args", {}))
        whole = f"{'model' if of_model else 'data'}.init_args.{key}"
    *parents, name = whole.split(".")
    for parent in parents:
        config[parent] = config.get(parent) or {}
        if not isinstance(config := config[parent], dict):
            raise unknown_setting(key)
    if isinstance(config.get(name), dict) and not isinstance(value, dict):
        raise SetupError(f"A run cannot go on with another {key}. Start one with init_from.")
    config[name] = value


def unknown_setting(key: str) -> SetupError:
    """The error for a key that the chosen classes lack, with the nearest one that exists."""
    if key.startswith("trainer."):
        return SetupError(f"{key} is not an argument of Lightning's Trainer. Check its spelling.")
    known = {*known_keys(), *GROUPS, *OBJECT_KEYS}
    name = key.rpartition(".")[2]
    if key in known:
        chosen = "env" if key.startswith("env.") else "algo"
        text = f"{key} does not apply to the chosen {chosen}. Choose another, or drop it."
        if name in STABLE_BASELINES:
            text += f" Stable-Baselines3's {name} is {STABLE_BASELINES[name]}."
        return SetupError(text)
    others = STABLE_BASELINES | {alias.rpartition(".")[2]: to for alias, to in ALIASES.items()}
    misplaced = sorted(each for each in known if each.rpartition(".")[2] == name)
    translated = [others[other] for other in get_close_matches(name, others, n=1, cutoff=0.9)]
    nearest = [*translated, *misplaced] or get_close_matches(key, known, n=1)
    hint = f"Did you mean {' or '.join(dict.fromkeys(nearest))}?" if nearest else ""
    return SetupError(
        f"{key} is not a setting. {hint or '`voltrl train --help --all` lists them.'}"
    )
