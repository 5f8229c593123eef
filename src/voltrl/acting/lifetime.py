"""A worker process ends when its learner does, and leaves stop signals to the learner."""

import ctypes
import os
import signal
import sys
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import Any

from voltrl.settings.run import POSIX_SIGNALS, STOP_SIGNALS

_INFINITE = 0xFFFFFFFF
_WT_EXECUTEONLYONCE = 8


def leave_signals_to(learner: BaseProcess) -> None:
    """It is for the learner to wind down."""

    def pass_on(number: int, _: Any) -> None:
        # Ctrl-C reaches it anyway, and twice means "at once".
        if number != signal.SIGINT and learner.pid and learner.is_alive():
            os.kill(learner.pid, number)

    for number in STOP_SIGNALS:
        # On Windows, even a handler that does nothing would break off a read of the pipe.
        signal.signal(number, pass_on if POSIX_SIGNALS else signal.SIG_IGN)
    if sys.platform != "win32" and POSIX_SIGNALS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def end_with(learner: BaseProcess) -> None:
    """End this process once the learner is gone, wherever this one is stuck."""

    def watch() -> None:
        learner.join()
        os._exit(1)

    # This also sees a learner that is gone already. But it needs the GIL, which a simulator's
    # compiled code may never release, so the system is given a C function to call as well.
    Thread(target=watch, daemon=True).start()
    if sys.platform == "win32":
        kernel, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        kernel.RegisterWaitForSingleObject(
            ctypes.byref(handle()),
            handle(learner.sentinel),
            kernel.TerminateProcess,
            handle(-1),  # Its argument, which stands for this process.
            ctypes.c_ulong(_INFINITE),
            _WT_EXECUTEONLYONCE,
        )
    elif POSIX_SIGNALS:
        import fcntl

        # The learner's end closes this pipe, which raises SIGIO. By default macOS ignores that.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGIO, libc._exit)
        fcntl.fcntl(learner.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(learner.sentinel, fcntl.F_SETFL, os.O_ASYNC)
