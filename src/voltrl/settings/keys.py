"""Settings under the dotted names that users type."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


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


def scalars(value: Any) -> list[Any]:
    """All that lies in nested lists and dicts."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [scalar for part in parts for scalar in scalars(part)]
    return [value]


def texts(value: Any) -> list[str]:
    return [scalar for scalar in scalars(value) if isinstance(scalar, str)]
