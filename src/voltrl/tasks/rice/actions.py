"""Where each choice lies in a region's action, and in its mask."""

import math
from collections.abc import Collection

import torch
from gymnasium.spaces import MultiDiscrete
from torch import Tensor

from voltrl.settings import SetupError
from voltrl.tasks.rice.protocol import Choice, Protocol
from voltrl.utils.devices import CPU, move


class Actions:
    """An action has the heads of the economic choices, and then those of the protocol's stages."""

    def __init__(self, protocol: Protocol) -> None:
        own, pairs = Choice((), protocol.levels), Choice((protocol.regions,), protocol.levels)
        economic = dict.fromkeys(("savings", "mitigation_rate", "max_export_limit"), own)
        economic |= dict.fromkeys(("tariffs", "desired_imports"), pairs)
        self.choices = economic | protocol.stages()
        self.read_in = [*((stage,) for stage in protocol.stages()), tuple(economic)]
        """The choices that each step of a period reads."""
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
        """[worlds, regions, options], of which the protocol's limits forbid some.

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
        for name, flags in allowed.items():
            if name not in self.choices:
                raise SetupError(f"{self._owner} limits {name}. Use one of {list(self.choices)}.")
            shape = (worlds, self._regions, *self.choices[name].shape, self.choices[name].options)
            if flags.shape != shape or flags.dtype != torch.bool:
                raise SetupError(
                    f"{self._owner} limits {name} by {flags.dtype} {list(flags.shape)}. "
                    f"Give booleans of shape {list(shape)}."
                )
