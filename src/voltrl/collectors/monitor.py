"""The metrics of the episodes that end in a rollout, and the search for NaN or infinity."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.envs.env_spec import GLOBAL_KEYS, EnvSpec
from voltrl.envs.infos import InfoStats
from voltrl.settings import SetupError


class EpisodeStats:
    """Adds up raw rewards across rollouts, until each environment's episode is done."""

    def __init__(self, spec: EnvSpec, infos: InfoStats | None = None) -> None:
        self._spec, self._infos = spec, infos
        self._so_far: dict[str, Tensor] = {}

    def add(self, rollout: TensorDict) -> tuple[Tensor, TensorDict]:
        """The episodes that ended in a rollout [envs, steps], in the order in which they ended.

        Returns:
            Each episode's environment, and its metrics. These are `length`, `return` averaged over
            the agents that took part, `return/<group>` if there are several groups, the spec's
            metrics, and `info/<key>`, which is NaN for an episode that lacks it.
        """
        done = rollout["next", "done"]
        step, env = done.T.nonzero(as_tuple=True)
        # How many steps of the rollout belong to earlier episodes, before each step and at the end.
        passed = torch.arange(1, done.shape[1] + 1, device=done.device)
        begin = torch.nn.functional.pad((done * passed).cummax(1).values, (1, 0))

        def total(key: str, amounts: Tensor) -> Tensor:
            """Sum [envs, steps, agents] over each episode."""
            sums = torch.nn.functional.pad(amounts.double().cumsum(1), (0, 0, 1, 0))
            if key in self._so_far:
                sums[:, 0] -= self._so_far[key].to(sums.device)
            self._so_far[key] = sums[:, -1] - sums[torch.arange(len(sums)), begin[:, -1]]
            return sums[env, step + 1] - sums[env, begin[env, step]]

        metrics = {"length": total("length", steps_of(rollout)[..., None])[:, 0]}
        rewards, agents = {}, {}
        for name, group in self._spec.groups.items():
            rewards[name] = total(f"reward/{name}", rollout["next", name, "reward"]).sum(1)
            agents[name] = torch.full_like(rewards[name], group.agents)
            if group.takes_turns:
                involved = rollout[name, "active_mask"] | (rollout["next", name, "reward"] != 0)
                agents[name] = (total(f"involved/{name}", involved) > 0).sum(1)
            if len(self._spec.groups) > 1:
                metrics[f"return/{name}"] = rewards[name] / agents[name].clamp(min=1)
        everyone = torch.stack(list(agents.values())).sum(0).clamp(min=1)
        metrics["return"] = sum(rewards.values()) / everyone
        for metric in self._spec.metrics:
            metrics[metric] = rollout["next", "metrics", metric][env, step].double()
        figures = self._infos.take(len(env)) if self._infos else []
        for name in {name for each in figures for name in each}:
            metrics[name] = metrics["return"].new_tensor([x.get(name, math.nan) for x in figures])
        return env, TensorDict(metrics, env.shape)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._so_far)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._so_far = dict(state)


def steps_of(rollout: TensorDict) -> Tensor:
    """[envs, steps]: the environment's own steps that each decision has lasted."""
    return rollout.get(("next", "repeats"), torch.ones_like(rollout["next", "done"]))


def join_episodes(parts: Sequence[TensorDict]) -> TensorDict:
    """Concatenate the metrics of episodes. A metric is NaN in a part that lacks it."""
    columns = {name: column for part in parts for name, column in part.items()}
    return TensorDict(
        {
            name: torch.cat(
                [part.get(name, like.new_full([len(part)], math.nan)) for part in parts]
            )
            for name, like in columns.items()
        },
        sum(map(len, parts)),
    )


def require_finite(
    steps: TensorDict, groups: Iterable[str], seeds: Sequence[int], during: str = "training"
) -> None:
    """Refuse NaN or infinity in a rollout, except in unread entries such as an absent agent's."""
    faults, suspect = [], "finite" not in steps or not steps["finite"].all()
    for later, (name, numbers, read) in enumerate(_arrays(steps, groups)):
        # A sum is far quicker than a search, and is finite only if all its terms are.
        looks = numbers.is_floating_point() and (suspect or numbers.is_cpu)
        if looks and not numbers.sum().isfinite():
            bad = ~numbers.isfinite().reshape(*read.shape, -1).all(-1).cpu() & read
            # The earliest is the cause, since a NaN soon spreads through the actions.
            faults += [(t, later, env, name) for env, t, *_ in bad.nonzero().tolist()]
    if faults:
        _, _, env, name = min(faults)
        seed = seeds[env] if env < len(seeds) else seeds[0] + env
        raise SetupError(
            f"In {during}, the environment with seed {seed} gave NaN or infinity in its "
            f"{name}. Make it give finite numbers; the same command then continues."
        )


def _arrays(steps: TensorDict, groups: Iterable[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each array's name, values and mask of read entries, in the order that a step makes them."""
    after, groups = steps["next"], list(groups)
    always = torch.ones_like(after["done"])
    for side in (steps, after):
        going_on = always if side is steps else ~after["terminated"]
        for key in GLOBAL_KEYS:
            yield from _leaves(side.get(key, {}), key, "", going_on)
        for name in groups:
            own, whose = side[name], f" (group {name})" if len(groups) > 1 else ""
            everyone = always[..., None].expand(own.shape)
            read = own.get("active_mask", everyone)
            if side is after:
                yield from _leaves(own["reward"], "reward", whose, everyone)
                read = (read & ~after["done"][..., None] | own["truncated"]) & ~own["terminated"]
            yield from _leaves(own["observation"], "observation", whose, read)


def _leaves(
    entry: Any, name: str, whose: str, read: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    if isinstance(entry, Tensor):
        yield name + whose, entry, read
    else:
        for key, part in entry.items():
            yield from _leaves(part, f"{name}.{key}", whose, read)
