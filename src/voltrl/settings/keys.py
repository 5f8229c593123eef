"""Settings under the dotted names that users type."""

import re
from collections.abc import Mapping
from typing import Any


def short_name(text: str) -> str:
    """Turn keys of Lightning's config, such as `model.init_args.algo.lr`, into `algo.lr`."""
    return re.sub(r"\b((model|data)\.)?init_args\.", "", text)


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[short_name(f"{prefix}{key}")] = value
    return flat
