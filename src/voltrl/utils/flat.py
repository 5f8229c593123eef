"""Settings under the dotted names that users type, and what fills them in if they are not set."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import Any

Flat = dict[str, Any]
"""Values under dotted keys, such as `algo.lr`."""
Tree = dict[str, Any]
"""Values in nested dicts, as a YAML file has them."""


def default_of(setting: Field[Any]) -> Any:
    return setting.default if setting.default_factory is MISSING else setting.default_factory()


def defaults_of(cls: type, prefix: str = "") -> Flat:
    flat: Flat = {}
    for setting in fields(cls):
        key, default = prefix + setting.name, default_of(setting)
        flat |= defaults_of(type(default), f"{key}.") if is_dataclass(default) else {key: default}
    # As a file would hold them: a path as text, and a tuple as a list.
    return json.loads(json.dumps(flat, default=str))


@dataclass
class Defaults:
    """Those of one version of voltrl for one task. Each of the last three beats the one before."""

    classes: list[str]
    """The names of the settings classes of the algorithm and of the environment."""
    plain: Flat = field(default_factory=dict)
    tuned: Flat = field(default_factory=dict)
    groups: dict[str, Flat] = field(default_factory=dict)
    """What voltrl's own file sets for each choice, such as `policy=lstm`."""


@dataclass
class Command:
    """Where a command's settings come from."""

    own: list[str]
    """The keys that the user set, on the command line or in a file."""
    defaults: Defaults
    """Today's, for all the others."""
    use_tuned: bool = False
    tuned_family: str = ""
    """Where the task's tuned files are: the algorithm's family, and the environment's."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Command":
        values: Flat = plain | {"defaults": Defaults(**plain["defaults"])}
        return cls(**values)

    def filled_in(self, other: Defaults) -> Flat:
        """What it leaves unsaid, by the defaults of another version.

        A setting which that version did not have gets its plain default, and is not tuned.
        """
        values = self.defaults.plain | other.plain | (other.tuned if self.use_tuned else {})
        for choice, today in self.defaults.groups.items():
            values |= other.groups.get(choice, today)
        return {key: values[key] for key in self.defaults.plain if key not in self.own}

    @property
    def chosen(self) -> list[str]:
        """The keys that the user set, by name or by choosing a group such as `policy=lstm`."""
        return [*self.own, *(key for group in self.defaults.groups.values() for key in group)]

    def tuned_in(self, settings: Flat) -> Flat:
        """Those of a run's settings that have today's tuned values because nobody set them."""
        tuned = self.defaults.tuned.items() if self.use_tuned else ()
        return {k: v for k, v in tuned if k not in self.chosen and settings.get(k) == v}


def short_name(text: str) -> str:
    """Turn keys of Lightning's config, such as `model.init_args.algo.lr`, into `algo.lr`."""
    return re.sub(r"\b((model|data)\.)?init_args\.", "", text)


def flatten(tree: Any) -> dict[str, Any]:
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


def scalars(value: Any) -> list[Any]:
    """All that lies in nested lists and dicts."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [scalar for part in parts for scalar in scalars(part)]
    return [value]


def texts(value: Any) -> list[str]:
    return [scalar for scalar in scalars(value) if isinstance(scalar, str)]


def kwargs_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The environment's arguments among dotted settings."""
    each = ((key.partition("env.kwargs."), value) for key, value in settings.items())
    return settings.get("env.kwargs", {}) | {name: x for (_, _, name), x in each if name}
