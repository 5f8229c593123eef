"""Continue a run from the settings in its folder."""

import argparse
from pathlib import Path

from voltrl.cli import STARTED_AT
from voltrl.cli.typed import read_overrides
from voltrl.runs.continuing import needs_the_program, resumed
from voltrl.runs.origins import CALLBACKS
from voltrl.runs.stored import read_run
from voltrl.runs.training import train
from voltrl.settings import SetupError
from voltrl.utils import trust
from voltrl.utils.flat import flatten, texts


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl resume", description=__doc__)
    parser.add_argument("run", help="a run folder")
    parser.add_argument(
        "changes", nargs="*", default=[], metavar="KEY=VALUE", help="such as a larger total_steps"
    )
    parser.add_argument("--trust", action="store_true", help="run the code that the run names")
    options = parser.parse_intermixed_args(arguments)
    folder, changes = Path(options.run).expanduser(), read_overrides(options.changes)
    received = trust.is_inside(Path.cwd(), folder.absolute())
    trust.import_from_here(received and not options.trust, texts(changes))
    if "run_dir" in changes:
        raise SetupError("resume goes on in the run's own folder. Copy that, and resume the copy.")
    run = read_run(folder)
    had_callbacks = run.summary.get("origins", {}).get(CALLBACKS)
    if had_callbacks and not flatten(run.config).get("trainer.callbacks"):
        raise needs_the_program(folder, CALLBACKS)
    train(resumed(folder, changes, options.trust), STARTED_AT)
