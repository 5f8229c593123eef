"""Write a GIF of a trained policy playing episodes that training never saw."""

from contextlib import closing

from voltrl.cli.stored_run import make_parser, open_run, output_file
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.evaluation.recording import Recorder
from voltrl.runs.files import write_output
from voltrl.settings import Range


def main(arguments: list[str]) -> None:
    parser = make_parser("record", __doc__, "recording.gif")
    parser.add_argument("--episodes", type=int, default=1, help="how many (default: %(default)s)")
    parser.add_argument(
        "--max-steps", type=int, default=1000, help="cut the clip here (default: %(default)s)"
    )
    options = parser.parse_intermixed_args(arguments)
    Range(at_least=1).require("--episodes", options.episodes)
    Range(at_least=1).require("--max-steps", options.max_steps)
    output = output_file(options, "recording.gif")

    policy, env, seed, deterministic, _ = open_run(options)
    (seed,) = env_seeds(seed, Purpose.TEST, 0, 1)
    with closing(Recorder(env, seed)) as recorder:
        gif = recorder.gif(policy, options.episodes, options.max_steps, deterministic)
    write_output(output, gif)
    print(f"Wrote {output}")
