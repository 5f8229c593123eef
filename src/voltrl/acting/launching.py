"""Where worker processes come from. Nothing here imports torch."""

import multiprocessing
import signal
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext

from voltrl.settings.run import STOP_SIGNALS


def worker_context() -> ForkServerContext:
    """Workers are forked from a server that has imported the libraries once, and has used none.

    The first call starts that server, and does not wait for it.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["voltrl.acting.processes", "voltrl.acting.probing"])
    # Both inherit the block, and it shields each worker until that has handlers of its own.
    for start in (resource_tracker.ensure_running, forkserver.ensure_running):
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        start()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return context
