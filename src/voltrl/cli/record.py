"""Write a GIF of a trained policy playing episodes that training never saw."""

from contextlib import closing
from pathlib import Path

from voltrl.cli.stored_run import default_output, make_parser, open_run
from voltrl.envs.seeds import Purpose, env_seeds, seed_global_streams
from voltrl.evaluation.recording import Recorder
from voltrl.runs.files import write_output
from voltrl.settings import SetupError
from voltrl.settings.checks import require_range


def main(arguments: list[str]) -> None:
    parser = make_parser("record", __doc__)
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        help="the file to write (default: recording.gif in a run folder, or beside a checkpoint)",
    )
    parser.add_argument("--episodes", type=int, default=1, help="how many (default: %(default)s)")
    parser.add_argument(
        "--max-steps", type=int, default=1000, help="cut the clip here (default: %(default)s)"
    )
    options = parser.parse_intermixed_args(arguments)
    require_range("", options, "episodes", "max_steps", at_least=1)
    output = options.output or default_output(options.run, "recording.gif")
    if output.suffix.lower() != ".gif":
        raise SetupError(f"--output {output} is to hold a GIF. End its name with .gif.")

    policy, env, seed, deterministic, _ = open_run(options)
    (seed,) = env_seeds(seed, Purpose.TEST, 0, 1)
    seed_global_streams(seed)
    with closing(Recorder(env, seed)) as recorder:
        gif = recorder.gif(policy, options.episodes, options.max_steps, deterministic)
    write_output(output, gif)
    print(f"Wrote {output}")
