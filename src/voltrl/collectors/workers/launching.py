"""How worker processes begin, and how they end with their learner. Nothing here imports torch."""

import ctypes
import linecache
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from threading import Thread
from types import ModuleType
from typing import Any

from voltrl.utils.signals import POSIX_SIGNALS, STOP_SIGNALS

_INFINITE = 0xFFFFFFFF
_WT_EXECUTEONLYONCE = 8


def worker_context() -> Any:
    """The context for workers. They are forked from a server that has only imported libraries.

    The first call starts the server, and does not wait for it. Windows cannot fork, and macOS's
    system libraries may crash after a fork, so there each worker is a new interpreter.
    """
    if sys.platform != "win32":
        # In a block of its own, since starting the tracker unblocks the signals.
        with blocking_stop_signals():
            resource_tracker.ensure_running()
    if sys.platform == "darwin" or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["voltrl.collectors.workers.processes"])
    with blocking_stop_signals():
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """Block the stop signals. A new worker inherits the block until it has its own handlers."""
    if sys.platform != "win32" and POSIX_SIGNALS:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    else:
        yield


@contextmanager
def hiding_an_unguarded_script() -> Iterator[None]:
    """Hide a script that never tests `__name__`, since a new process would run it again."""
    main = sys.modules["__main__"]
    source = "".join(linecache.getlines(getattr(main, "__file__", None) or ""))
    guarded = re.search(r"(?<!\.)__name__\s*(==|!=|in\b)|==\s*__name__", source)
    sys.modules["__main__"] = main if guarded else ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def leave_signals_to(learner: BaseProcess) -> None:
    """Forward stop signals to the learner, which then winds down its workers."""

    def pass_on(number: int, _: Any) -> None:
        # Ctrl-C reaches the learner anyway, and a second one would stop it without saving.
        if number != signal.SIGINT and learner.pid and learner.is_alive():
            os.kill(learner.pid, number)

    for number in STOP_SIGNALS:
        # On Windows, even a handler that does nothing would break off a read of the pipe.
        signal.signal(number, pass_on if POSIX_SIGNALS else signal.SIG_IGN)
    if sys.platform != "win32" and POSIX_SIGNALS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def end_with(learner: BaseProcess) -> None:
    """End this process once the learner is gone, even if this process is stuck."""

    def watch() -> None:
        learner.join()
        os._exit(1)

    # The thread also sees a learner that is already gone. But it needs the GIL, which a simulator's
    # compiled code may never release, so the system is given a C function to call as well.
    Thread(target=watch, daemon=True).start()
    if sys.platform == "win32":
        kernel, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        kernel.RegisterWaitForSingleObject(
            ctypes.byref(handle()),
            handle(learner.sentinel),
            kernel.TerminateProcess,
            handle(-1),  # The argument of TerminateProcess: this process.
            ctypes.c_ulong(_INFINITE),
            _WT_EXECUTEONLYONCE,
        )
    elif POSIX_SIGNALS:
        import fcntl

        # The learner's exit closes this pipe, which raises SIGIO. By default macOS ignores that.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGIO, libc._exit)
        fcntl.fcntl(learner.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(learner.sentinel, fcntl.F_SETFL, os.O_ASYNC)
