"""Play an environment at random, and name what would silently spoil training in it."""

import argparse

from voltrl import api
from voltrl.cli.composing import command_of, compose
from voltrl.cli.typed import whole_number
from voltrl.runs.received import env_settings
from voltrl.settings import Range, SetupError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="voltrl check", description=__doc__)
    parser.register("type", int, whole_number)
    parser.add_argument("settings", nargs="+", metavar="env=CHOICE | env.KEY=VALUE")
    parser.add_argument("--steps", type=int, default=2500, help="of each of four copies, at most")
    parser.add_argument("--seconds", type=float, default=20, help="stop playing after this long")
    parser.add_argument("--config-dir", help="your own folder of groups, as for `voltrl train`")
    parser.add_argument("--trust", action="store_true", help="import from a run folder you are in")
    options = parser.parse_intermixed_args(arguments)
    Range(above=0).require("--steps", options.steps)
    Range(above=0).require("--seconds", options.seconds)
    if not any(word.startswith("env=") for word in options.settings):
        raise SetupError("Name the environment, as in: voltrl check env=gym env.id=my_module:MyEnv")
    folders = [options.config_dir] if options.config_dir else []
    composed = compose([*options.settings, "tuned=none"], folders, options.trust)
    env = command_of(*composed, options.trust).config["data"]["init_args"]["env"]
    if api.check(env_settings(env, {}), options.steps, options.seconds):
        raise SystemExit(1)
