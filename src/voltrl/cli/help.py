"""`voltrl train --help`."""

import ast
import inspect
import json
import textwrap
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from voltrl import settings
from voltrl.settings.files import CONFIGS
from voltrl.settings.run import MachineSettings, RunSettings

_USAGE = """\
usage: voltrl train [GROUP=CHOICE ...] [KEY=VALUE ...] [--multirun] [--config-dir FOLDER]

Add algo= or env= to --help for that choice's settings. A default holds unless it has been tuned for
the task; `--cfg job --resolve` shows the values that a command would really use."""
_OTHERS = {
    "workers=auto": "Collector processes per rank. 0 collects in the learner's process.",
    "backend=process": "Where workers run: process or ray.",
    "teacher=auto": "Whom algo=bc clones, named as a rival is. `auto` is the environment's own.",
    "module=null": "The import path of your own LightningModule, with module_kwargs.NAME=VALUE.",
    "trainer.NAME=VALUE": "Any other argument of Lightning's Trainer.",
}


def help_text(arguments: list[str]) -> str:
    chosen = {"algo": "appo", "env": "pong"} | dict(w.partition("=")[::2] for w in arguments)
    parts = [_USAGE]
    for group in ("algo", "env", "policy", "logger", "tuned"):
        files = sorted((CONFIGS / group).glob("*.yaml"))
        parts.append(_listing({f"{group}={file.stem}": _comment(file) for file in files}))
    parts.append(_listing(_described(RunSettings) | _described(MachineSettings) | _OTHERS))
    sections = {
        "rollout.": settings.RolloutSettings,
        "eval.": settings.EvalSettings,
        "worker.": settings.WorkerSettings,
        "policy.": settings.PolicySettings,
    }
    for group in ("algo", "env"):
        for cls in _classes_of(CONFIGS / group / f"{chosen[group]}.yaml"):
            sections["replay." if cls is settings.ReplaySettings else f"{group}."] = cls
    parts += [_listing(_described(cls, prefix)) for prefix, cls in sections.items()]
    return "\n\n".join(parts)


def _comment(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    return next((line[2:] for line in lines if line.startswith("# ") and "@" not in line), "")


def _classes_of(file: Path) -> list[Any]:
    """Those that the file takes its defaults from, itself or through another of its group."""
    lines = file.read_text(encoding="utf-8").splitlines() if file.is_file() else []
    names = (Path(line[4:].partition("@")[0]).name for line in lines if line.startswith("  - "))
    return [
        cls
        for name in names
        for cls in (
            [getattr(settings, name)]
            if name in settings.__all__
            else _classes_of(file.with_stem(name))
        )
    ]


def _described(cls: type, prefix: str = "") -> dict[str, str]:
    meanings = {k: v for base in cls.__mro__[-2::-1] for k, v in _docstrings(base).items()}
    entries: dict[str, str] = {}
    for setting in fields(cls):
        factory, key = setting.default_factory, prefix + setting.name
        default = setting.default if factory is MISSING else factory()
        if is_dataclass(default):
            entries |= _described(type(default), f"{key}.")
        else:
            value = json.dumps(default, separators=(",", ":")).replace('"', "")
            entries[f"{key}={value}"] = meanings.get(setting.name, "")
    return entries


def _docstrings(cls: type) -> dict[str, str]:
    """Of its attributes, which Python does not keep."""
    body = _classes_in(inspect.getfile(cls))[cls.__name__].body
    return {
        ast.unparse(setting.target): ast.literal_eval(below.value)
        for setting, below in pairwise(body)
        if isinstance(setting, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


@cache
def _classes_in(file: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(Path(file).read_text(encoding="utf-8"))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _listing(entries: dict[str, str]) -> str:
    width = min(max(map(len, entries)), 34) + 2
    return "\n".join(
        textwrap.fill(
            f"{key + ' ':{width}}{' '.join(text.split())}", 100, subsequent_indent=" " * width
        )
        for key, text in entries.items()
    )
