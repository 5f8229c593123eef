"""Frozen players, from their names."""

import pkgutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.acting.actor import Actor, Player
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv
from voltrl.policies.stored import blank_cpu_policy, load
from voltrl.settings import PolicySettings, SetupError
from voltrl.settings.games import GameSettings, is_function
from voltrl.settings.references import MODEL_FILE


def make_rival(name: str, game: BatchedEnv, seed: int) -> Player:
    """A checkpoint takes its likeliest action."""
    if name == "random":
        return random_actor(game, seed)
    if is_function(name):
        return _asking(name, game)
    if Path(name).is_absolute():
        policy = load(name)
        policy.layout.require_compatible(game.layout)
        return Actor(policy, game, seed, deterministic=True)
    return lambda step: _with_actions(step, game.scripted_actions(name))


def make_teacher(name: str | None, game: BatchedEnv, seed: int) -> Player | None:
    """`auto` is the script of the game's recordings, or else a usual rival that is not random."""
    if game.recorded_script is not None and name != "auto":
        raise SetupError("Recorded episodes are for cloning. Use algo=bc with teacher=auto.")
    if name == "auto":
        name = game.recorded_script or game.usual_rival
        if name in (None, "random"):
            raise SetupError(
                "This environment has no teacher of its own. "
                "Set teacher=RUN, or teacher=my_module:choose."
            )
    return None if name is None else make_rival(name, game, seed)


def evaluation_rivals(settings: GameSettings, game: BatchedEnv) -> dict[str, str]:
    """By the label of their metrics. `rival`, if there is one, comes first."""
    main = game.usual_rival if settings.rival == "auto" else settings.rival
    rivals = {} if main is None else {"rival": main}
    for number, name in enumerate(settings.other_rivals):
        path = Path(name)
        label = name.partition(":")[2] if is_function(name) else path.stem
        if path.name == MODEL_FILE:
            label = "_".join(path.parts[-3:-1])
        rivals[f"{label}_{number}" if label in rivals else label] = name
    return rivals


def check_rivals(settings: GameSettings, game: BatchedEnv) -> None:
    """Raise now whatever making them would raise later."""
    names = {*settings.opponents, *evaluation_rivals(settings, game).values()} - {"self"}
    if names:
        require_two_sides(game)
    for name in names - {"pool"}:
        make_rival(name, game, 0)


def require_two_sides(game: BatchedEnv) -> None:
    if not all(group.sides for group in game.layout.groups.values()):
        raise SetupError(
            "A rival needs a game of two sides: two agents, or two kinds of name such as red_0 and "
            "blue_0. Set env.opponents=[self] env.rival=null env.other_rivals=[]."
        )


def random_actor(game: BatchedEnv, seed: int) -> Actor:
    """Uniform over the allowed options, or Gaussian in a Box."""
    settings = vars(PolicySettings(encoder="mlp", hidden=[], critic="shared"))
    layout = game.layout.for_critic(central=False).to_plain()
    policy = blank_cpu_policy({"layout": layout, "settings": settings, "dtype": "float32"})
    for network in policy.networks.values():
        torch.nn.init.zeros_(network.action_head.linear.weight)
    return Actor(policy, game, seed, deterministic=False)


def _asking(name: str, game: BatchedEnv) -> Player:
    try:
        choose = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"Cannot import the rival {name}: {error}. Run from a folder that has its module."
        ) from error

    def rival(step: TensorDict) -> TensorDict:
        actions = {}
        for key, group in game.layout.groups.items():
            slots, actions[key] = step[key], game.full_action_spec[key, "action"].zero()
            acts = slots.get("acts", torch.ones(slots.shape, dtype=torch.bool))
            for slot in map(tuple, acts.nonzero().tolist()):
                mask = slots["action_mask"][slot].numpy() if group.masked else None
                action = choose(_raw(group.observation, slots["observation"][slot]), mask)
                actions[key][slot] = torch.as_tensor(np.asarray(action))
        return _with_actions(step, actions)

    return rival


def _raw(space: Any, observation: Any) -> Any:
    entries = spaces.children(space)
    if entries is None:
        return observation.numpy().astype(space.dtype)[()]
    raw = {key: _raw(entry, observation[key]) for key, entry in entries.items()}
    return tuple(raw.values()) if isinstance(space.spaces, tuple) else raw


def _with_actions(step: TensorDict, actions: dict[str, Tensor]) -> TensorDict:
    return step.update({name: {"action": action} for name, action in actions.items()})
