"""Where worker processes come from. Nothing here imports torch."""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from voltrl.settings.run import POSIX_SIGNALS, STOP_SIGNALS


def worker_context() -> Any:
    """Workers are forked from a server that has imported the libraries once, and has used none.

    The first call starts that server, and does not wait for it. Windows cannot fork, and macOS's
    system libraries may crash after a fork, so there each worker is a new interpreter.
    """
    if sys.platform != "win32":
        # By itself, since starting it lifts the block.
        with blocking_stop_signals():
            resource_tracker.ensure_running()
    if sys.platform == "darwin" or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["voltrl.acting.processes", "voltrl.acting.probing"])
    with blocking_stop_signals():
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """A process inherits the block, which shields a worker until that has handlers of its own."""
    if sys.platform != "win32" and POSIX_SIGNALS:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    else:
        yield
