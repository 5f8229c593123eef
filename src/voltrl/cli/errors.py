"""Hydra's and jsonargparse's errors, cut down to the cause and the fix."""

import re
from collections.abc import Iterable
from dataclasses import fields
from difflib import get_close_matches

from voltrl import settings
from voltrl.settings.algorithms import AlgoSettings
from voltrl.settings.checks import SetupError, suggest
from voltrl.settings.keys import short_name
from voltrl.settings.run import (
    CheckpointSettings,
    LoggerSettings,
    MachineSettings,
    RegistrySettings,
    RunSettings,
)

_PUBLIC = [getattr(settings, name) for name in settings.__all__]
_SECTIONS = {
    "": (RunSettings, MachineSettings),
    "logger.": (LoggerSettings,),
    "checkpoint.": (CheckpointSettings,),
    "policy.": (settings.PolicySettings,),
    "rollout.": (settings.RolloutSettings,),
    "eval.": (settings.EvalSettings,),
    "worker.": (settings.WorkerSettings,),
    "registry.": (RegistrySettings,),
    "replay.": (settings.ReplaySettings,),
    "algo.": [cls for cls in _PUBLIC if issubclass(cls, AlgoSettings)],
    "env.": [cls for cls in _PUBLIC if issubclass(cls, settings.EnvSettings)],
}
_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text (quote a number, as in \"'5'\")",
    "list": "a list in square brackets",
    "NoneType": "null",
}


def explain_hydra(error: Exception) -> SetupError:
    text = str(error)
    if missing := re.search(r"Could not find '(\w+)/(.*)'", text):
        group, choice = missing.groups()
        choices = re.findall(r"^\t([\w.-]+)$", text, re.MULTILINE)
        hint = f" For a Gymnasium id, use env=gym env.id={choice}." if group == "env" else ""
        return SetupError(f"{group}={choice} is unknown. {suggest(choice, choices)}{hint}")
    if unknown := re.search(r"Could not override '([^']*)'", text):
        return _unknown_setting(unknown[1])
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
        return _unknown_setting(_key([*path, *filter(None, unknown.groups())]))
    # What follows the first value belongs to the enclosing types.
    value = re.search(r"(?:Got|Given) value: (.*)", innermost)
    complaint = innermost[: value.start()] if value else innermost
    types = re.findall(
        r"Expected a (?:<class '(?:[\w.]+\.)?(\w+)'>|typing.Literal\[(.*?)\])", complaint
    )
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


def _unknown_setting(key: str) -> SetupError:
    if key.startswith("trainer."):
        return SetupError(f"{key} is not an argument of Lightning's Trainer. Check its spelling.")
    known = {
        prefix + setting.name
        for prefix, classes in _SECTIONS.items()
        for cls in classes
        for setting in fields(cls)
    } | {"workers", "backend", "module", "teacher", "tuned", "algo", "env", "policy"}
    if key in known:
        chosen = "env" if key.startswith("env.") else "algo"
        return SetupError(
            f"{key} does not apply to the chosen {chosen}. Choose another, or drop it."
        )
    misplaced = sorted(name for name in known if name.split(".")[-1] == key.split(".")[-1])
    nearest = misplaced or get_close_matches(key, known, n=1)
    hint = (
        f"Did you mean {' or '.join(nearest)}?" if nearest else "`voltrl train --help` lists them."
    )
    return SetupError(f"{key} is not a setting. {hint}")
