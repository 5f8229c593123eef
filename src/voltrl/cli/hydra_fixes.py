"""Where Hydra 1.3 falls short."""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from hydra.plugins.config_source import ConfigSource


@contextmanager
def mended_hydra(may_set_mode: bool) -> Iterator[None]:
    """`may_set_mode` is whether a setting could ask for a sweep, in place of `--multirun`."""
    read_header = ConfigSource._get_header_dict
    fixes: list[Any] = [
        # From Python 3.14 argparse checks each help text, and one of Hydra's is no str.
        patch.object(ArgumentParser, "_check_help", lambda *_: None, create=True),
        # After a byte-order mark it would miss a file's `# @package` line.
        patch.object(ConfigSource, "_get_header_dict", lambda t: read_header(t.lstrip("\ufeff"))),
    ]
    if not may_set_mode:
        # It would compose the whole config a second time to find that out.
        fixes.append(patch("hydra._internal.hydra.Hydra.get_mode", return_value=None))
    with ExitStack() as stack:
        for fix in fixes:
            stack.enter_context(fix)
        yield
