"""Python processes that start without the seconds that importing the libraries takes.

A template process imports the libraries, but not voltrl, and forks whenever Python is to start.
Each fork becomes a true child of the process that asked, with its files, variables and process
group, so signals and exit statuses are real. It first forks a template of its own, and so its
ranks, workers and jobs start quickly too. This needs Linux; elsewhere Python starts as usual.
"""

import atexit
import ctypes
import gc
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from multiprocessing import util
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

TEMPLATE = "template"
"""The process name of a template."""

_LIBRARIES = ("lightning.pytorch.cli", "torchrl.collectors", "gymnasium", "hydra", "jsonargparse")
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_LARGEST_REQUEST = 2**17
_SPARE_FILES = 900


@contextmanager
def starting_quickly(unless=False):
    """Within this, `subprocess` forks its Python processes from the template."""
    if unless or sys.platform != "linux":
        yield
        return
    with patch.object(subprocess, "_fork_exec", partial(_fork_exec, _first_template())):
        yield


@cache
def _first_template():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        # With no interpreter flags, since multiprocessing would hand those on.
        command = [sys.executable, __file__, str(theirs.fileno())]
        unset = ("PYTHONPATH", "PYTHONSAFEPATH")
        variables = {name: value for name, value in os.environ.items() if name not in unset}
        _first_template.process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], env=variables, cwd="/"
        )
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    return ours


def _fork_exec(template, *arguments):
    """Stands in for the function with which `subprocess` starts a process."""
    command, _, _, kept, folder, variables = arguments[:6]
    if not _can_be_forked(command):
        return import_module("_posixsubprocess").fork_exec(*arguments)
    stdin, stdout, stderr, errors = (arguments[place] for place in (6, 9, 11, 13))
    files = {n: n if fd == -1 else fd for n, fd in enumerate((stdin, stdout, stderr))}
    files |= {fd: fd for fd in kept if fd != errors}
    if variables is not None:
        variables = dict(os.fsdecode(pair).split("=", 1) for pair in variables)
    return _request_fork(template, command, files, folder, variables, new_session=arguments[15])


def _spawn(template, path, command, kept, usual=util.spawnv_passfds):
    """Stands in for the function with which `multiprocessing` starts its fork server."""
    if "multiprocessing.forkserver" not in os.fsdecode(command[-1]) or not _can_be_forked(command):
        return usual(path, command, kept)
    return _request_fork(template, command, {fd: fd for fd in (0, 1, 2, *kept)}, None, None, False)


def _can_be_forked(command):
    program, *words = map(os.fsdecode, command)
    first = next((word for word in words if word not in ("-B", "-u")), "-")
    return program == sys.executable and (first in ("-c", "-m") or first.endswith(".py"))


def _request_fork(template, command, files, folder, variables, new_session):
    """Have the template run the command, and return the new process's id."""
    request = {
        "words": [os.fsdecode(word) for word in command[1:]],
        "numbers": list(files),
        "folder": Path(os.fsdecode(folder or ".")).absolute(),
        "variables": dict(os.environ) if variables is None else variables,
        "new_session": new_session,
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }
    socket.send_fds(template, [pickle.dumps(request)], list(files.values()))
    return int(template.recv(32))


def _serve(connection):
    """Fork for each request. This returns only in a fork, with its request and its files."""
    _prctl(_PR_SET_NAME, TEMPLATE.encode())
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        request, files, *_ = socket.recv_fds(connection, _LARGEST_REQUEST, 64)
        if not request:
            os._exit(0)
        reading, writing = os.pipe()
        # Fork twice, so that the process that asked adopts the orphan.
        if not (middle := os.fork()):
            if pid := os.fork():
                os.write(writing, str(pid).encode())
                os._exit(0)
            connection.detach()
            return pickle.loads(request), files
        os.waitpid(middle, 0)
        connection.send(os.read(reading, 32))
        for fd in (reading, writing, *files):
            os.close(fd)


def _take_surroundings(request, files):
    """Give this fork the session, files, folder and variables that were asked for."""
    if request["new_session"]:
        os.setsid()
    # Move the files out of the way first, since one may have the number that another is to get.
    moved = [os.dup2(fd, _SPARE_FILES + place) for place, fd in enumerate(files)]
    os.closerange(0, _SPARE_FILES)
    for number, fd in zip(request["numbers"], moved, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])


def _run(request, template):
    """Run the request's command as a new interpreter would."""
    _prctl(_PR_SET_NAME, b"python")
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if template is not None:
        subprocess._fork_exec = partial(_fork_exec, template)
        util.spawnv_passfds = partial(_spawn, template)
    # The libraries read the rank and draw their seeds as they are imported.
    rank_zero = import_module("lightning.fabric.utilities.rank_zero")
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    import_module("numpy.random").seed()
    import_module("torch").seed()
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])

    words = request["words"]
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


def _exit(status):
    """End as Python does, but skip the half second of freeing the libraries' modules."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _prctl(option, value):
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _main():
    del sys.path[0]  # This file's folder.
    gc.disable()
    for name in _LIBRARIES:
        import_module(name)
    gc.freeze()
    gc.enable()
    connection = socket.socket(fileno=int(sys.argv[1]))
    while True:
        request, files = _serve(connection)
        _take_surroundings(request, files)
        # The server that workers are forked from starts nothing else.
        if "multiprocessing.forkserver" in request["words"][-1]:
            return _run(request, None)
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            connection.close()
            return _run(request, ours)
        ours.detach()
        # Otherwise whoever reads the command's output would wait for its template too.
        os.closerange(0, connection.fileno())
        os.closerange(connection.fileno() + 1, _SPARE_FILES)


if __name__ == "__main__":
    try:
        _main()
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        _exit(stop.code)
    _exit(0)
