"""Stopping at an environment's first NaN or infinity."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.envs.layout import WORLD_KEYS
from voltrl.settings import SetupError


def require_finite(
    steps: TensorDict, groups: Iterable[str], seeds: Sequence[int], during: str = "training"
) -> None:
    """Of a rollout [envs, steps]. What nobody reads, such as an absent agent's view, may be NaN."""
    faults = []
    for later, (name, numbers, read) in enumerate(_arrays(steps, groups)):
        # A sum is far quicker than a search, and is finite only if all its terms are.
        if numbers.is_floating_point() and not numbers.sum().isfinite():
            bad = ~numbers.isfinite().reshape(*read.shape, -1).all(-1) & read
            # The earliest is the cause, since a NaN soon spreads through the actions.
            faults += [(t, later, env, name) for env, t, *_ in bad.nonzero().tolist()]
    if faults:
        _, _, env, name = min(faults)
        raise SetupError(
            f"In {during}, the environment with seed {seeds[env]} gave NaN or infinity in its "
            f"{name}. Make it give finite numbers; the same command then continues."
        )


def _arrays(steps: TensorDict, groups: Iterable[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """In the order in which a step gives them, each with its name and where it is read."""
    after, groups = steps["next"], list(groups)
    always = torch.ones_like(after["done"])
    for side in (steps, after):
        going_on = always if side is steps else ~after["terminated"]
        yield from _leaves(side.select(*WORLD_KEYS, strict=False), "", going_on)
        for name in groups:
            own, whose = side[name], f" (group {name})" if len(groups) > 1 else ""
            everyone = always[..., None].expand(own.shape)
            read = own.get("acts", everyone)
            if side is after:
                yield from _leaves(own.select("reward"), whose, everyone)
                read = (read & ~after["done"][..., None] | own["truncated"]) & ~own["terminated"]
            yield from _leaves(own.select("observation"), whose, read)


def _leaves(part: TensorDict, whose: str, read: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    for key, numbers in part.items(include_nested=True, leaves_only=True):
        yield (key if isinstance(key, str) else ".".join(key)) + whose, numbers, read
