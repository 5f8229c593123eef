"""Runs each command of a JSON list in this one process, which may grow by only a few gigabytes."""

import io
import json
import resource
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

import psutil

from voltrl.cli import main, subcommand

ROOM = 4 * 10**9


def outcome(command):
    began, status = time.monotonic(), 0
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        try:
            main(command.split())
        except SystemExit as stop:
            status = stop.code
        except Exception as error:
            status = repr(error)
    return {"status": status, "errors": errors.getvalue(), "seconds": time.monotonic() - began}


if __name__ == "__main__":
    subcommand("fit")
    # From what the libraries have mapped, which differs from one build of torch to another.
    limit = psutil.Process().memory_info().vms + ROOM
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (limit if hard < 0 else min(limit, hard), hard))
    for command in json.loads(sys.argv[1]):
        print(json.dumps(outcome(command)), flush=True)
