"""Small environments written straight to the contract: groups, turns and saved state."""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box, Discrete

from voltrl.envs.contract import BatchedEnv
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.settings import EnvSettings

_NUMBER = Box(-1e9, 1e9, (1,))


@dataclass
class RelaySettings(EnvSettings):
    adapter = "tiny_games.Relay"
    family = "relay"


class Relay(BatchedEnv):
    """Three turns. The caller must repeat a shared bit; then two answerers, one after the other,
    must each give its opposite as action 0 or 2. All are paid 1 for a right move, after turn 3.
    """

    def __init__(self, settings, seeds):
        groups = {
            "caller": AgentGroup(_NUMBER, Discrete(2), takes_turns=True),
            "answerers": AgentGroup(
                Discrete(4), Discrete(3), agents=2, masked=True, takes_turns=True
            ),
        }
        spec = EnvSpec(groups, Discrete(2), _NUMBER, metrics=("all_right",), score="all_right")
        super().__init__(spec, len(seeds))
        self.random = torch.Generator().manual_seed(seeds[0])
        self.turn = torch.zeros(len(seeds), dtype=torch.int64)
        self.bit = torch.randint(2, self.turn.shape, generator=self.random)
        self.right = torch.zeros(len(seeds), 3, dtype=torch.bool)

    def observe(self):
        acts = self.turn[:, None] == torch.arange(3)
        mask = torch.tensor([True, False, True]) & acts[:, 1:, None]
        return {
            "shared": self.bit,
            "state": self.turn[:, None].float(),
            "caller": {"observation": self.turn[:, None, None].float(), "active_mask": acts[:, :1]},
            "answerers": {
                "observation": self.turn[:, None].expand(-1, 2),
                "action_mask": mask,
                "active_mask": acts[:, 1:],
            },
        }

    def step_envs(self, actions):
        moves = torch.cat([actions["caller"], actions["answerers"]], 1)
        wanted = torch.stack([self.bit, 2 - 2 * self.bit, 2 - 2 * self.bit], 1)
        self.right = self.right | (moves == wanted) & (self.turn[:, None] == torch.arange(3))
        self.turn = self.turn + 1
        done = self.turn == 3
        ended = done[:, None].expand(-1, 3)
        each = {
            "reward": (self.right & ended).float(),
            "terminated": ended,
            "truncated": torch.zeros_like(ended),
        }
        return {
            "done": done,
            "metrics": {"all_right": self.right.all(1).float()},
            "caller": {key: flags[:, :1] for key, flags in each.items()},
            "answerers": {key: flags[:, 1:] for key, flags in each.items()},
        }

    def reset_envs(self, which):
        self.turn = self.turn * ~which
        self.right = self.right & ~which[:, None]
        self.bit = torch.where(
            which, torch.randint(2, which.shape, generator=self.random), self.bit
        )

    def save_simulation(self):
        random = self.random.get_state()
        return {"turn": self.turn, "bit": self.bit, "right": self.right, "random": random}

    def load_simulation(self, saved):
        self.turn, self.bit, self.right = saved["turn"], saved["bit"], saved["right"]
        self.random.set_state(saved["random"])


@dataclass
class ChaosSettings(EnvSettings):
    adapter = "tiny_games.Chaos"
    family = "chaos"


class Chaos(BatchedEnv):
    """Three agents who act, forget, are paid and end at random. Every observation is a new number.

    `diary` keeps each step's events, from which a test can work out the decisions by itself.
    """

    diary = None

    def __init__(self, settings, seeds):
        group = AgentGroup(_NUMBER, Discrete(2), agents=3, takes_turns=True)
        super().__init__(EnvSpec({"agents": group}, shared=_NUMBER), len(seeds))
        self.random = torch.Generator().manual_seed(seeds[0])
        self.clock = torch.zeros(len(seeds))
        self.acts = self.clear = self.gone = torch.zeros(len(seeds), 3, dtype=torch.bool)
        self.move_on(torch.ones(len(seeds), dtype=torch.bool))
        Chaos.diary = []

    def chance(self, probability, *shape):
        return torch.rand(self.num_envs, *shape, generator=self.random) < probability

    def move_on(self, which):
        self.clock = self.clock + which
        self.acts = torch.where(which[:, None], self.chance(0.4, 3) & ~self.gone, self.acts)
        self.clear = torch.where(which[:, None], self.chance(0.1, 3), self.clear)

    def observe(self):
        moment = 100 * self.clock + 10 * torch.arange(self.num_envs)
        numbers = (moment[:, None] + torch.arange(3))[..., None]
        own = {"observation": numbers, "active_mask": self.acts, "reset_rnn": self.clear}
        return {"shared": moment[:, None], "agents": own}

    def step_envs(self, actions):
        before = self.observe()["agents"]
        done = self.chance(0.1)
        own = {
            "reward": torch.randint(9, (self.num_envs, 3), generator=self.random).float(),
            "terminated": self.chance(0.1, 3),
            "truncated": self.chance(0.1, 3) | self.chance(0.5, 3) & done[:, None],
        }
        self.gone = self.gone | own["truncated"]
        self.move_on(torch.ones_like(done))
        Chaos.diary.append(
            {"before": before, "after": self.observe()["agents"], "done": done, **own}
        )
        return {"done": done, "agents": dict(own)}

    def reset_envs(self, which):
        self.gone = self.gone & ~which[:, None]
        self.move_on(which)


def decisions_by_hand(diary, env, agent):
    """(observation, first, reward, successor or None) of each decision whose outcome is known."""
    decisions, pending, blank = [], None, True
    for step in diary:
        before, after = (
            step[when]["observation"][env, agent].item() for when in ("before", "after")
        )
        blank |= bool(step["before"]["reset_rnn"][env, agent])
        if step["before"]["active_mask"][env, agent]:
            if pending:
                decisions.append((*pending, before))
            pending, blank = [before, blank, 0], False
        if pending:
            pending[2] += step["reward"][env, agent].item()
            if step["terminated"][env, agent] or step["truncated"][env, agent] or step["done"][env]:
                bootstraps = step["truncated"][env, agent] and not step["terminated"][env, agent]
                decisions.append((*pending, after if bootstraps else None))
                pending = None
        blank |= bool(step["done"][env])
    if pending and step["after"]["active_mask"][env, agent]:
        decisions.append((*pending, after))
    return decisions
