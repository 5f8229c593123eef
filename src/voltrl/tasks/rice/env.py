"""RICE-N, as an environment of the contract."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from voltrl.envs.contract import BatchedEnv, Tree
from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec
from voltrl.settings import SetupError
from voltrl.tasks.rice import features
from voltrl.tasks.rice.actions import Actions
from voltrl.tasks.rice.economy import Economy, State
from voltrl.tasks.rice.files import read_world
from voltrl.tasks.rice.loading import load_protocol
from voltrl.tasks.rice.protocol import Protocol
from voltrl.tasks.rice.scores import anchors_of
from voltrl.tasks.rice.settings import RiceSettings
from voltrl.tasks.rice.world import synthetic_world

METRICS = ("temperature_rise", "gross_output", "mitigation", "climate_index", "economic_index")


class RiceEnv(BatchedEnv):
    """A step is a stage of negotiation or a period. All worlds go in step, and nothing is drawn."""

    size_settings = ("num_regions", "regions", "levels", "negotiation", "protocol")
    state: State
    allowed: dict[str, Tensor]
    """The protocol's limits in that state."""
    _steps: int
    _sums: dict[str, Tensor]

    @staticmethod
    def bytes_per_env(settings: RiceSettings) -> int:
        # Four float32 tables of trade between pairs. A folder's regions are not known yet.
        return 0 if settings.regions else 4 * 4 * settings.num_regions**2

    def __init__(self, settings: RiceSettings, seeds: Sequence[int]) -> None:
        if settings.regions is None:
            world = synthetic_world(settings.num_regions, settings.world_seed)
        else:
            defaults = settings.region_defaults
            world = read_world(Path(settings.regions), Path(defaults) if defaults else None)
        kind, source = load_protocol(settings.chosen_protocol)
        protocol, label = kind(world.regions, settings.levels), world.label
        if settings.user_code():
            label += f" under {kind.__name__} {zlib.crc32(source.encode()):08x}"
        economy, actions = Economy(world), Actions(protocol)
        state = _start(economy, protocol, len(seeds))
        actions.check(protocol.allowed(state), len(seeds))
        negotiating, private = bool(protocol.stages()), features.private(state)
        regions = AgentGroup(
            _box(features.own(private, protocol.observe(state))[0, 0]),
            actions.space,
            agents=world.regions,
            masked=negotiating or type(protocol).allowed is not Protocol.allowed,
        )
        spec = EnvSpec(
            {AGENTS: regions},
            shared=_box(features.shared(state, negotiating)[0]),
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
        """The choices that the next step reads."""
        return self.actions.read_in[self._steps % len(self.actions.read_in)]

    def observe(self) -> Tree:
        private = features.private(self.state)
        own = {"observation": features.own(private, self.protocol.observe(self.state))}
        if self.env_spec.groups[AGENTS].masked:
            own["action_mask"] = self.actions.mask(
                self.reading, self.allowed, self.num_envs, private.device
            )
        view = {"shared": features.shared(self.state, self._negotiating), AGENTS: own}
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
