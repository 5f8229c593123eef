"""The figures of finished episodes."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.envs.layout import Layout


class EpisodeTally:
    """Adds up raw rewards across rollouts, until each environment's episode is done."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._so_far: dict[str, Tensor] = {}

    def add(self, rollout: TensorDict) -> tuple[Tensor, TensorDict]:
        """The episodes that ended in a rollout [envs, steps], in the order in which they ended.

        Returns:
            Each one's environment; and its `length`, its `return` averaged over the agents that
            took part, `return/<group>` if there are several groups, and the layout's metrics.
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

        figures = {"length": total("length", torch.ones_like(done)[..., None])[:, 0]}
        rewards, agents = {}, {}
        for name, group in self._layout.groups.items():
            rewards[name] = total(f"reward/{name}", rollout["next", name, "reward"]).sum(1)
            agents[name] = torch.full_like(rewards[name], group.agents)
            if group.takes_turns:
                involved = rollout[name, "acts"] | (rollout["next", name, "reward"] != 0)
                agents[name] = (total(f"involved/{name}", involved) > 0).sum(1)
            if len(self._layout.groups) > 1:
                figures[f"return/{name}"] = rewards[name] / agents[name].clamp(min=1)
        everyone = torch.stack(list(agents.values())).sum(0).clamp(min=1)
        figures["return"] = sum(rewards.values()) / everyone
        for metric in self._layout.metrics:
            figures[metric] = rollout["next", "metrics", metric][env, step].double()
        return env, TensorDict(figures, env.shape)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._so_far)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._so_far = dict(state)
