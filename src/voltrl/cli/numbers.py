"""Whole numbers that are written as 1e6."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, get_args
from unittest.mock import patch


def whole_number(text: str) -> int:
    """For argparse."""
    return int(str(_whole(text)))


@contextmanager
def taking_whole_floats() -> Iterator[None]:
    """Have jsonargparse take them for an int. It has no setting for that."""
    from jsonargparse._typehints import adapt_typehints

    def adapt(value: Any, hint: Any, *arguments: Any, **options: Any) -> Any:
        # To the Trainer, 1.0 can mean all the batches and 1 just one.
        if {int, float} <= set(filter(callable, get_args(hint))) and _whole(value) is not value:
            return float(value)
        return adapt_typehints(_whole(value) if hint is int else value, hint, *arguments, **options)

    with patch("jsonargparse._typehints.adapt_typehints", adapt):
        yield


def _whole(value: Any) -> Any:
    if isinstance(value, float) or (isinstance(value, str) and {".", "e"} & set(value.lower())):
        with suppress(ValueError):
            if float(value).is_integer():
                return int(float(value))
    return value
