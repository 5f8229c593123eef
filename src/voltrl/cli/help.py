"""`voltrl train --help`."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from docstring_parser import DocstringStyle, parse_from_object

from voltrl import presets
from voltrl.runs.keys import ALIASES, STABLE_BASELINES, sections
from voltrl.settings import AlgoSettings, EnvSettings
from voltrl.utils.flat import Flat, default_of, flatten, merged
from voltrl.utils.imports import import_class
from voltrl.utils.printing import wrapped
from voltrl.utils.reading import read_text

_USAGE = """\
usage: voltrl train [GROUP=CHOICE ...] [KEY=VALUE ...] [--multirun] [--config-dir FOLDER]

Add algo= or env= to --help for that choice's settings. A default holds unless it has been tuned for
the task; `--cfg job` shows the values that a command would really use."""
_OTHERS = {
    "module=null": "The import path of your own LightningModule, with module_kwargs.NAME=VALUE.",
    "trainer.NAME=VALUE": "Any other argument of Lightning's Trainer.",
}
_COMMON = {
    *("seed", "run_dir", "init_from", "total_steps", "max_seconds", "stop_at_score"),
    *("accelerator", "devices", "workers", "teacher", "rollout.steps"),
    *("eval.every_steps", "eval.episodes", "policy.hidden", "policy.recurrent"),
    *("replay.capacity", "replay.warmup", "replay.batch_size", "replay.updates_per_step"),
    *("algo.lr", "algo.gamma", "algo.gae_lambda", "algo.entropy_weight", "algo.epochs"),
    *("algo.minibatch_size", "algo.n_step", "algo.epsilon_steps", "algo.sigma", "algo.batch_size"),
    *("env.id", "env.num_envs", "env.max_episode_steps", "env.kwargs", "env.wrappers"),
    *("env.opponents", "env.rival"),
}
"""The settings that people change most. A task's or a plugin's own settings count too."""
_ALSO = {key: f" (Stable-Baselines3: {name})" for name, key in STABLE_BASELINES.items()}
_ALSO |= {key: f" (Also: {name})" for name, key in ALIASES.items()}


def help_text(arguments: list[str]) -> str:
    """The common settings of the chosen algorithm and environment, or with `--all`, all of them."""
    show_all = "--all" in arguments
    typed = dict(word.partition("=")[::2] for word in arguments)
    choices = {
        group: x for group in presets.GROUPS if (x := typed.get(group)) in presets.names(group)
    }
    chosen = presets.choose(choices, "train")
    values = flatten(merged(*(preset.values for preset in chosen.values())))
    algo = import_class(values["algo.class_path"], AlgoSettings)
    env = import_class(values["env.class_path"], EnvSettings)
    values = algo.env_defaults(env) | values

    parts = [_USAGE]
    if show_all:
        parts += [_listing(_choices(group)) for group in presets.GROUPS]
    else:
        parts.append(_listing({f"{x}=": ", ".join(presets.names(x)) for x in presets.GROUPS}))
        described = _choices("algo") | _choices("env")
        parts.append(_listing({key: described[key] for key in chosen if key in described}))
    settings = [
        dict(_settings(cls, prefix, values, show_all)) for prefix, cls in sections(algo, env)
    ]
    if show_all:
        return "\n\n".join([*parts, *map(_listing, filter(None, [*settings, _OTHERS]))])
    closing = "These are the common settings. Add --all for every setting and every choice."
    return "\n\n".join([*parts, _listing(merged(*settings)), closing])


def _choices(group: str) -> dict[str, str]:
    """A line about each choice: its file's first comment, or else its class's docstring."""
    about = {name: inspect.getdoc(cls) or "" for name, cls in presets.classes(group).items()}
    for name, file in presets.files(group).items():
        comment = re.search(r"^# ([^@\n]*)$", read_text(file), re.MULTILINE)
        about[name] = comment[1] if comment else ""
    return {f"{group}={name}": about[name].partition("\n")[0] for name in sorted(about)}


def _settings(cls: type, prefix: str, values: Flat, show_all: bool) -> Iterator[tuple[str, str]]:
    """Each field as `key=default`, with its docstring. `values` replace the class's defaults."""
    bases = [base for base in reversed(cls.__mro__) if is_dataclass(base)]
    found = (parse_from_object(base, DocstringStyle.GOOGLE).params for base in bases)
    meanings = {each.arg_name: each.description for params in found for each in params}
    core = (x for x in bases if x.__module__.startswith(("voltrl.settings.", "voltrl.algorithms.")))
    of_the_core = {setting.name for base in core for setting in fields(base)}
    for setting in fields(cls):
        key = prefix + setting.name
        default: Any = values.get(key, default_of(setting))
        if is_dataclass(default):
            yield from _settings(type(default), f"{key}.", values, show_all)
        elif show_all or key in _COMMON or setting.name not in of_the_core:
            value = json.dumps(default, separators=(",", ":"), default=str).replace('"', "")
            yield f"{key}={value}", (meanings.get(setting.name) or "") + _ALSO.get(key, "")


def _listing(entries: dict[str, str]) -> str:
    width = min(max(map(len, entries)), 34) + 2
    lines = (f"{key + ' ':{width}}{' '.join(text.split())}" for key, text in entries.items())
    return "\n".join(wrapped(line, width) for line in lines)
