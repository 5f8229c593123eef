"""Reading users' and runs' files: as text, as YAML or JSON records, and in earlier formats.

Text is UTF-8. A record may be nested 50 deep, and a YAML file may hold 200,000 values, counting
what its aliases repeat.
"""

import hashlib
import json
import re
from importlib.resources.abc import Traversable
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import yaml

from voltrl import migrations
from voltrl.utils.errors import SetupError, not_utf8, unreadable

_DEEPEST, _MOST_VALUES = 50, 200_000


class SettingsLoader(yaml.CSafeLoader):
    """Reads YAML as Hydra does: 1e-3 is a number, a date is text, and no key may come twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"{key.value} comes twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


SettingsLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
SettingsLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def as_text(content: bytes, source: object) -> str:
    """Decode UTF-8, dropping a byte-order mark and making every line end `\\n`."""
    try:
        return TextIOWrapper(BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise not_utf8(source) from error


def read_text(file: Traversable) -> str:
    """The text of a file, or of a member of a zip archive."""
    try:
        return as_text(file.read_bytes(), file)
    except OSError as error:
        raise unreadable(file, error) from error


def read_yaml(file: Traversable) -> Any:
    return parse_yaml(read_text(file), file)


def read_settings(file: Traversable) -> dict[str, Any]:
    """A YAML file of settings that a person may have written."""
    content = parse_yaml(read_text(file), file, SettingsLoader)
    if not isinstance(content, dict | None):
        raise SetupError(f"{file} has no settings. Write each as `name: value`.")
    return content or {}


def parse_yaml(text: str, source: object, loader: Any = yaml.CSafeLoader) -> Any:
    """Plain data of a limited depth and size. An error names the `source` and the line."""
    try:
        _require_modest(text, source)
        return yaml.load(text, loader)
    except yaml.reader.ReaderError as error:
        raise not_utf8(source) from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        where = f"{source}, line {line + 1}"
        if "\t" in "".join(text.splitlines()[line : line + 1]):
            raise SetupError(f"{where} has a tab, which YAML forbids. Use spaces.") from error
        raise SetupError(f"{where} is not valid YAML: {error.problem}. Correct it.") from error


def read_json(file: Traversable) -> Any:
    """Plain data of a limited depth."""
    text = read_text(file)
    try:
        level = [content := json.loads(text)]
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:
        raise SetupError(f"{file} is damaged ({error}). Restore it.") from error
    for _ in range(_DEEPEST):
        nested = (x for x in level if isinstance(x, dict | list))
        level = [part for x in nested for part in (x.values() if isinstance(x, dict) else x)]
    if level:
        raise _too_deep(file)
    return content


def upgraded(kind: migrations.Kind, data: dict[str, Any], source: object) -> dict[str, Any]:
    """Stored data in the current format."""
    try:
        return migrations.upgrade(kind, data)
    except migrations.NewerFormat as error:
        raise SetupError(f"{source} {error}. Upgrade voltrl.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{source} is damaged ({error!r:.60}). Restore it.") from error


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise unreadable(path, error) from error


def _require_modest(text: str, source: object) -> None:
    """Refuse YAML that is too deep or too large. A few nested aliases make billions of values."""
    values, open_at, sizes = 0, list[tuple[str | None, int]](), dict[str | None, float]()
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_at.append((event.anchor, values))
            # An alias within the collection that it names unfolds without end.
            sizes[event.anchor] = _MOST_VALUES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_at.pop()
            sizes[anchor] = values - before
        values += int(sizes.get(event.anchor, 1)) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_at) > _DEEPEST:
            raise _too_deep(source)
        if values > _MOST_VALUES:
            raise SetupError(
                f"{source} has more than {_MOST_VALUES:,} values, counting what its aliases "
                "repeat. Give a smaller file."
            )


def _too_deep(source: object) -> SetupError:
    return SetupError(f"{source} is nested more than {_DEEPEST} deep. Give a flatter file.")
