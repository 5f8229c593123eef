"""After `hide()`, voltrl's modules find in the standard library only what Windows has.

Other libraries see all of it, since they go by `sys.platform`. As a script, this is `voltrl`.
"""

import builtins
import multiprocessing.resource_tracker
import os
import re
import signal
from types import SimpleNamespace

POSIX_ONLY = (
    r"SIG(?!INT|TERM|BREAK|SEGV|ABRT|FPE|ILL|_DFL|_IGN).*|pthread_.*"
    r"|.*fork.*|killpg|setsid|set_blocking|O_(ASYNC|DIRECTORY|NOFOLLOW)"
)


def pruned(module, **changes):
    kept = {name: each for name, each in vars(module).items() if not re.fullmatch(POSIX_ONLY, name)}
    return SimpleNamespace(**kept | changes)


def open_no_folder(path, *arguments):
    if os.path.isdir(path):  # noqa: PTH112
        raise PermissionError(path)
    return os.open(path, *arguments)


def hide():
    real_import = builtins.__import__
    modules = {
        "os": pruned(os, open=open_no_folder),
        "signal": pruned(
            signal, Signals=[s for s in signal.Signals if not re.fullmatch(POSIX_ONLY, s.name)]
        ),
        "multiprocessing": pruned(multiprocessing, get_all_start_methods=lambda: ["spawn"]),
    }

    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        if (globals or {}).get("__name__", "").startswith("voltrl"):
            if name in ("fcntl", "resource"):
                raise ModuleNotFoundError(name)
            if name in modules:
                return modules[name]
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_


# A spawned worker runs its learner's script again, under the second name.
if __name__ in ("__main__", "__mp_main__"):
    hide()
if __name__ == "__main__":
    from voltrl.cli import main

    main()
