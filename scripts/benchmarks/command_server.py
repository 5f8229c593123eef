"""Running many voltrl commands in one process, so that the libraries are imported once."""

import faulthandler
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

_LINES_SHOWN = 200


class CommandFailed(Exception):
    """Its text ends with what the command printed."""


class CommandHung(CommandFailed):
    """It ran out of time, and what it printed says where."""


class CommandServer:
    """A command that crashes, hangs or breaks CUDA costs its process. The next gets a new one."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, *words: str, seconds: float) -> str:
        """What `voltrl WORDS` prints."""
        self._log.write_bytes(b"")
        process = self._process = self._process or self._start()
        failure, how = CommandFailed, "failed"
        try:
            self._pipe.send(words)
            if not self._pipe.poll(max(seconds, 0)):
                failure, how = CommandHung, f"was stopped after {seconds:.0f} s"
                process.send_signal(signal.SIGUSR2)
                self.close()
            elif self._pipe.recv():
                return self._log.read_text(errors="replace")
        except (EOFError, ConnectionError):
            self.close()
            how = f"ended its process with status {process.returncode}"
        lines = self._log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
        raise failure("\n".join([f"voltrl {' '.join(words)} {how}:", *lines]))

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            # The group has its workers too.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        with theirs, self._log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-u", __file__, str(theirs.fileno())],
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def serve(pipe: Connection) -> None:
    faulthandler.enable()
    # Print every thread's stack, and then end.
    faulthandler.register(signal.SIGUSR2, chain=True)
    # Not at the top, which the process that gives the commands imports too.
    import torch

    from voltrl.cli import main

    while True:
        try:
            words = pipe.recv()
        except EOFError:
            return
        try:
            main(list(words))
        except (Exception, SystemExit) as error:
            # `main` hides the traceback of an error that it takes for the user's.
            error.__suppress_context__ = False
            traceback.print_exc()
            if torch.cuda.is_initialized():
                # After a failed kernel every CUDA call raises, and so this ends the process.
                torch.cuda.synchronize()
            pipe.send(False)
        else:
            pipe.send(True)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
