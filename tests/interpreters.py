"""Python processes that start without the ten seconds that importing the libraries takes.

A template process imports the libraries, but not voltrl, and forks whenever Python is to start.
Each fork becomes a true child of the process that asked, with its files, variables and process
group, so signals and exit statuses are real. It first forks a template of its own, and so its
ranks, workers and jobs start quickly too. This needs Linux; elsewhere Python starts as usual.
"""

import ctypes
import gc
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from multiprocessing import util
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

TEMPLATE = "template"
"""The name of such a process."""

_LIBRARIES = ("lightning.pytorch.cli", "torchrl.collectors", "gymnasium", "hydra", "jsonargparse")
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_LARGEST_ORDER = 2**17
_SPARE_FILES = 900


@contextmanager
def starting_quickly(unless=False):
    if unless or sys.platform != "linux":
        yield
        return
    with patch.object(subprocess, "_fork_exec", partial(_fork_exec, _first_template())):
        yield


@cache
def _first_template():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        _first_template.process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], env=variables, cwd="/"
        )
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return ours


def _fork_exec(template, *arguments):
    command, _, _, kept, folder, variables = arguments[:6]
    if not _can_be_forked(command):
        return import_module("_posixsubprocess").fork_exec(*arguments)
    stdin, stdout, stderr, errors = (arguments[place] for place in (6, 9, 11, 13))
    files = {n: n if fd == -1 else fd for n, fd in enumerate((stdin, stdout, stderr))}
    files |= {fd: fd for fd in kept if fd != errors}
    if variables is not None:
        variables = dict(os.fsdecode(pair).split("=", 1) for pair in variables)
    return _order(template, command, files, folder, variables, new_session=arguments[15])


def _spawn(template, path, command, kept, usual=util.spawnv_passfds):
    if "multiprocessing.forkserver" not in command[-1] or not _can_be_forked(command):
        return usual(path, command, kept)
    return _order(template, command, {fd: fd for fd in (0, 1, 2, *kept)}, None, None, False)


def _can_be_forked(command):
    program, *words = map(os.fsdecode, command)
    first = next((word for word in words if word not in ("-B", "-u")), "-")
    return program == sys.executable and (first in ("-c", "-m") or first.endswith(".py"))


def _order(template, command, files, folder, variables, new_session):
    order = {
        "words": [os.fsdecode(word) for word in command[1:]],
        "numbers": list(files),
        "folder": Path(os.fsdecode(folder or ".")).absolute(),
        "variables": dict(os.environ) if variables is None else variables,
        "new_session": new_session,
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }
    socket.send_fds(template, [pickle.dumps(order)], list(files.values()))
    return int(template.recv(32))


def _serve(line):
    """Returns only in a fork, with what that is to run."""
    _prctl(_PR_SET_NAME, TEMPLATE.encode())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        order, files, *_ = socket.recv_fds(line, _LARGEST_ORDER, 64)
        if not order:
            os._exit(0)
        reading, writing = os.pipe()
        # Twice, so that the orphan goes to the process that asked.
        if not (middle := os.fork()):
            if pid := os.fork():
                os.write(writing, str(pid).encode())
                os._exit(0)
            line.detach()
            return pickle.loads(order), files
        os.waitpid(middle, 0)
        line.send(os.read(reading, 32))
        for fd in (reading, writing, *files):
            os.close(fd)


def _become(order, files):
    if order["new_session"]:
        os.setsid()
    # Out of the way first, since one may have the number that another is to get.
    moved = [os.dup2(fd, _SPARE_FILES + place) for place, fd in enumerate(files)]
    os.closerange(0, _SPARE_FILES)
    for number, fd in zip(order["numbers"], moved, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["variables"])


def _run(order, template):
    _prctl(_PR_SET_NAME, b"python")
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if template is not None:
        subprocess._fork_exec = partial(_fork_exec, template)
        util.spawnv_passfds = partial(_spawn, template)
    # What the libraries read or draw as they are imported.
    rank_zero = import_module("lightning.fabric.utilities.rank_zero")
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    import_module("numpy.random").seed()
    import_module("torch").seed()
    signal.pthread_sigmask(signal.SIG_SETMASK, order["blocked"])

    words = order["words"]
    while words[0] in ("-B", "-u"):
        sys.dont_write_bytecode |= words.pop(0) == "-B"
    first = str(Path.cwd() if words[0] in ("-c", "-m") else Path(words[0]).absolute().parent)
    more = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = filter(None, [first * (not os.environ.get("PYTHONSAFEPATH")), *more])
    if words[0] == "-c":
        sys.argv, main = ["-c", *words[2:]], ModuleType("__main__")
        sys.modules["__main__"] = main
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")


def _prctl(option, value):
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _main():
    gc.disable()
    for name in _LIBRARIES:
        import_module(name)
    gc.freeze()
    gc.enable()
    line = socket.socket(fileno=int(sys.argv[1]))
    while True:
        order, files = _serve(line)
        _become(order, files)
        # The server that workers are forked from starts nothing else.
        if "multiprocessing.forkserver" in order["words"][-1]:
            return _run(order, None)
        ours, line = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            line.close()
            return _run(order, ours)
        ours.detach()
        # Or whoever reads this process's output would wait for its template too.
        os.closerange(0, line.fileno())
        os.closerange(line.fileno() + 1, _SPARE_FILES)


if __name__ == "__main__":
    _main()
