"""`voltrl train --help`."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from docstring_parser import DocstringStyle, parse_from_object

from voltrl.cli.errors import ALIASES, STABLE_BASELINES
from voltrl.cli.printing import wrapped
from voltrl.plugins import CONFIGS, config_folders, offered
from voltrl.settings import AlgoSettings, EnvSettings
from voltrl.settings.run import sections
from voltrl.utils.flat import default_of
from voltrl.utils.reading import read_text, read_yaml

_USAGE = """\
usage: voltrl train [GROUP=CHOICE ...] [KEY=VALUE ...] [--multirun] [--config-dir FOLDER]

Add algo= or env= to --help for that choice's settings. A default holds unless it has been tuned for
the task; `--cfg job --resolve` shows the values that a command would really use."""
_OTHERS = {
    "module=null": "The import path of your own LightningModule, with module_kwargs.NAME=VALUE.",
    "trainer.NAME=VALUE": "Any other argument of Lightning's Trainer.",
}
_ALSO = {key: f" (Stable-Baselines3: {name})" for name, key in STABLE_BASELINES.items()}
_ALSO |= {key: f" (Also: {name})" for name, key in ALIASES.items()}


def help_text(arguments: list[str]) -> str:
    chosen = dict(x.popitem() for x in _parents(CONFIGS / "train.yaml") if type(x) is dict)
    chosen |= dict(word.partition("=")[::2] for word in arguments)
    classes = {"algo": offered("algos"), "env": offered("envs")}
    parts = [_USAGE]
    for group in ("algo", "env", "policy", "logger", "tuned"):
        docs = {name: inspect.getdoc(cls) or "" for name, cls in classes.get(group, {}).items()}
        about = {name: text.partition("\n")[0] for name, text in docs.items()}
        about |= {name: _comment(file) for name, file in _files(group).items()}
        parts.append(_listing({f"{group}={name}": about[name] for name in sorted(about)}))
    algo = _class_of("algo", chosen["algo"], classes["algo"]) or AlgoSettings
    env = _class_of("env", chosen["env"], classes["env"]) or EnvSettings
    changed = algo.env_defaults(env)
    described = (_described(cls, prefix, changed) for prefix, cls in sections(algo, env))
    return "\n\n".join([*parts, *map(_listing, filter(None, described)), _listing(_OTHERS)])


def _files(group: str) -> dict[str, Path]:
    return {f.stem: f for folder in config_folders()[::-1] for f in folder.glob(f"{group}/*.yaml")}


def _parents(file: Path) -> list[Any]:
    return (read_yaml(file) or {}).get("defaults", [])


def _comment(file: Path) -> str:
    lines = read_text(file).splitlines()
    return next((line[2:] for line in lines if line.startswith("# ") and "@" not in line), "")


def _class_of(group: str, choice: str, classes: dict[str, type]) -> Any:
    """A preset names a class, or another choice, in its defaults list."""
    known = classes | {cls.__name__: cls for cls in classes.values()}
    if choice in known or choice not in _files(group):
        return known.get(choice)
    parents = (Path(str(each).partition("@")[0]).name for each in _parents(_files(group)[choice]))
    return next(filter(None, (_class_of(group, name, classes) for name in parents)), None)


def _described(cls: type, prefix: str, changed: dict[str, int]) -> dict[str, str]:
    bases = filter(is_dataclass, reversed(cls.__mro__))
    found = (parse_from_object(base, DocstringStyle.GOOGLE).params for base in bases)
    meanings = {each.arg_name: each.description for params in found for each in params}
    entries: dict[str, str] = {}
    for setting in fields(cls):
        key = prefix + setting.name
        default = changed.get(key, default_of(setting))
        if is_dataclass(default):
            entries |= _described(type(default), f"{key}.", changed)
        else:
            value = json.dumps(default, separators=(",", ":"), default=str).replace('"', "")
            entries[f"{key}={value}"] = (meanings.get(setting.name) or "") + _ALSO.get(key, "")
    return entries


def _listing(entries: dict[str, str]) -> str:
    width = min(max(map(len, entries)), 34) + 2
    lines = (f"{key + ' ':{width}}{' '.join(text.split())}" for key, text in entries.items())
    return "\n".join(wrapped(line, width) for line in lines)
