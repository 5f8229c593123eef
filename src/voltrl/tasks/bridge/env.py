"""Bridge, as an environment of the contract."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec, space_bytes
from voltrl.tasks.bridge import bit_views, compact_view, critic_view, table
from voltrl.tasks.bridge.auction import AUCTION, CALL_COUNT
from voltrl.tasks.bridge.ben import ben_calls, read_network
from voltrl.tasks.bridge.bidder import natural_calls
from voltrl.tasks.bridge.notation import PASS
from voltrl.tasks.bridge.settings import BridgeSettings
from voltrl.tasks.bridge.supply import BoardSupply
from voltrl.tasks.bridge.table import MOST_IMPS, WORST_SCORE

_TEAMS = (0, 1, 0, 1)
_SIGNS = 1 - 2 * torch.tensor(_TEAMS)


class BridgeEnv(BatchedEnv):
    """A step is one call, and an episode is a board. Its reward comes after the last call."""

    default_opponent = "rules"

    @staticmethod
    def bytes_per_env(settings: BridgeSettings) -> int:
        space, _, _ = _observation(settings.observation)
        return table.BOARD.itemsize + AUCTION.itemsize + 4 * space_bytes(space)

    def __init__(self, settings: BridgeSettings, seeds: Sequence[int]) -> None:
        space, public, self._observe = _observation(settings.observation)
        players = AgentGroup(
            space,
            Discrete(CALL_COUNT),
            agents=4,
            masked=True,
            takes_turns=True,
            sides=_TEAMS,
            public=public,
        )
        self._shows_tricks = settings.state == "tricks"
        hands = Dict(hands=MultiBinary(3 * 52), first_table=Box(-np.inf, np.inf, (2,)))
        spec = EnvSpec(
            {AGENTS: players},
            state=Box(-np.inf, np.inf, (critic_view.SIZE,)) if self._shows_tricks else hands,
            metrics=("imps",),
            score="imps",
            zero_sum_metrics=("imps",),
        )
        super().__init__(spec, len(seeds))
        self.recorded_script = "records" if settings.auctions else None
        self._duplicate = settings.duplicate and not settings.auctions
        self._supply = BoardSupply(settings, seeds)
        self.distinct_episodes = self._supply.count if settings.evaluating else None
        self._network = cache(read_network)
        self.boards = np.zeros(len(seeds), table.BOARD)
        self.auctions = np.zeros(len(seeds), AUCTION)
        self.reset_envs(torch.ones(len(seeds), dtype=torch.bool))

    def observe(self) -> Tree:
        keys = ("observation", "action_mask", "active_mask", "reset_rnn")
        arrays = self._observe(self.boards, self.auctions), *table.turns(self.boards, self.auctions)
        view: Tree = {AGENTS: dict(zip(keys, map(torch.from_numpy, arrays), strict=True))}
        if self.shows_own_state and self._shows_tricks:
            view["state"] = torch.from_numpy(critic_view.observe(self.boards, self.auctions))
        elif self.shows_own_state:
            hands, first_table = map(torch.from_numpy, bit_views.hidden(self.boards, self.auctions))
            view["state"] = {"hands": hands, "first_table": first_table}
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        calls = actions[AGENTS].contiguous().numpy()
        outcome = table.step(self.boards, self.auctions, calls, self._duplicate)
        done, gain = map(torch.from_numpy, outcome)
        if self.recorded_script:
            # Records come without tables.
            gain.zero_()
        own = {"reward": gain[:, None] * _SIGNS / (MOST_IMPS if self._duplicate else WORST_SCORE)}
        imps = gain if self._duplicate else torch.full_like(gain, torch.nan)
        return {"done": done, "metrics": {"imps": imps}, AGENTS: own}

    def reset_envs(self, which: Tensor) -> None:
        numbers = np.flatnonzero(which.numpy())
        deals, conditions = self._supply.draw(numbers)
        table.deal(self.boards, self.auctions, numbers, *deals, conditions)

    def rewind(self, total_envs: int) -> None:
        self._supply.rewind(total_envs)

    def scripted_actions(self, script: str) -> dict[str, Tensor]:
        calls = np.full(self.num_envs, PASS)
        if script == "rules":
            calls = natural_calls(self.boards, self.auctions)
        elif script.startswith("ben:"):
            network = self._network(script.removeprefix("ben:"))
            calls = ben_calls(network, self.boards, self.auctions)
        elif script == "records":
            records = (self._supply.records[number] for number in self._supply.numbers)
            turns = self.auctions["length"]
            calls[:] = [record.calls[turn] for record, turn in zip(records, turns, strict=True)]
        return {AGENTS: torch.from_numpy(calls)[:, None].repeat(1, 4)}

    def save_simulation(self) -> Tree:
        boards, auctions = (torch.tensor(t.view(np.uint8)) for t in (self.boards, self.auctions))
        return {"boards": boards, "auctions": auctions, "supply": self._supply.state_dict()}

    def load_simulation(self, saved: Tree) -> None:
        self.boards[:] = saved["boards"].numpy().view(table.BOARD)
        self.auctions[:] = saved["auctions"].numpy().view(AUCTION)
        self._supply.load_state_dict(saved["supply"])


def _observation(name: str) -> tuple[Space, int, Callable[..., np.ndarray]]:
    """Its space, the size of its public part, and what makes it from boards and auctions."""
    if name == "compact":
        return Box(-np.inf, np.inf, (compact_view.SIZE,)), compact_view.PUBLIC, compact_view.observe
    public = bit_views.PUBLIC[name]
    return MultiBinary(public + 52), public, partial(bit_views.observe, public=public)
