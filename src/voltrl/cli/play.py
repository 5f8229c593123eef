"""Play a turn-based game against a trained policy, in the terminal."""

import secrets
from collections import Counter
from contextlib import closing

import numpy as np
import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict

from voltrl.cli.stored_run import make_parser, open_run
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv
from voltrl.envs.making import make_env
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.envs.text_view import TextView
from voltrl.policies.actor import Actor
from voltrl.settings import Range, SetupError
from voltrl.utils.imports import import_class
from voltrl.utils.printing import printable, wrapped

_QUIT = ("q", "quit", "exit")

Seat = tuple[str, int]
"""A group's name, and an agent's number in it."""


def main(arguments: list[str]) -> None:
    parser = make_parser("play", __doc__)
    parser.add_argument("--seat", type=int, default=0, help="your agent; 0 is the first (default)")
    parser.add_argument("--games", type=int, default=1, help="how many (default: %(default)s)")
    options = parser.parse_intermixed_args(arguments)
    Range(at_least=1).require("--games", options.games)
    policy, settings, _, deterministic, _ = open_run(options)
    # A person would soon know the run's own deals by heart.
    seed = secrets.randbits(32) if options.seed is None else options.seed

    with closing(make_env(settings.for_eval(), env_seeds(seed, Purpose.TEST, 0, 1))) as env:
        groups = env.env_spec.groups
        seats = [(name, agent) for name, group in groups.items() for agent in range(group.agents)]
        if len(seats) < 2 or not all(isinstance(x.action, Discrete) for x in groups.values()):
            raise SetupError(
                "A person can play only a game of several agents, each with one Discrete action. "
                "To watch this policy, use voltrl record."
            )
        Range(at_least=0, at_most=len(seats) - 1).require("--seat", options.seat)
        policy.env_spec.require_compatible(env.env_spec)
        env.use_global_state(central=False)
        seat, actor = seats[options.seat], Actor(policy, env, seed, bool(deterministic))
        view = import_class(settings.text_view, TextView)(env, *seat)
        print("Type a move, or q to stop.")
        try:
            for _ in range(options.games):
                _play(env, actor, view, seats, seat)
        except (EOFError, KeyboardInterrupt):
            print("\nStopped.")


@torch.no_grad()
def _play(env: BatchedEnv, actor: Actor, view: TextView, seats: list[Seat], seat: Seat) -> None:
    step, returns = env.reset(), Counter[Seat]()
    groups, (own_group, own_agent) = env.env_spec.groups, seat

    def seen(step: TensorDict) -> object:
        shown = step[own_group, "observation"][0, own_agent]
        return spaces.as_raw(groups[own_group].observation, shown)

    while not step["done"][0]:
        step, told = actor(step), []
        for name, agent in seats:
            own, first = step[name][0, agent], int(spaces.lowest(groups[name].action))
            if not own.get("active_mask", True):
                continue
            if (name, agent) == seat and view.asks:
                options = spaces.choice_counts(groups[name].action)[0]
                legal = own.get("action_mask", torch.ones(options, dtype=torch.bool)).numpy()
                print(f"\n{view.position(seen(step), legal)}")
                view.note_move(option := _ask(view, legal))
                step[name, "action"][0, agent] = first + option
            else:
                told.append(view.note_move(int(own["action"]) - first))
        # Moves that are made at the same time as the person's are shown only after it.
        for text in filter(None, told):
            print(text)
        step = env.step(step)["next"]
        returns.update({(name, n): float(step[name, "reward"][0, n]) for name, n in seats})
    sides = {
        (name, n): groups[name].sides[n] if groups[name].sides else (name, n) for name, n in seats
    }
    others = np.mean([returns[each] for each in seats if sides[each] != sides[seat]])
    print(f"\n{view.ending(seen(step), returns[seat], float(others))}")


def _ask(view: TextView, legal: np.ndarray) -> int:
    while True:
        print(wrapped(f"Legal moves: {' '.join(map(view.name, np.flatnonzero(legal).tolist()))}"))
        option = view.option(typed := input("Your move: ").strip())
        if option is not None and legal[option]:
            return option
        if typed.lower() in _QUIT:
            raise EOFError
        print(f"{printable(typed)[:20]!r} is not a {'' if option is None else 'legal '}move.")
