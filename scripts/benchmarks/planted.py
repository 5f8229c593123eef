"""Twelve training runs with one planted fault each, and the tiny environments that they use.

With this folder on PYTHONPATH, `voltrl train` takes a fault's `settings`. An environment that has a
bug has it by default, and the fault's `repair` stands for the change to its code.
"""

from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

Kind = Literal[
    "no_reward",
    "no_better_than_random",
    "discount_too_short",
    "entropy_collapsed",
    "actions_saturated",
    "values_diverged",
    "got_worse",
    "constant_observation",
    "still_improving",
]
Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Fault(NamedTuple):
    name: str
    kind: Kind
    settings: list[str]
    repair: list[str]


class _Task(gym.Env):
    """An episode of at most `limit` steps, whose rewards are multiplied by `unit`."""

    limit: int
    unit = 1.0

    def begin(self) -> None:
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def act(self, action: Any) -> tuple[float, bool]:
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        self.begin()
        return np.array(self.observe(), np.float32), {}

    def step(self, action: Any) -> Step:
        self.steps += 1
        reward, terminated = self.act(action)
        truncated = not terminated and self.steps >= self.limit
        observation = np.array(self.observe(), np.float32)
        return observation, float(reward * self.unit), bool(terminated), truncated, {}


class Warehouse(_Task):
    """A robot on a 5 by 5 floor earns 1,000 for reaching the dock in the far corner.

    Its position is a list and the dock's is a tuple, so the two are never equal.
    """

    limit = 40
    unit = 1000.0

    def __init__(self, compare_tuples: bool = False) -> None:
        self.observation_space = Box(0, 4, (2,))
        self.action_space = Discrete(4)
        self.compare_tuples = compare_tuples

    def begin(self) -> None:
        self.position = self.np_random.integers(3, size=2).tolist()

    def observe(self) -> Any:
        return self.position

    def act(self, action: Any) -> tuple[float, bool]:
        axis, forward = divmod(int(action), 2)
        self.position[axis] = min(max(self.position[axis] + 2 * forward - 1, 0), 4)
        docked = (tuple(self.position) if self.compare_tuples else self.position) == (4, 4)
        return float(docked), docked


class Sorter(_Task):
    """Parcels arrive with a noisy label, and sending one down the right chute of four earns 0.001.

    The next parcel is drawn before the action is scored, so the reward is for one not yet seen.
    """

    limit = 25
    unit = 0.001

    def __init__(self, score_first: bool = False) -> None:
        self.observation_space = Box(-1, 2, (4,))
        self.action_space = Discrete(4)
        self.score_first = score_first

    def begin(self) -> None:
        self.parcel = int(self.np_random.integers(4))

    def observe(self) -> Any:
        return np.eye(4)[self.parcel] + self.np_random.uniform(-0.2, 0.2, 4)

    def act(self, action: Any) -> tuple[float, bool]:
        seen, self.parcel = self.parcel, int(self.np_random.integers(4))
        return float(action == (seen if self.score_first else self.parcel)), False


class Orchard(_Task):
    """Watering a tree costs 10 a day, and adds 40 to the harvest that is paid after 50 days.

    Nothing is wrong with it, but under a short discount watering looks like a loss.
    """

    limit = 50
    unit = 1000.0

    def __init__(self) -> None:
        self.observation_space = Box(0, 1, (2,))
        self.action_space = Discrete(2)

    def begin(self) -> None:
        self.growth = float(self.np_random.uniform(0, 0.2))

    def observe(self) -> Any:
        return [self.steps / self.limit, self.growth / 2.5]

    def act(self, action: Any) -> tuple[float, bool]:
        self.growth += 0.04 * int(action)
        ripe = self.steps == self.limit
        return self.growth * ripe - 0.01 * int(action), ripe


class Hoist(_Task):
    """A motor should turn at a wanted speed of about 2 either way, and each step costs the error.

    The action space is -1 to 1, but the action is used as volts without being scaled to the
    supply's 4. Even the largest action is then too little.
    """

    limit = 25

    def __init__(self, volts_per_unit: float = 1.0) -> None:
        self.observation_space = Box(-4, 4, (2,))
        self.action_space = Box(-1, 1, (1,))
        self.volts_per_unit = volts_per_unit

    def begin(self) -> None:
        self.speed = 0.0
        self.wanted = self.np_random.uniform(1.8, 2.4) * self.np_random.choice([-1, 1])

    def observe(self) -> Any:
        return [self.speed, self.wanted]

    def act(self, action: Any) -> tuple[float, bool]:
        volts = self.volts_per_unit * float(np.clip(action[0], -1, 1))
        self.speed += 0.7 * (volts - self.speed)
        return -abs(self.speed - self.wanted), False


class Tracker(_Task):
    """A camera pans left or right or stays, and earns up to 1 a step for facing a drifting target.

    The observation is built in `reset`, before the angles are drawn, and is never refreshed.
    """

    limit = 40

    def __init__(self, refresh: bool = False) -> None:
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Discrete(3)
        self.refresh = refresh

    def begin(self) -> None:
        self.angles = np.zeros(2)
        self.reading = self.angles.copy()
        self.angles += self.np_random.uniform(-1, 1, 2)

    def observe(self) -> Any:
        return self.angles if self.refresh else self.reading

    def act(self, action: Any) -> tuple[float, bool]:
        moves = [0.15 * (int(action) - 1), self.np_random.normal(0, 0.03)]
        self.angles = np.clip(self.angles + moves, -1, 1)
        return max(0.0, 1 - 2 * abs(self.angles[0] - self.angles[1])), False


class Rover(_Task):
    """A rover drives to a beacon on a plane, and earns up to 0.001 a step for being near it.

    `reset` forgets to recharge the battery. After about 1,500 steps of one copy the motors begin
    to fade, and after 3,000 they are dead.
    """

    limit = 30
    unit = 0.001

    def __init__(self, recharge: bool = False) -> None:
        self.observation_space = Box(-2, 2, (2,))
        self.action_space = Box(-1, 1, (2,))
        self.recharge = recharge
        self.charge = 1.0

    def begin(self) -> None:
        self.offset = self.np_random.uniform(-1, 1, 2)
        if self.recharge:
            self.charge = 1.0

    def observe(self) -> Any:
        return self.offset

    def act(self, action: Any) -> tuple[float, bool]:
        self.charge = max(0.0, self.charge - 1 / 3000)
        speed = 0.2 * min(1.0, 2 * self.charge)
        self.offset = np.clip(self.offset + speed * np.clip(action, -1, 1), -2, 2)
        return max(0.0, 1 - float(np.linalg.norm(self.offset))), False


def _fault(name: str, kind: Kind, settings: str, repair: str = "") -> Fault:
    return Fault(name, kind, ["env=gym", *settings.split()], repair.split())


FAULTS = [
    _fault(
        "a goal test that is never true",
        "no_reward",
        "algo=dqn env.id=planted:Warehouse total_steps=10000",
        "env.kwargs.compare_tuples=true",
    ),
    _fault(
        "a reward for the next observation",
        "no_better_than_random",
        "algo=ppo env.id=planted:Sorter total_steps=25000",
        "env.kwargs.score_first=true",
    ),
    _fault(
        "a learning rate far too small",
        "no_better_than_random",
        "algo=a2c env.id=CartPole-v1 algo.lr=1e-7 total_steps=30000",
    ),
    _fault(
        "a short discount before a late harvest",
        "discount_too_short",
        "algo=ppo env.id=planted:Orchard algo.gamma=0.8 total_steps=30000",
    ),
    _fault(
        "a high learning rate and no entropy bonus",
        "entropy_collapsed",
        "algo=a2c env.id=CartPole-v1 algo.lr=0.3 algo.entropy_weight=0 total_steps=30000",
    ),
    _fault(
        "an action that is never scaled to the motor",
        "actions_saturated",
        "algo=ppo env.id=planted:Hoist total_steps=40000",
        "env.kwargs.volts_per_unit=4",
    ),
    _fault(
        "a target network's rate given as its complement",
        "values_diverged",
        "algo=sac env.id=planted:Rover env.kwargs.recharge=true algo.tau=0.995 algo.gamma=0.999"
        " algo.optimizer=adam policy.layer_norm=false total_steps=8000",
    ),
    _fault(
        "a plain Q-network with no target network",
        "values_diverged",
        "algo=dqn env.id=planted:Tracker env.kwargs.refresh=true algo.tau=1"
        " algo.optimizer=adam algo.double=false policy.layer_norm=false total_steps=10000",
    ),
    _fault(
        "a battery that reset does not recharge",
        "got_worse",
        "algo=ppo env.id=planted:Rover total_steps=30000",
        "env.kwargs.recharge=true",
    ),
    _fault(
        "many epochs with a clip of 2 for 0.2",
        "got_worse",
        "algo=ppo env.id=CartPole-v1 algo.clip=2 algo.epochs=20 algo.lr=0.01"
        " algo.lr_schedule=constant eval.every_steps=3000 total_steps=30000",
    ),
    _fault(
        "an observation that is never refreshed",
        "constant_observation",
        "algo=dqn env.id=planted:Tracker total_steps=6000",
        "env.kwargs.refresh=true",
    ),
    _fault(
        "a budget that ends in mid-climb",
        "still_improving",
        "algo=ppo env.id=CartPole-v1 total_steps=8000",
    ),
]
