"""Bridge as a `BatchedEnv`, and the supply of boards for training and evaluation."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress, permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec, space_bytes
from voltrl.envs.seeds import Purpose, purpose_of
from voltrl.settings import SetupError
from voltrl.tasks.bridge import observations, rules
from voltrl.tasks.bridge.bidders import ben_calls, natural_calls, read_ben_network
from voltrl.tasks.bridge.files import UNSAID, Boards, read_auctions, read_boards, read_deals
from voltrl.tasks.bridge.notation import PASS, SEATS, VULNERABILITIES, Deals, pack, unpack
from voltrl.tasks.bridge.rules import AUCTION, CALL_COUNT, MOST_IMPS, WORST_SCORE
from voltrl.tasks.bridge.settings import BridgeSettings

_TEAMS = (0, 1, 0, 1)
_SIGNS = 1 - 2 * torch.tensor(_TEAMS)
SHIPPED = Path(__file__).parent / "shipped"
_SUIT_ORDERS = np.array(list(permutations(range(4))))
_LOW_BITS = int("01" * 13, 2)
_MIXERS = np.random.default_rng(0).integers(2**63, size=4, dtype=np.uint64) | np.uint64(1)


class BridgeEnv(BatchedEnv):
    """Bridge auctions. A step is one call, and an episode is a board, which pays at its end."""

    default_opponent = "rules"

    @staticmethod
    def bytes_per_env(settings: BridgeSettings) -> int:
        space, _, _ = _observation(settings.observation)
        return rules.BOARD.itemsize + AUCTION.itemsize + 4 * space_bytes(space)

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
            state=Box(-np.inf, np.inf, (observations.TRICKS_SIZE,))
            if self._shows_tricks
            else hands,
            metrics=("imps",),
            score="imps",
            zero_sum_metrics=("imps",),
        )
        super().__init__(spec, len(seeds))
        self.recorded_script = "records" if settings.auctions else None
        self._duplicate = settings.duplicate and not settings.auctions
        self._settings, self._supply = settings, BoardSupply(settings, seeds)
        self.distinct_episodes = self._supply.count if settings.evaluating else None
        self._network = cache(read_ben_network)
        self.boards = np.zeros(len(seeds), rules.BOARD)
        self.auctions = np.zeros(len(seeds), AUCTION)
        self.reset_envs(torch.ones(len(seeds), dtype=torch.bool))

    def observe(self) -> Tree:
        keys = ("observation", "action_mask", "active_mask", "reset_rnn")
        arrays = self._observe(self.boards, self.auctions), *rules.turns(self.boards, self.auctions)
        view: Tree = {AGENTS: dict(zip(keys, map(torch.from_numpy, arrays), strict=True))}
        if self.shows_own_state and self._shows_tricks:
            view["state"] = torch.from_numpy(
                observations.observe_tricks(self.boards, self.auctions)
            )
        elif self.shows_own_state:
            hands, first_table = map(
                torch.from_numpy, observations.observe_hands(self.boards, self.auctions)
            )
            view["state"] = {"hands": hands, "first_table": first_table}
        return view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        calls = actions[AGENTS].contiguous().numpy()
        outcome = rules.step(self.boards, self.auctions, calls, self._duplicate)
        done, gain = map(torch.from_numpy, outcome)
        if self.recorded_script:
            # Recorded auctions have no double-dummy tables, so they cannot be scored.
            gain.zero_()
        own = {"reward": gain[:, None] * _SIGNS / (MOST_IMPS if self._duplicate else WORST_SCORE)}
        imps = gain if self._duplicate else torch.full_like(gain, torch.nan)
        return {"done": done, "metrics": {"imps": imps}, AGENTS: own}

    def reset_envs(self, which: Tensor) -> None:
        numbers = np.flatnonzero(which.numpy())
        deals, conditions = self._supply.draw(numbers)
        rules.deal(self.boards, self.auctions, numbers, *deals, conditions)

    def reseed(self, seeds: Sequence[int]) -> None:
        self._supply = BoardSupply(self._settings, seeds)
        super().reseed(seeds)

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
        self.boards[:] = saved["boards"].numpy().view(rules.BOARD)
        self.auctions[:] = saved["auctions"].numpy().view(AUCTION)
        self._supply.load_state_dict(saved["supply"])


def _observation(name: str) -> tuple[Space, int, Callable[..., np.ndarray]]:
    """An observation's space, the size of its public part, and the function that makes it."""
    if name == "compact":
        return (
            Box(-np.inf, np.inf, (observations.COMPACT_SIZE,)),
            observations.COMPACT_PUBLIC,
            observations.observe_compact,
        )
    public = observations.PUBLIC_BITS[name]
    return MultiBinary(public + 52), public, partial(observations.observe_bits, public=public)


class BoardSupply:
    """Chooses each environment's next board: at random in training, and in order in evaluation."""

    def __init__(self, settings: BridgeSettings, seeds: Sequence[int]) -> None:
        self._settings = settings
        self._random = np.random.default_rng(list(seeds))
        self.records = read_auctions(Path(settings.auctions)) if settings.auctions else []
        if settings.evaluating:
            self._packed, self._conditions = _boards_for_eval(settings, purpose_of(seeds[0]))
        else:
            self._packed = read_deals(Path(settings.deals or SHIPPED / "train.npy"))
            if settings.hold_out:
                self._hold_out(Path(settings.eval_deals or SHIPPED / "eval.npy"))
        self.count = self._packed.shape[1]
        self.numbers = np.zeros(len(seeds), np.int64)
        """The index of the deal or recorded auction that each environment has now."""
        self._seeds = seeds
        self.rewind(len(seeds))

    def rewind(self, total_envs: int) -> None:
        self._next, self._stride = np.array(self._seeds), total_envs

    def draw(self, which: np.ndarray) -> tuple[Deals, np.ndarray]:
        """The next deals and conditions of the environments `which`, for `rules.deal`."""
        settings, count = self._settings, len(which)
        conditions = np.zeros((count, 7), np.int64)
        conditions[:, 3:] = range(4)
        if self.records:
            self.numbers[which] = self._random.integers(len(self.records), size=count)
            drawn = [self.records[number] for number in self.numbers[which]]
            owners, conditions[:, 0], conditions[:, 1], _ = zip(*drawn, strict=True)
            return Deals(np.array(owners), np.zeros((count, 5, 4), np.int8)), conditions
        conditions[:, 0] = self._one_of(tuple(SEATS), settings.dealer, count)
        conditions[:, 1] = self._one_of(VULNERABILITIES, settings.vulnerable, count)
        if settings.evaluating:
            self.numbers[which] = self._next[which] % self.count
            self._next[which] += self._stride
            own = self._conditions[self.numbers[which]]
            conditions[:, :2] = np.where(own == UNSAID, conditions[:, :2], own)
        else:
            self.numbers[which] = self._random.integers(self.count, size=count)
            if settings.symmetries:
                conditions[:, 2] = self._random.integers(4, size=count)
                conditions[:, 3:] = _SUIT_ORDERS[self._random.integers(24, size=count)]
        return unpack(self._packed[:, self.numbers[which]]), conditions

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state, "numbers": self.numbers.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]
        self.numbers = np.array(state["numbers"])

    def _hold_out(self, for_eval: Path) -> None:
        """Drop from training every deal or recorded auction whose deal is in this file."""
        if self.records:
            owners = np.array([record.owners for record in self.records])
            kept = ~_is_among(
                pack(Deals(owners, np.zeros((len(owners), 5, 4)))), read_deals(for_eval)
            )
            self.records = list(compress(self.records, kept))
        elif not (kept := ~_is_among(self._packed, read_deals(for_eval))).all():
            self._packed = self._packed[:, kept]
        if not kept.any():
            source = self._settings.auctions or self._settings.deals or SHIPPED / "train.npy"
            raise SetupError(
                f"Every deal of {source} is also in {for_eval}, which leaves none to train on. "
                "Name other env.eval_deals, or evaluate on training's with env.hold_out=false."
            )

    def _one_of(self, names: tuple[str, ...], chosen: str, count: int) -> Any:
        """The index of a setting's value among the names, or random indices if it is `random`."""
        if chosen == "random":
            return self._random.integers(len(names), size=count)
        return [name.lower() for name in names].index(chosen.lower())


def _boards_for_eval(settings: BridgeSettings, purpose: Purpose) -> Boards:
    """Evaluation's boards, without repeats.

    A run's own file is halved: one half chooses checkpoints, and the other tests them.
    """
    named = settings.named_for_eval
    packed, conditions = read_boards(Path(named or settings.halved_deals or SHIPPED / "eval.npy"))
    rows = np.ascontiguousarray(np.hstack([packed[0], conditions]))
    firsts = np.sort(np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True)[1])
    if not named:
        middle = len(firsts) // 2
        firsts = firsts[middle:] if purpose is Purpose.TEST else firsts[: middle or 1]
    return Boards(packed[:, firsts], conditions[firsts])


def _is_among(packed: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Flags the deals that are among the others, with suits in any order and seats rotated."""
    turned = [others[0]]
    for _ in range(3):
        # This adds 1 to every card's owner, a digit of two bits, without carrying into the next.
        turned.append(turned[-1] ^ _LOW_BITS ^ (turned[-1] & _LOW_BITS) << 1)
    ours, theirs = (np.sort(x).astype(np.uint64) @ _MIXERS for x in (packed[0], np.vstack(turned)))
    theirs.sort()
    return theirs[np.searchsorted(theirs, ours) % len(theirs)] == ours
