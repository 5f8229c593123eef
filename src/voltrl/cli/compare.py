"""Play several players on the same episodes, and give each one's difference from the first."""

import json
import sys
from contextlib import redirect_stdout

from voltrl.cli.stored_run import as_play, make_parser, runs_and_changes
from voltrl.evaluation.episodes import require_same_rivals
from voltrl.evaluation.players import RANDOM
from voltrl.runs import matching
from voltrl.settings import SetupError
from voltrl.utils.imports import import_object
from voltrl.utils.players import is_function
from voltrl.utils.references import locate


def main(arguments: list[str]) -> None:
    about = f"{__doc__} Besides runs, they may be `random`, or my_module:choose."
    parser = make_parser("compare", about, several=True)
    parser.add_argument("--episodes", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    names, changes = runs_and_changes(options)
    others = [x for x in names if x == RANDOM or (is_function(x) and not locate(x).exists())]

    # Environments like to print, and standard output is for the result alone.
    with redirect_stdout(sys.stderr):
        runs = {x: as_play(options, x, changes, options.episodes) for x in names if x not in others}
        if not runs:
            raise SetupError("Only a run knows its environment. Name one, or use voltrl.compare.")
        host = next(iter(runs.values()))
        require_same_rivals(host.player, host.env, [x.partition("=")[0] for x in changes])
        found = {x: x if x == RANDOM else import_object(x, "the player ") for x in others}
        plays = {x: runs.get(x) or host._replace(player=found[x]) for x in names}
        results = matching.compare(plays)
    print(json.dumps(results) if options.json else matching.in_words(results))
