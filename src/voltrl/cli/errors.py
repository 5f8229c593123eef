"""Hydra's and jsonargparse's errors, cut down to the cause and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from voltrl.plugins import offered
from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.run import all_defaults
from voltrl.utils.errors import SetupError, missing_extra, suggest
from voltrl.utils.flat import short_name

ALIASES = {"env.eval_opponent": "env.rival", "env.eval_opponents": "env.other_rivals"}
"""The command line takes these for the settings themselves."""
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text (quote a number, as in \"'5'\")",
    "list": "a list in square brackets",
    "NoneType": "null",
}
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
"""Help and errors point from these to the nearest setting, whose units may differ."""


def explain_hydra(error: Exception) -> SetupError:
    text = str(error)
    if "Could not find 'hydra/sweeper/optuna'" in text:
        return missing_extra("hydra/sweeper=optuna", "optuna")
    if missing := re.search(r"Could not find '(\w+)/(.*)'", text):
        group, choice = missing.groups()
        choices = re.findall(r"^\t([\w.-]+)$", text, re.MULTILINE)
        hint = f" For a Gymnasium id, use env=gym env.id={choice}." if group == "env" else ""
        return SetupError(f"{group}={choice} is unknown. {suggest(choice, choices)}{hint}")
    if unknown := re.search(r"Could not override '([^']*)'", text):
        return unknown_setting(unknown[1])
    if unreadable := re.search(r"Error parsing override '(.*)'", text):
        return SetupError(
            f"Cannot read {unreadable[1]}. Write each setting as KEY=VALUE, and quote a value "
            "with unusual characters, as in \"run_dir='runs/a (2)'\"."
        )
    return SetupError("\n".join(text.splitlines()[:5]))


def explain_jsonargparse(text: str) -> SetupError:
    """The innermost complaint, which jsonargparse wraps in one more per enclosing type."""
    *enclosing, innermost = re.split(r'Parser key "([^"]*)":', text)
    path = enclosing[1::2]
    if unknown := re.search(r"(?:Group '(.*)' does not accept option|Option) '([^']*)'", text):
        return unknown_setting(_key([*path, *filter(None, unknown.groups())]))
    # What follows the first value belongs to the enclosing types.
    value = re.search(r"(?:Got|Given) value: (.*)", innermost)
    complaint = innermost[: value.start()] if value else innermost
    types = re.findall(r"Expected a (?:<class '[\w.]*?(\w+)'>|typing.Literal\[(.*?)\])", complaint)
    if value and types and value[1][0] != "{" and not value[1].startswith("Namespace("):
        wanted = (
            _TYPE_WORDS.get(name, name) or "one of " + options.replace("'", "")
            for name, options in types
        )
        return SetupError(
            f"{_key(path)} cannot take {value[1]}. Give it {', or '.join(dict.fromkeys(wanted))}."
        )
    noise = r"Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>"
    lines = [line.strip(" -") for line in innermost.splitlines() if not re.search(noise, line)]
    cause = short_name("\n".join(filter(None, lines[:4])))
    return SetupError(f"{_key(path) or path[-1]}: {cause}" if path else cause)


def _key(path: Iterable[str]) -> str:
    return re.sub(r"^(model|data)(\.|$)", "", short_name(".".join(path)))


def unknown_setting(key: str) -> SetupError:
    if key.startswith("trainer."):
        return SetupError(f"{key} is not an argument of Lightning's Trainer. Check its spelling.")
    algos, envs = offered("algos").values(), offered("envs").values()
    known = {*all_defaults(AlgoSettings, *envs), *(k for cls in algos for k in all_defaults(cls))}
    known |= {"module", "tuned", "algo", "env", "policy", "logger"}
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
    return SetupError(f"{key} is not a setting. {hint or '`voltrl train --help` lists them.'}")
