"""Environments as researchers write them, for the tests of the Python interface."""

import os
import threading
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Repeat a random bit, four times an episode. The best return is 4, and chance gets 2."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def see(self):
        return np.float32([self.bit])

    def answer(self, action):
        return float(action == self.bit)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.bit = 0, int(self.np_random.integers(2))
        return self.see(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay * self.answer(action)
        self.time, self.bit = self.time + 1, int(self.np_random.integers(2))
        return self.see(), reward, False, self.time == 4, self.info()


class Shown(Cue):
    """Shows the bit as one of two given observations."""

    def __init__(self, space, when_0, when_1):
        super().__init__()
        self.observation_space, self.views = space, (when_0, when_1)

    def see(self):
        return self.views[self.bit]


class Reporting(Cue):
    """Its last info says whether the episode was an odd one, and each step costs 0.5."""

    episodes = 0

    def info(self):
        self.episodes += self.time == 0
        figures = {"cost": np.float32(0.5), "time": self.time, "word": "no", "row": np.ones(2)}
        if self.time == 4:
            figures |= {"is_success": np.bool_(self.episodes % 2), "deep": {"weight": 7}}
            figures |= {"rare": 3} if self.episodes % 2 else {}
        return figures


class Levels(Cue):
    """Pays its `level` at each step, whatever is done, and says at which level it was reset."""

    def __init__(self):
        self.pay, self.level = 1, 0

    def promote(self, by=1):
        self.level += by

    def answer(self, action):
        if Path("accident").exists():
            try:
                Path("accident").unlink()
                os._exit(1)
            except FileNotFoundError:
                pass
        return self.level

    def info(self):
        self.began_at = self.level if self.time == 0 else self.began_at
        return {"began_at": self.began_at}


class SavedLevels(Levels):
    def state_dict(self):
        return {name: getattr(self, name) for name in ("level", "began_at", "time", "bit")}

    def load_state_dict(self, state):
        vars(self).update(state)


class OnlyOne(Levels):
    """Pays the cue and its level. A second cannot be made while one is open."""

    busy, made = False, 0

    def __init__(self):
        if OnlyOne.busy:
            raise ConnectionError("the simulator takes one client")
        super().__init__()
        OnlyOne.busy, OnlyOne.made = True, OnlyOne.made + 1

    def answer(self, action):
        return float(action == self.bit) + self.level

    def close(self):
        OnlyOne.busy = False


class Locked(Cue):
    """Cannot be copied."""

    closed = False

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def close(self):
        self.closed = True


class Sharing(Cue):
    """Every copy drives the same simulator."""

    world = {}  # noqa: RUF012
    bit = property(lambda self: self.world["bit"], lambda self, bit: self.world.update(bit=bit))


class OneBuffer(Cue):
    """Every copy writes its own view into the same array."""

    buffer = np.zeros(1, np.float32)

    def see(self):
        self.buffer[0] = self.bit
        return self.buffer


class Privileged(Cue):
    """Only the critic can know that an episode pays 0 or 10 times as much."""

    observation_space = spaces.Dict(bit=spaces.Box(0, 1, (1,)), rich=spaces.Discrete(2))

    def see(self):
        self.rich = int(self.np_random.integers(2)) if self.time == 0 else self.rich
        return {"bit": super().see(), "rich": self.rich}

    def answer(self, action):
        return 10 * self.rich


class WithState(Privileged):
    observation_space, state_space = Cue.observation_space, spaces.Discrete(2)

    def see(self):
        return super().see()["bit"]

    def state(self):
        return self.rich


class Counting(gymnasium.Env):
    """Shows (episode, step), pays the step, and ends at random in either way."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)
    episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.float32([self.episode, 0]), {"action_mask": np.int8([1, 0]), "time": 0}

    def step(self, action):
        assert action == self.time % 2
        self.time, draw = self.time + 1, self.np_random.random()
        info = {"action_mask": np.int8([1 - self.time % 2, self.time % 2]), "time": self.time}
        return np.float32([self.episode, self.time]), self.time, draw < 0.2, draw > 0.8, info


class NoSeed(Cue):
    def reset(self):
        return super().reset()[0]


class NoInfo(Cue):
    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32)


class FourValues(Cue):
    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class NoReward(Cue):
    def step(self, action):
        return self.see(), None, False, False, {}


class NoSpace(Cue):
    action_space = None


class OffByOne(Cue):
    observation_space = spaces.Discrete(2)

    def see(self):
        return self.bit + 1


class WrongKey(Cue):
    observation_space = spaces.Dict(bit=Cue.observation_space)

    def see(self):
        return {"bits": super().see()}


class Growing(Cue):
    def see(self):
        return np.zeros(1 + (self.time == 3 and self.bit), np.float32)


class Blind(Cue):
    def see(self):
        return None if self.time == 2 else super().see()


class Raising(Cue):
    def answer(self, action):
        raise RuntimeError("the simulator lost its link")
