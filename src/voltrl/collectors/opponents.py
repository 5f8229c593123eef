"""Opponents and teachers, the pool of a policy's earlier selves, and games against them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.envs import spaces
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.policies.actor import Actor, Player, with_turns
from voltrl.policies.policy import Policy
from voltrl.policies.stored import blank_cpu_policy, policy_from, read_checkpoint
from voltrl.settings import EnvSettings, PolicySettings, SetupError
from voltrl.settings.games import GameSettings
from voltrl.utils.devices import CPU, move
from voltrl.utils.imports import import_object, untagged
from voltrl.utils.players import SELVES, PinnedPlayer, digest_of, is_function, is_stored
from voltrl.utils.references import MODEL_FILE


def pinned(name: str) -> str:
    """A stored player's name with its checkpoint attached, so that its file may later change."""
    if isinstance(name, PinnedPlayer) or not is_stored(name):
        return name
    player, whole = PinnedPlayer(name), read_checkpoint(name)
    player.checkpoint = {key: whole[key] for key in ("voltrl", "state_dict")}
    player.digest = digest_of(name)
    return player


def make_opponent(name: str, game: BatchedEnv, seed: int, deterministic: bool = True) -> Player:
    """The named player. A stored policy is greedy if `deterministic`, and may import no code."""
    if name == "random":
        return random_player(game, seed)
    if is_function(name):
        choose = import_object(name, "the opponent ")
        return function_player(lambda observation, mask, _: choose(observation, mask), game)
    if isinstance(stored := pinned(name), PinnedPlayer):
        policy = stored.policy or policy_from(stored.checkpoint)
        policy.env_spec.require_compatible(game.env_spec)
        return Actor(policy.to(game.tensor_device), game, seed, deterministic)
    if ":" in name:
        # Run the script once, so that a bad file is refused now and not in mid-rollout.
        game.scripted_actions(name)
    return lambda step: _with_actions(step, game.scripted_actions(name))


def make_teacher(name: str | None, game: BatchedEnv, seed: int) -> Player | None:
    """The named teacher. `auto` is the game's recordings, or else its default opponent."""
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
    """The opponents' names by the labels of their metrics. Any `rival` comes first."""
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
    """Make every opponent once, so that a bad one is refused before training."""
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


def random_player(game: BatchedEnv, seed: int) -> Actor:
    """A player that is uniform over the allowed options, or Gaussian in a Box."""
    settings = vars(PolicySettings(encoder="mlp", hidden=[], critic="shared", choose_from="none"))
    spec = game.env_spec.for_critic(central=False).to_plain()
    described = {"env_spec": spec, "settings": settings, "dtype": "float32", "rescale_inputs": True}
    policy = blank_cpu_policy(described)
    for network in policy.networks.values():
        for layer in network.action_head.modules():
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.zeros_(layer.weight)
    return Actor(policy.to(game.tensor_device), game, seed, deterministic=False)


def function_player(choose: Callable[..., Any], game: BatchedEnv) -> Player:
    """A player that calls `choose(observation, mask, (group, env, agent))` for active agents."""
    groups = game.env_spec.groups

    def opponent(step: TensorDict) -> TensorDict:
        actions, shown = {}, move(step.select(*groups), CPU)
        for key, group in game.env_spec.groups.items():
            agents, actions[key] = shown[key], game.full_action_spec[key, "action"].zero()
            active = agents.get("active_mask", torch.ones(agents.shape, dtype=torch.bool))
            for agent in map(tuple, active.nonzero().tolist()):
                mask = agents["action_mask"][agent].numpy() if group.masked else None
                seen = spaces.as_raw(group.observation, agents["observation"][agent])
                action = choose(seen, mask, (key, *agent))
                for path, _ in spaces.leaves(group.action):
                    part = spaces.pick(actions[key], path)
                    part[agent] = part.new_tensor(np.asarray(spaces.pick(action, path)).tolist())
        return _with_actions(step, actions)

    return opponent


def _with_actions(step: TensorDict, actions: dict[str, Tensor]) -> TensorDict:
    return step.update({name: {"action": action} for name, action in actions.items()})


class OpponentPool:
    """The latest `size` snapshots of a policy, taken `every` so many versions.

    The learner and each worker keep their own pool, and offer it the same versions.
    """

    def __init__(self, size: int, every: int) -> None:
        self._size, self._every = size, every
        self._joined = self._next_version = 0
        self.members: dict[int, dict[str, Tensor]] = {}
        """The snapshots, by their places in the pool."""
        self.initial: dict[str, Tensor] | None = None
        """The weights that the run started from under `init_from`. They are never replaced."""

    def offer(self, policy: Policy, version: int) -> int | None:
        """Take a snapshot if one is due, and return its place."""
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
    """The opponents' names. A run without `init_from` plays itself in that opponent's place."""
    if "init_from" not in env.opponents or (pool and pool.initial):
        return env.opponents
    names = ["self" if name == "init_from" else name for name in env.opponents]
    return ["self"] if set(names) == {"self"} else names


OUTCOMES = ("win_rate", "loss_rate")
"""Whether the learner's side earned more than the other, and whether less."""


class OpponentWrapper(BatchedEnv):
    """A game in which opponents play one side. To the learner, that side never acts or earns.

    Each episode draws an opponent, and the learner changes sides from one to the next.

    Args:
        game: the game, which nothing else may step.
        opponents: their names. Under `self` the learner has both sides, `pool` is a member of the
            `pool`, and `init_from` is the pool's `initial` weights.
        seed: of the draws, and of the opponents' actions.
        pool: the learner's earlier selves, to which `offer_to_pool` adds.
        learner: the policy whose shape the pool's members have.
        deterministic: whether stored policies take their likeliest action.
    """

    def __init__(
        self,
        game: BatchedEnv,
        opponents: list[str],
        seed: int,
        pool: OpponentPool | None = None,
        learner: Policy | None = None,
        deterministic: bool = True,
    ) -> None:
        require_two_sides(game)
        spec = game.env_spec = with_turns(game.env_spec)
        scored = replace(spec, metrics=(*spec.metrics, *OUTCOMES))
        super().__init__(scored, game.num_envs, game.time_limit)
        self.steps_per_second, self.recorded_script = game.steps_per_second, game.recorded_script
        self.distinct_episodes, self.may_be_blind = game.distinct_episodes, game.may_be_blind
        self.info_stats, self.applied_calls = game.info_stats, game.applied_calls
        self.info_stats.counts = lambda env, slot: bool(self._own(slot[0])[env, slot[1]])
        self._game, self._opponents = game, opponents
        self._pool, self._learner = pool, learner
        self._random = np.random.default_rng(seed)
        self._players: dict[str, Player] = {
            name: make_opponent(name, game, seed + 1, deterministic)
            for name in opponents
            if name not in SELVES
        }
        if "init_from" in opponents:
            assert pool and pool.initial and learner
            initial = blank_cpu_policy(learner.describe())
            initial.load_state_dict(pool.initial)
            self._players["init_from"] = Actor(initial, game, seed + 1, deterministic=True)
        self._selves: dict[int, Policy] = {}
        for place in pool.members if pool else ():
            self._seat(place)
        self._sides = {name: torch.tensor(group.sides) for name, group in spec.groups.items()}
        self._own_side = self._first_side = torch.arange(seed, seed + self.num_envs) % 2
        self._lead = torch.zeros(self.num_envs, dtype=torch.float64)
        self._playing = np.full(self.num_envs, "self", object)
        self._draw(np.ones(self.num_envs, bool))

    def offer_to_pool(self, policy: Policy, version: int) -> None:
        if self._pool and (place := self._pool.offer(policy, version)) is not None:
            self._seat(place)

    def observe(self) -> Tree:
        view, self._active = dict(self._game.observe()), {}
        for name in self._sides:
            own = self._own(name)
            self._active[name] = view[name].get("active_mask", torch.ones_like(own))
            view[name] = view[name] | {"active_mask": self._active[name] & own}
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        outcome = self._game.step_envs(actions)
        for name, sides in self._sides.items():
            reward = outcome[name]["reward"]
            self._lead += torch.where(sides == self._own_side[:, None], reward, -reward).sum(1)
            outcome[name]["reward"] = reward * self._own(name)
        metrics = outcome.setdefault("metrics", {})
        for name in self.env_spec.zero_sum_metrics:
            metrics[name] = metrics[name] * (1 - 2 * self._own_side)
        for name, happened in zip(OUTCOMES, (self._lead > 0, self._lead < 0), strict=True):
            metrics[name] = happened.float().masked_fill(self._against("self"), torch.nan)
        return outcome

    def reset_envs(self, which: Tensor) -> None:
        self._game.reset_envs(which)
        self._own_side = self._own_side ^ which
        self._lead = self._lead.masked_fill(which, 0)
        self._draw(which.numpy())

    def use_global_state(self, central: bool) -> None:
        super().use_global_state(central)
        self._game.use_global_state(central)

    def rewind(self, total_envs: int) -> None:
        self._game.steps_taken = self.steps_taken
        self._game.rewind(total_envs)
        # Every evaluation must play both sides equally often, and the coming reset changes sides.
        self._own_side = self._first_side ^ (self.steps_taken > 0)

    def simulators(self) -> list[Any]:
        return self._game.simulators()

    def scripted_actions(self, script: str) -> dict[str, Tensor]:
        return self._game.scripted_actions(script)

    def close_envs(self) -> None:
        self._game.close()

    def save_simulation(self) -> Tree | None:
        if (game := self._game.save_simulation()) is None:
            return None
        actors = {name: x for name, x in self._players.items() if isinstance(x, Actor)}
        return {
            "game": game,
            "actors": {name: actor.state_dict() for name, actor in actors.items()},
            "random": self._random.bit_generator.state,
            "own_side": self._own_side,
            "lead": self._lead.clone(),
            "playing": self._playing.tolist(),
        }

    def load_simulation(self, saved: Tree) -> None:
        self._game.load_simulation(saved["game"])
        for name, player in self._players.items():
            if isinstance(player, Actor):
                player.load_state_dict(saved["actors"][name])
        self._random.bit_generator.state = saved["random"]
        self._own_side, self._lead = saved["own_side"], saved["lead"].clone()
        self._playing = np.array(saved["playing"], object)

    def _take_step(self, step: Any) -> tuple[Tree, Tree]:
        if "pool" in self._opponents and not self._selves and self._learner:
            # The environments are being stepped before training has made its first offer.
            self.offer_to_pool(self._learner, 0)
        # A copy, since the learner's record must hold only the learner's own actions.
        joint = {name: dict(step[name]) for name in self._sides}
        for opponent in sorted(set(self._playing) - {"self"}):
            theirs, here = self.as_tensordict(step).exclude("state").copy(), self._against(opponent)
            for name, active in self._active.items():
                theirs[name, "active_mask"] = active & here[:, None] & ~self._own(name)
            theirs = self._players[opponent](theirs)
            for name, own in joint.items():
                moves, own["action"] = theirs[name, "active_mask"], own["action"].clone()
                own["action"][moves] = theirs[name, "action"][moves]
        return super()._take_step(joint)

    def _against(self, opponent: str) -> Tensor:
        return torch.from_numpy(self._playing == opponent)

    def _own(self, group: str) -> Tensor:
        """The slots [envs, agents] that the learner plays."""
        return (self._sides[group] == self._own_side[:, None]) | self._against("self")[:, None]

    def _draw(self, which: np.ndarray) -> None:
        drawn = self._random.choice(np.array(self._opponents, object), which.sum())
        members = [f"pool {place}" for place in range(max(1, len(self._selves)))]
        drawn[drawn == "pool"] = self._random.choice(members, (drawn == "pool").sum()).tolist()
        self._playing[which] = drawn

    def _seat(self, place: int) -> None:
        """Let the pool's member in that place play."""
        assert self._pool and self._learner
        if place not in self._selves:
            member = self._selves[place] = blank_cpu_policy(self._learner.describe())
            seed = int(self._random.integers(2**62))
            self._players[f"pool {place}"] = Actor(member, self._game, seed, False)
        self._selves[place].load_state_dict(self._pool.members[place])
