"""RICE-N as a `BatchedEnv`: its steps, its actions and its observations.

An action has a categorical head for each choice, in the competition's order: 57 with 27 regions, or
138 under the bilateral protocol. The mask leaves a head that a step does not use a single option,
so that it adds to no loss. What all regions see alike is stored once, as `shared`.
"""

import math
import zlib
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.settings import SetupError
from voltrl.tasks.rice.economy import Economy, State, anchors_of
from voltrl.tasks.rice.loading import load_protocol
from voltrl.tasks.rice.protocol import Choice, Protocol
from voltrl.tasks.rice.settings import RiceSettings
from voltrl.utils.devices import CPU, move

METRICS = ("temperature_rise", "gross_output", "mitigation", "climate_index", "economic_index")


class RiceEnv(BatchedEnv):
    """A batch of RICE-N worlds, which go in step and draw no random numbers.

    A step is either a stage of negotiation or a period of the economy.
    """

    size_settings = ("num_regions", "regions", "levels", "negotiation", "protocol")
    state: State
    allowed: dict[str, Tensor]
    """The options that the protocol allows in the current state."""
    _steps: int
    _sums: dict[str, Tensor]

    @staticmethod
    def bytes_per_env(settings: RiceSettings) -> int:
        # Four float32 tables of trade between pairs. A folder's regions are not known yet.
        return 0 if settings.regions else 4 * 4 * settings.num_regions**2

    def __init__(self, settings: RiceSettings, seeds: Sequence[int]) -> None:
        world = settings.make_world()
        kind, source = load_protocol(settings.chosen_protocol)
        protocol, label = kind(world.regions, settings.levels), world.label
        if settings.user_code():
            label += f" under {kind.__name__} {zlib.crc32(source.encode()):08x}"
        economy, actions = Economy(world), Actions(protocol)
        state = _start(economy, protocol, len(seeds))
        actions.check(protocol.allowed(state), len(seeds))
        negotiating, private = bool(protocol.stages()), _private_features(state)
        regions = AgentGroup(
            _box(_own_features(private, protocol.observe(state))[0, 0]),
            actions.space,
            agents=world.regions,
            masked=negotiating or type(protocol).allowed is not Protocol.allowed,
        )
        spec = EnvSpec(
            {AGENTS: regions},
            shared=_box(_shared_features(state, negotiating)[0]),
            state=_box(private[0].flatten()),
            metrics=METRICS,
            label=label,
        )
        super().__init__(spec, len(seeds), settings.max_episode_steps)
        self.world, self.anchors = world, anchors_of(world)
        self.protocol, self.actions = protocol, actions
        self._economy, self._negotiating = economy, negotiating
        self._begin(state)

    @property
    def reading(self) -> tuple[str, ...]:
        """The names of the choices that the next step reads from the actions."""
        return self.actions.read_in[self._steps % len(self.actions.read_in)]

    def observe(self) -> Tree:
        private = _private_features(self.state)
        own = {"observation": _own_features(private, self.protocol.observe(self.state))}
        if self.env_spec.groups[AGENTS].masked:
            own["action_mask"] = self.actions.mask(
                self.reading, self.allowed, self.num_envs, private.device
            )
        view = {"shared": _shared_features(self.state, self._negotiating), AGENTS: own}
        return view | {"state": private.flatten(1)} if self.shows_own_state else view

    def step_envs(self, actions: dict[str, Tensor]) -> Tree:
        state = self.state
        chosen = self.actions.read(actions[AGENTS], self.reading, self.allowed)
        self._steps += 1
        period, stage = divmod(self._steps, len(self.actions.read_in))
        if stage:
            state = state | self._checked(self.protocol.negotiate(*chosen.popitem(), state))
            state["reward"] = torch.zeros_like(state["reward"])
        else:
            fractions = {name: self.protocol.fraction(level) for name, level in chosen.items()}
            state = self._economy.play(period, state, fractions)
            self._sums = {
                "gross_output": self._sums["gross_output"] + state["gross_output"].sum(1),
                "mitigation": self._sums["mitigation"] + state["mitigation_rate"].mean(1),
            }
        self._enter(state | _clock(state, self._steps, period, stage))

        done = torch.full([self.num_envs], period == self.world.periods)
        return {"done": done, "metrics": self._metrics(period), AGENTS: {"reward": state["reward"]}}

    def reset_envs(self, which: Tensor) -> None:
        if not self.on_host(which).all():
            raise SetupError("RICE-N's worlds go in step. Reset them all together.")
        self._begin(_start(self._economy, self.protocol, self.num_envs))

    def reseed(self, seeds: Sequence[int]) -> None:
        """Restart. The game draws no random numbers, so every seed is obeyed."""
        super().reseed(seeds)

    def move_simulation(self, device: torch.device) -> bool:
        self._economy = Economy(self.world, device)
        self._enter({name: value.to(device) for name, value in self.state.items()})
        self._sums = {name: value.to(device) for name, value in self._sums.items()}
        return True

    def save_simulation(self) -> Tree:
        return {"state": self.state, "sums": self._sums, "steps": self._steps}

    def load_simulation(self, saved: Tree) -> None:
        self._enter(saved["state"])
        self._sums, self._steps = saved["sums"], saved["steps"]

    def _checked(self, terms: State) -> State:
        """Refuse what a protocol's `negotiate` gave, unless it is its own terms in their shapes."""
        for name, value in terms.items():
            if name not in self.protocol.terms() or value.shape != self.state[name].shape:
                raise SetupError(
                    f"{type(self.protocol).__name__} sets {name} to shape {list(value.shape)}. Set "
                    f"only its terms, which after [worlds, regions] are {self.protocol.terms()}."
                )
        return {name: value.float() for name, value in terms.items()}

    def _enter(self, state: State) -> None:
        self.state, self.allowed = state, self.protocol.allowed(state)

    def _begin(self, state: State) -> None:
        nothing = torch.zeros_like(state["capital"][:, 0])
        self._enter(state)
        self._steps = 0
        self._sums = dict.fromkeys(("gross_output", "mitigation"), nothing)

    def _metrics(self, periods: int) -> dict[str, Tensor]:
        rise = self.state["temperature"][:, 0] - float(self.world.values["air_temperature"][0])
        output = self._sums["gross_output"]
        return {
            "temperature_rise": rise,
            "gross_output": output,
            "mitigation": self._sums["mitigation"] / max(periods, 1),
            "climate_index": self.anchors.climate_index(rise),
            "economic_index": self.anchors.economic_index(output),
        }


def _start(economy: Economy, protocol: Protocol, worlds: int) -> State:
    """The first state: the economy's, the clock, and the protocol's terms at 0."""
    state = economy.start(worlds)
    state |= _clock(state, 0, 0, 0)
    for name, shape in protocol.terms().items():
        if name in state:
            raise SetupError(f"The economy already has a {name}. Rename the protocol's term.")
        state[name] = state["capital"].new_zeros(worlds, protocol.regions, *shape)
    return state


def _clock(state: State, steps: int, periods: int, stage: int) -> State:
    counts = {"timestep": steps, "activity_timestep": periods, "stage": stage}
    return {name: torch.full_like(state["capital"][:, :1], count) for name, count in counts.items()}


def _box(example: Tensor) -> Box:
    return Box(-np.inf, np.inf, tuple(example.shape))


class Actions:
    """Where each choice lies in a region's action and in its mask.

    An action has the heads of the economic choices, and then those of the protocol's stages.
    """

    def __init__(self, protocol: Protocol) -> None:
        own, pairs = Choice((), protocol.levels), Choice((protocol.regions,), protocol.levels)
        economic = dict.fromkeys(("savings", "mitigation_rate", "max_export_limit"), own)
        economic |= dict.fromkeys(("tariffs", "desired_imports"), pairs)
        self.choices = economic | protocol.stages()
        self.read_in = [*((stage,) for stage in protocol.stages()), tuple(economic)]
        """For each step of a period, the names of the choices that it reads."""
        self._owner, self._regions = type(protocol).__name__, protocol.regions
        if len(self.choices) < len(economic) + len(protocol.stages()):
            raise SetupError(f"A stage of {self._owner} is named as an economic choice. Rename it.")
        self.heads: dict[str, slice] = {}
        self.flags: dict[str, slice] = {}
        counts: list[int] = []
        for name, (shape, options) in self.choices.items():
            size = math.prod(shape)
            self.heads[name] = slice(len(counts), len(counts) + size)
            self.flags[name] = slice(sum(counts), sum(counts) + size * options)
            counts += [options] * size
        self.space = MultiDiscrete(counts)
        self._last_options = torch.zeros(sum(counts), dtype=torch.bool)
        self._last_options[torch.tensor(counts).cumsum(0) - 1] = True

    def mask(
        self,
        reading: Collection[str],
        allowed: dict[str, Tensor],
        worlds: int,
        device: torch.device,
    ) -> Tensor:
        """The action mask [worlds, regions, options] for a step that reads these choices.

        A head that is not read has a single option. Its probability is then 1 and its entropy 0,
        whatever the weights are, so it stays out of every loss.
        """
        self._last_options = self._last_options.to(device)
        mask = self._last_options.clone()
        for name in reading:
            mask[self.flags[name]] = True
        mask = mask.expand(worlds, self._regions, -1)
        for name in allowed.keys() & reading:
            mask = mask.contiguous()
            mask[..., self.flags[name]] = allowed[name].flatten(2)
        return mask

    def read(
        self, action: Tensor, reading: Collection[str], allowed: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """The options that were chosen, each in its choice's shape."""
        chosen = {
            name: action[..., self.heads[name]].reshape(
                *action.shape[:2], *self.choices[name].shape
            )
            for name in reading
        }
        limited = sorted(allowed.keys() & reading)
        obeyed = {name: allowed[name].gather(-1, chosen[name][..., None]).all() for name in limited}
        for name, holds in move(obeyed, CPU).items():
            if not holds:
                raise SetupError(
                    f"A region's {name} breaks the limits of {self._owner}. Choose only what the "
                    "mask allows, and let the protocol always allow something."
                )
        return chosen

    def check(self, allowed: dict[str, Tensor], worlds: int) -> None:
        """Refuse what a protocol's `allowed` gave, if a name or a shape is wrong."""
        for name, flags in allowed.items():
            if name not in self.choices:
                raise SetupError(f"{self._owner} limits {name}. Use one of {list(self.choices)}.")
            shape = (worlds, self._regions, *self.choices[name].shape, self.choices[name].options)
            if flags.shape != shape or flags.dtype != torch.bool:
                raise SetupError(
                    f"{self._owner} limits {name} by {flags.dtype} {list(flags.shape)}. "
                    f"Give booleans of shape {list(shape)}."
                )


# What the regions see, in the competition's order, each with the scale that divides it

_PUBLIC = {
    "temperature": 10,
    "carbon_mass": 1e4,
    "exogenous_emissions": 1,
    "land_emissions": 1,
    "timestep": 100,
    "stage": 1,
    "capital": 1e4,
    "capital_depreciation": 1,
    "labor": 1e4,
    "gross_output": 1e3,
    "investment": 1e3,
    "consumption": 1e3,
    "savings": 1,
    "mitigation_rate": 1,
    "max_export_limit": 1,
    "current_balance": 1e3,
    "tariffs": 100,
}
_PRIVATE = {
    "production_factor": 100,
    "intensity": 0.1,
    "mitigation_cost": 1,
    "damages": 1,
    "abatement_cost": 1,
    "production": 1e3,
    "utility": 1,
    "social_welfare": 1,
    "reward": 1,
}


def _shared_features(state: State, negotiating: bool) -> Tensor:
    """[worlds, features]: what every region sees alike."""
    names = [name for name in _PUBLIC if negotiating or name != "stage"]
    return torch.cat([state[name].flatten(1) / _PUBLIC[name] for name in names], 1)


def _private_features(state: State) -> Tensor:
    """[worlds, regions, features]: each region's own economy."""
    values = torch.stack([state[name] for name in _PRIVATE], 1)
    return values.div_(_private_scales(values.device)).mT


@cache
def _private_scales(device: torch.device) -> Tensor:
    return torch.tensor([*_PRIVATE.values()], dtype=torch.float32, device=device)[:, None]


def _own_features(private: Tensor, negotiated: list[Tensor]) -> Tensor:
    """[worlds, regions, features]: who a region is, its economy, and what the protocol shows it."""
    worlds, regions, _ = private.shape
    identity = torch.eye(regions, device=private.device).expand(worlds, -1, -1)
    shown = (part.reshape(worlds, regions, -1).float() for part in negotiated)
    return torch.cat([identity, private, *shown], 2)
