"""Frozen players from their names, and the pool of a policy's earlier selves."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.runner import Player, PolicyRunner
from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv
from voltrl.policies.policy import Policy
from voltrl.policies.stored import blank_cpu_policy, policy_from, read_checkpoint
from voltrl.settings import EnvSettings, PolicySettings, SetupError
from voltrl.settings.games import (
    SELVES,
    GameSettings,
    PinnedPlayer,
    digest_of,
    is_function,
    is_stored,
)
from voltrl.utils.devices import CPU, move
from voltrl.utils.imports import import_object, untagged
from voltrl.utils.references import MODEL_FILE


def pinned(name: str) -> str:
    """The name, which from now on stands for the same weights whatever happens to their file."""
    if isinstance(name, PinnedPlayer) or not is_stored(name):
        return name
    player, whole = PinnedPlayer(name), read_checkpoint(name)
    player.checkpoint = {key: whole[key] for key in ("voltrl", "state_dict")}
    player.digest = digest_of(name)
    return player


def make_opponent(name: str, game: BatchedEnv, seed: int, deterministic: bool = True) -> Player:
    """A stored policy takes its likeliest action if `deterministic`. It may import no code."""
    if name == "random":
        return random_player(game, seed)
    if is_function(name):
        return _asking(name, game)
    if isinstance(stored := pinned(name), PinnedPlayer):
        policy = policy_from(stored.checkpoint)
        policy.env_spec.require_compatible(game.env_spec)
        return PolicyRunner(policy.to(game.tensor_device), game, seed, deterministic)
    if ":" in name:
        # So that a script's file is refused now, and not in mid-rollout.
        game.scripted_actions(name)
    return lambda step: _with_actions(step, game.scripted_actions(name))


def make_teacher(name: str | None, game: BatchedEnv, seed: int) -> Player | None:
    """`auto` is the script of the game's recordings, or else its default opponent if not random."""
    if game.recorded_script is not None and name != "auto":
        raise SetupError("Recorded episodes are only for behaviour cloning, with teacher=auto.")
    if name == "auto":
        name = game.recorded_script or game.default_opponent
        if name in (None, "random"):
            raise SetupError(
                "This environment has no teacher of its own. "
                "Set teacher=RUN, or teacher=my_module:choose."
            )
    return None if name is None else make_opponent(name, game, seed)


def evaluation_opponents(settings: GameSettings, game: BatchedEnv) -> dict[str, str]:
    """By the label of their metrics. `rival`, if there is one, comes first."""
    main = game.default_opponent if settings.rival == "auto" else settings.rival
    opponents = {} if main is None else {"rival": main}
    for number, name in enumerate(settings.other_rivals):
        path = Path(name)
        label = untagged(name).rpartition(":")[2].strip("<>") if is_function(name) else path.stem
        if path.name == MODEL_FILE:
            label = "_".join(path.parts[-3:-1])
        opponents[f"{label}_{number}" if label in opponents else label] = name
    return opponents


def check_opponents(settings: GameSettings, game: BatchedEnv) -> None:
    """Raise now whatever making them would raise later."""
    names = {*settings.opponents, *evaluation_opponents(settings, game).values()} - {"self"}
    if names:
        require_two_sides(game)
    for name in names - set(SELVES):
        make_opponent(name, game, 0)


def require_two_sides(game: BatchedEnv) -> None:
    if not all(group.sides for group in game.env_spec.groups.values()):
        raise SetupError(
            "An opponent needs a game of two sides: two agents, or two kinds of name such as red_0 "
            "and blue_0. Set env.opponents=[self] env.rival=null env.other_rivals=[]."
        )


def random_player(game: BatchedEnv, seed: int) -> PolicyRunner:
    """Uniform over the allowed options, or Gaussian in a Box."""
    settings = vars(PolicySettings(encoder="mlp", hidden=[], critic="shared"))
    spec = game.env_spec.for_critic(central=False).to_plain()
    described = {"env_spec": spec, "settings": settings, "dtype": "float32", "rescale_inputs": True}
    policy = blank_cpu_policy(described)
    for network in policy.networks.values():
        for layer in network.action_head.modules():
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.zeros_(layer.weight)
    return PolicyRunner(policy.to(game.tensor_device), game, seed, deterministic=False)


def _asking(name: str, game: BatchedEnv) -> Player:
    choose, groups = import_object(name, "the opponent "), game.env_spec.groups

    def opponent(step: TensorDict) -> TensorDict:
        actions, shown = {}, move(step.select(*groups), CPU)
        for key, group in game.env_spec.groups.items():
            agents, actions[key] = shown[key], game.full_action_spec[key, "action"].zero()
            active = agents.get("active_mask", torch.ones(agents.shape, dtype=torch.bool))
            for agent in map(tuple, active.nonzero().tolist()):
                mask = agents["action_mask"][agent].numpy() if group.masked else None
                action = choose(
                    spaces.as_raw(group.observation, agents["observation"][agent]), mask
                )
                for path, _ in spaces.leaves(group.action):
                    part = spaces.pick(actions[key], path)
                    part[agent] = part.new_tensor(np.asarray(spaces.pick(action, path)).tolist())
        return _with_actions(step, actions)

    return opponent


def _with_actions(step: TensorDict, actions: dict[str, Tensor]) -> TensorDict:
    return step.update({name: {"action": action} for name, action in actions.items()})


class OpponentPool:
    """The weights of the latest `size` that joined, which one does `every` so many versions.

    The learner and each of its workers keep one, and make it the same offers.
    """

    def __init__(self, size: int, every: int) -> None:
        self._size, self._every = size, every
        self._joined = self._next_version = 0
        self.members: dict[int, dict[str, Tensor]] = {}
        """By their places."""
        self.initial: dict[str, Tensor] | None = None
        """Those that `init_from` gave the run. They have no place, and never leave."""

    def offer(self, policy: Policy, version: int) -> int | None:
        """The place that it takes, if it joins."""
        if version < self._next_version or not self._size:
            return None
        place = self._joined % self._size
        self.members[place] = snapshot(policy)
        self._joined, self._next_version = self._joined + 1, version + self._every
        return place

    def state_dict(self) -> dict[str, Any]:
        counts = (self._joined, self._next_version)
        return {"members": dict(self.members), "counts": counts, "initial": self.initial}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.members, (self._joined, self._next_version) = dict(state["members"]), state["counts"]
        self.initial = state.get("initial")


def snapshot(policy: Policy) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in policy.state_dict().items()}


def pool_for(env: EnvSettings) -> OpponentPool | None:
    if isinstance(env, GameSettings) and {"pool", "init_from"} & set(env.opponents):
        return OpponentPool(env.pool_size if "pool" in env.opponents else 0, env.pool_every)
    return None


def training_opponents(env: GameSettings, pool: OpponentPool | None) -> list[str]:
    """A run from nothing plays itself in place of `init_from`."""
    if "init_from" not in env.opponents or (pool and pool.initial):
        return env.opponents
    names = ["self" if name == "init_from" else name for name in env.opponents]
    return ["self"] if set(names) == {"self"} else names
