"""Checking plain values against the annotations of a class's arguments, and making the class.

Numbers, text, choices, lists and settings dataclasses are checked here. Any other type, such as a
callback that is given by its `class_path`, goes to jsonargparse, which is much slower.
"""

import inspect
import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, reduce
from operator import getitem
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, Union, cast, get_args, get_origin, get_type_hints

import yaml

from voltrl.plugins import is_installed
from voltrl.runs.keys import OBJECT_KEYS, unknown_setting
from voltrl.settings import EnvSettings
from voltrl.utils.errors import SetupError
from voltrl.utils.exports import public_path
from voltrl.utils.flat import Tree, default_of, short_name
from voltrl.utils.imports import class_path, import_class, import_object
from voltrl.utils.reading import SettingsLoader, parse_yaml

_TYPE_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text (quote a number, as in \"'5'\")",
    "list": "a list in square brackets",
    "dict": "a mapping, as in {name:value}",
    "NoneType": "null",
}
_PLAIN = (int, float, bool, str, list, dict, NoneType, Any)


class Parameter(NamedTuple):
    """One argument of a constructor."""

    types: tuple[Any, ...]
    """The members of its annotation's union."""
    default: Any
    """`MISSING` if it has none."""

    @property
    def section(self) -> Any:
        """The dataclass that it takes, or None."""
        return next(filter(is_dataclass, self.types), None)


@cache
def parameters(cls: type) -> dict[str, Parameter]:
    """A dataclass's fields, or a constructor's arguments with those that it passes on."""
    if is_dataclass(cls):
        owners = {
            name: base for base in cls.__mro__[::-1] for name in inspect.get_annotations(base)
        }
        return {
            each.name: Parameter(_annotated(each.type, owners[each.name]), default_of(each))
            for each in fields(cls)
            if each.init
        }
    found: dict[str, Parameter] = {}
    passes_on = True
    for base in (base for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        _, *arguments = inspect.signature(vars(base)["__init__"]).parameters.values()
        for each in (x for x in arguments if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)):
            types = _annotated(Any if each.annotation is each.empty else each.annotation, base)
            if each.name not in found and passes_on:
                default = MISSING if each.default is each.empty else each.default
                found[each.name] = Parameter(types, default)
            elif each.name in found and found[each.name].types == (Any,):
                found[each.name] = found[each.name]._replace(types=types)
        passes_on &= any(each.kind is each.VAR_KEYWORD for each in arguments)
    return found


def validated(cls: type, given: Any, prefix: str = "") -> Tree:
    """Every argument of the class, as plain data of the annotated type, with defaults filled in.

    `prefix` is what an error puts before an argument's name.
    """
    if not isinstance(given, dict):
        raise SetupError(f"{prefix[:-1]} cannot take {given}. Give its settings by their names.")
    known = parameters(cls)
    if unknown := [name for name in given if name not in known]:
        raise unknown_setting(f"{prefix}{unknown[0]}")
    arguments: Tree = {}
    for name, parameter in known.items():
        value = given.get(name, parameter.default)
        if name == "env":
            arguments[name] = env = validated_class(value, EnvSettings, "env", "env.")
            env["class_path"] = public_path(env["class_path"])
        elif name in OBJECT_KEYS and isinstance(value, str):
            arguments[name] = value
        elif parameter.section and not _stays_none(cls, parameter, value):
            values = _values_of(parameter.default)
            values = values | _values_of(value) if _is_section(value) else value
            arguments[name] = validated(parameter.section, values, f"{prefix}{name}.")
        elif name in given and not _stands_for_default(cls, name, value):
            arguments[name] = _validated_value(cls, name, value, prefix)
        elif value is MISSING:
            raise SetupError(f"{cls.__name__} has no default for {prefix}{name}. Give it a value.")
        else:
            arguments[name] = deepcopy(_recorded_default(cls, name)[0])
    return arguments


def validated_class(given: Any, base: type, key: str, prefix: str = "") -> Tree:
    """As `validated`, for a subclass that is given as its `class_path` and `init_args`."""
    if not (isinstance(given, dict) and isinstance(given.get("class_path"), str)):
        raise SetupError(f"{key} needs a class_path, which names a subclass of {class_path(base)}.")
    if unknown := given.keys() - {"class_path", "init_args", "dict_kwargs"}:
        raise SetupError(f"{key}.{unknown.pop()} is out of place. Put it under init_args.")
    cls = import_class(given["class_path"], base)
    return given | {"init_args": validated(cls, given.get("init_args") or {}, prefix)}


def built_arguments(cls: type, arguments: Tree, prefix: str = "") -> dict[str, Any]:
    """Validated arguments, with an object in place of each description of one."""
    objects = {}
    for name, value in arguments.items():
        parameter = parameters(cls)[name]
        if name == "env":
            objects[name] = built_class(value, "env.")
        elif name in OBJECT_KEYS and isinstance(value, str):
            objects[name] = import_object(value, f"{name}=")
        elif parameter.section and value is not None:
            objects[name] = built(parameter.section, value, f"{prefix}{name}.")
        elif _stands_for_default(cls, name, value):
            continue
        elif _needs_jsonargparse(parameter, value):
            objects[name] = _with_jsonargparse(cls, name, value, prefix, build=True)
        else:
            objects[name] = deepcopy(value)
    return objects


def built(cls: type, arguments: Tree, prefix: str = "", **more: Any) -> Any:
    """An instance, from its validated arguments and any `more` that need no building."""
    try:
        return cls(**built_arguments(cls, arguments, prefix) | more)
    except SetupError:
        raise
    except ValueError as error:
        raise SetupError(f"{cls.__name__}: {error}") from error


def built_class(given: Tree, prefix: str = "", **more: Any) -> Any:
    """An instance of what `validated_class` has returned."""
    cls = import_class(given["class_path"], object)
    return built(cls, given["init_args"], prefix, **given.get("dict_kwargs", {}), **more)


# Sections: the arguments that are dataclasses


def _stays_none(cls: type, parameter: Parameter, value: Any) -> bool:
    """To our own constructors None means the defaults, which a run's config is to spell out."""
    ours = not is_dataclass(cls) and is_installed(class_path(cls))
    return value is None and NoneType in parameter.types and not ours


def _is_section(value: Any) -> bool:
    return value is MISSING or is_dataclass(value) or isinstance(value, dict | None)


def _values_of(section: Any) -> Tree:
    """The values that a dict gives, or that a default instance has in place of its class's."""
    if is_dataclass(section):
        changed = (x for x in fields(section) if getattr(section, x.name) != default_of(x))
        return {each.name: getattr(section, each.name) for each in changed}
    return section if isinstance(section, dict) else {}


# Plain values


def _annotated(annotation: Any, owner: type) -> tuple[Any, ...]:
    """The types that an annotation in this class allows."""
    holder = SimpleNamespace(__annotations__={"value": annotation})
    namespace = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return _members(get_type_hints(holder, namespace)["value"])
    except NameError:
        # A postponed annotation may name something that only a type checker imports.
        return (Any,)


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _is_plain(hint: Any) -> bool:
    """Whether a YAML file can hold every value of the type."""
    if get_origin(hint) is list:
        return all(_is_plain(each) for entry in get_args(hint) for each in _members(entry))
    return hint in _PLAIN or get_origin(hint) is Literal


def _validated_value(cls: type, name: str, value: Any, prefix: str) -> Any:
    parameter = parameters(cls)[name]
    if value is None and parameter.default is None:
        return None
    if _needs_jsonargparse(parameter, value):
        return _with_jsonargparse(cls, name, value, prefix, build=False)
    if (converted := _converted(value, parameter.types)) is MISSING:
        raise SetupError(f"{prefix}{name} cannot take {value}. Give it {_words(parameter.types)}.")
    return converted


def _converted(value: Any, types: tuple[Any, ...]) -> Any:
    """The value as one of these types, or `MISSING` if it is none of them."""
    for reading in _readings(value):
        for hint in types:
            if hint is Any or hint is type(reading):
                return reading
            if get_origin(hint) is Literal:
                if (type(reading), reading) in ((type(x), x) for x in get_args(hint)):
                    return reading
            elif get_origin(hint) is list and isinstance(reading, list):
                entry_types = _members((*get_args(hint), Any)[0])
                entries = [_converted(entry, entry_types) for entry in reading]
                if MISSING not in entries:
                    return entries
    return MISSING


def _readings(value: Any) -> Iterator[Any]:
    """The value, and then what else it may mean: 1e6 a whole number, and "0.1" a number."""
    yield value
    if isinstance(value, str) and value:
        with suppress(SetupError):
            value = parse_yaml(value, "", SettingsLoader)
            yield from [] if isinstance(value, dict) else [value]
    if isinstance(value, tuple):
        yield list(value)
    if type(value) is int:
        with suppress(OverflowError):
            yield float(value)
    if type(value) is float and value.is_integer():
        yield int(value)


def _words(types: tuple[Any, ...]) -> str:
    words = []
    for hint in filter(_is_plain, types):
        if get_origin(hint) is Literal:
            words.append(f"one of {', '.join(map(str, get_args(hint)))}")
        elif get_args(hint):
            entry = _words(_members(get_args(hint)[0]))
            words.append(f"{_TYPE_WORDS['list']}, with each entry {entry}")
        else:
            words.append(_TYPE_WORDS.get(hint.__name__, "anything"))
    return ", or ".join(words)


# Objects


@cache
def _recorded_default(cls: type, name: str) -> tuple[Any, bool]:
    """An argument's default as plain data, and whether that only names it, as for a function."""
    with suppress(TypeError):
        return json.loads(json.dumps(parameters(cls)[name].default)), False
    parser = _parser_of(cls, name, "model")
    with warnings.catch_warnings(action="ignore"):
        dumped = parser.dump(parser.get_defaults(), skip_unset=False, skip_validation=True)
    # An address would make every run's settings differ.
    recorded = json.dumps(yaml.safe_load(dumped)["model"][name])
    return json.loads(re.sub(r" at 0x\w+", "", recorded)), True


def _stands_for_default(cls: type, name: str, value: Any) -> bool:
    """Whether the value is only the name of the default, which is then left to the class."""
    has_default = parameters(cls)[name].default is not MISSING
    return has_default and _recorded_default(cls, name) == (value, True)


def _parser_of(cls: type, name: str, section: str) -> Any:
    from jsonargparse import ArgumentParser

    parser, others = ArgumentParser(exit_on_error=False), parameters(cls).keys() - {name}
    options: Any = {"instantiate": False, "fail_untyped": False, "sub_configs": True}
    parser.add_class_arguments(cls, section, skip=cast(Any, others), **options)
    return parser


def _needs_jsonargparse(parameter: Parameter, value: Any) -> bool:
    if value is None or type(value) is parameter.types[0]:
        return False
    if all(map(_is_plain, parameter.types)):
        return Any in parameter.types and isinstance(value, dict) and "class_path" in value
    # Text may be the name of a class, as in `trainer.profiler=SimpleProfiler`.
    return isinstance(value, str | list | dict) or _converted(value, parameter.types) is MISSING


def _with_jsonargparse(cls: type, name: str, value: Any, prefix: str, build: bool) -> Any:
    """One argument as the Lightning CLI would build it, or else as it would record it."""
    from jsonargparse import ArgumentError

    section = prefix[:-1] or "model"
    try:
        parser = _parser_of(cls, name, section)
        parsed = parser.parse_object({f"{section}.{name}": deepcopy(value)})
        if build:
            return parser.instantiate(parsed)[f"{section}.{name}"]
    except (ArgumentError, ValueError) as error:
        raise explain_jsonargparse(str(error)) from error
    dumped = yaml.safe_load(parser.dump(parsed, skip_unset=False, skip_validation=True))
    return reduce(getitem, [*section.split("."), name], dumped)


def explain_jsonargparse(text: str) -> SetupError:
    """Cut jsonargparse's error down to its cause, which it wraps once for each enclosing type."""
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


def _key(path: list[str]) -> str:
    return re.sub(r"^(model|data)(\.|$)", "", short_name(".".join(path)))
