"""Letting Hydra 1.3 build its argument parser on Python 3.14."""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def unchecked_help() -> Iterator[None]:
    """From 3.14 argparse checks each option's help, and fails on one of Hydra's that is no str."""
    with patch.object(ArgumentParser, "_check_help", lambda *_: None, create=True):
        yield
