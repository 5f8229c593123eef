"""A game of two sides, of which opponents play one."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.collectors.opponents import OpponentPool, make_opponent, require_two_sides
from voltrl.collectors.runner import Player, PolicyRunner
from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.policies.policy import Policy
from voltrl.policies.stored import blank_cpu_policy
from voltrl.settings.games import SELVES

OUTCOMES = ("win_rate", "loss_rate")
"""Whether the learner's side earned more than the other, and whether less."""


class OpponentWrapper(BatchedEnv):
    """The game as the learner meets it: the other side's agents never act, and earn nothing.

    Each episode draws an opponent, and the learner changes sides from one to the next.

    Args:
        game: it is stepped only from here.
        opponents: their names; `self`, for an episode in which the learner has both sides;
            `pool`, for one of the `pool`; and `init_from`, for its `initial` weights.
        seed: of the draws, and of the opponents' actions.
        pool: of earlier selves, which `offer_to_pool` adds to.
        learner: a policy of the shape that they have.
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
        groups = {name: replace(g, takes_turns=True) for name, g in game.env_spec.groups.items()}
        spec = replace(game.env_spec, groups=groups, metrics=(*game.env_spec.metrics, *OUTCOMES))
        super().__init__(spec, game.num_envs, game.time_limit)
        game.env_spec = replace(game.env_spec, groups=groups)
        self.steps_per_second, self.recorded_script = game.steps_per_second, game.recorded_script
        self.distinct_episodes = game.distinct_episodes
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
            self._players["init_from"] = PolicyRunner(initial, game, seed + 1, deterministic=True)
        self._selves: dict[int, Policy] = {}
        for place in pool.members if pool else ():
            self._seat(place)
        self._sides = {name: torch.tensor(group.sides) for name, group in groups.items()}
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
        # So that every evaluation plays the two sides equally often. A reset changes the side.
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
        runners = {name: x for name, x in self._players.items() if isinstance(x, PolicyRunner)}
        return {
            "game": game,
            "actors": {name: runner.state_dict() for name, runner in runners.items()},
            "random": self._random.bit_generator.state,
            "own_side": self._own_side,
            "lead": self._lead.clone(),
            "playing": self._playing.tolist(),
        }

    def load_simulation(self, saved: Tree) -> None:
        self._game.load_simulation(saved["game"])
        for name, player in self._players.items():
            if isinstance(player, PolicyRunner):
                player.load_state_dict(saved["actors"][name])
        self._random.bit_generator.state = saved["random"]
        self._own_side, self._lead = saved["own_side"], saved["lead"].clone()
        self._playing = np.array(saved["playing"], object)

    def _take_step(self, tensordict: TensorDict) -> tuple[Tree, Tree]:
        # A copy, since the learner's record is to hold only what the learner did.
        step = tensordict.copy()
        for opponent in sorted(set(self._playing) - {"self"}):
            theirs, here = tensordict.exclude("state").copy(), self._against(opponent)[:, None]
            for name, active in self._active.items():
                theirs[name, "active_mask"] = active & here & ~self._own(name)
            theirs = self._players[opponent](theirs)
            for name in self._active:
                moves, action = theirs[name, "active_mask"], step[name, "action"].clone()
                action[moves] = theirs[name, "action"][moves]
                step[name, "action"] = action
        return super()._take_step(step)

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
            self._players[f"pool {place}"] = PolicyRunner(member, self._game, seed, False)
        self._selves[place].load_state_dict(self._pool.members[place])
