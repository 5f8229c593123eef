"""The signals that stop a run, on this platform."""

import signal

STOP_SIGNALS = tuple(
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")
)
"""SIGUSR1 is the usual warning that SLURM is about to requeue a job. SIGBREAK is Windows's."""
POSIX_SIGNALS = hasattr(signal, "pthread_sigmask")
"""Whether signals can be blocked and passed on. On Windows `os.kill` ends its target at once, and
Ctrl-C and Ctrl-Break reach every process of the console anyway."""
