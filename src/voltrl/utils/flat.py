"""Settings as plain data: nested as a file has them, or flat under the keys that users type."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

Flat = dict[str, Any]
"""Values under dotted keys, such as `algo.lr`."""
Tree = dict[str, Any]
"""Values in nested dicts, as a YAML file has them."""


def default_of(setting: Field[Any]) -> Any:
    """A dataclass field's default, or `MISSING`."""
    return setting.default if setting.default_factory is MISSING else setting.default_factory()


def defaults_of(cls: type, prefix: str = "") -> Flat:
    """A dataclass's defaults, with those of the dataclasses within it."""
    flat: Flat = {}
    for setting in fields(cls):
        key, default = prefix + setting.name, default_of(setting)
        flat |= defaults_of(type(default), f"{key}.") if is_dataclass(default) else {key: default}
    # As a file would hold them: a path as text, and a tuple as a list.
    return json.loads(json.dumps(flat, default=str))


def short_name(text: str) -> str:
    """Turn keys of Lightning's config, such as `model.init_args.algo.lr`, into `algo.lr`."""
    return re.sub(r"\b((model|data)\.)?init_args\.", "", text)


def flatten(tree: Any) -> Flat:
    """A config or any other tree, under the dotted keys that users type."""
    return {short_name(key): value for key, value in leaves(tree)}


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no mapping, under its whole key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(values: Flat) -> Tree:
    """The tree that dotted keys stand for. What follows `kwargs.` is one name, dots and all."""
    tree: Tree = {}
    for key, value in values.items():
        head, kwargs, argument = key.partition("kwargs.")
        for name in reversed([*f"{head}kwargs".split("."), argument] if kwargs else key.split(".")):
            value = {name: value}
        tree = merged(tree, value)
    return tree


def merged(*trees: Tree) -> Tree:
    """Later values replace earlier ones, except that two dicts are merged in turn."""
    result: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            both_dicts = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both_dicts else value
    return result


def typed(settings: Flat) -> str:
    """The settings as a command line has them."""

    def text(value: Any) -> str:
        if isinstance(value, str):
            is_bare = re.fullmatch(r"[A-Za-z_][\w./:-]*", value) and value not in (
                "true",
                "false",
                "null",
            )
            return value if is_bare else "'" + value.replace("'", "\\" + "'") + "'"
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{text(part)}" for key, part in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(text, value))}]"
        return json.dumps(value, default=str)

    return " ".join(f"{key}={text(value)}" for key, value in settings.items())


def scalars(value: Any) -> list[Any]:
    """The values within nested lists and dicts."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [scalar for part in parts for scalar in scalars(part)]
    return [value]


def texts(value: Any) -> list[str]:
    return [scalar for scalar in scalars(value) if isinstance(scalar, str)]
