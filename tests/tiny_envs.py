"""Gymnasium environments whose right answers are known. Their ids are `tiny_envs:<class>-v0`."""

import ctypes
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def vector(*numbers):
    return np.array(numbers, np.float32)


class Tiny(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init_subclass__(cls):
        gymnasium.register(f"{cls.__name__}-v0", cls, disable_env_checker=True)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.t += 1
        reward, terminated, truncated = self.play(action)
        return self.observe(), reward, terminated, truncated, self.info()

    def begin(self):
        pass

    def observe(self):
        return vector(self.t)

    def info(self):
        return {}


class Fork(Tiny):
    """Two states. In state 1 every step pays 1 and stays there; state 0 pays 0 and leads to 1.

    Each episode lasts one step. If that is a time limit, at gamma 0.5 the states are worth 1 and 2;
    if it is a termination, 0 and 1. Bootstrapping from the next episode's start gives 0.5 and 1.5.
    """

    observation_space = spaces.Discrete(2)

    def __init__(self, ending):
        self.ending = ending

    def begin(self):
        self.state = int(self.np_random.integers(2))

    def observe(self):
        return self.state

    def play(self, action):
        reward, self.state = self.state, 1
        return reward, self.ending != "truncated", self.ending != "terminated"


class Counter(Tiny):
    """Shows (episode, step) in an array that it reuses, and ends at random in either way."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self):
        self.shown = vector(-1, 0)

    def begin(self):
        self.shown[0] += 1

    def observe(self):
        self.shown[1] = self.t
        return self.shown

    def play(self, action):
        draw = self.np_random.random()
        return self.t, draw < 0.15, draw > 0.85


class Recall(Tiny):
    """Shows a cue at the first step only, and pays 1 for repeating it at the third."""

    observation_space = spaces.Box(-1, 1, (2,))

    def begin(self):
        self.cue = int(self.np_random.integers(2))

    def observe(self):
        return vector(2 * self.cue - 1 if self.t == 0 else 0, self.t == 2)

    def play(self, action):
        return float(self.t == 3 and action == self.cue), self.t == 3, False


class RecallByPushing(Recall):
    """At the third step it pays the action, times a cue of 1 or -1."""

    action_space = spaces.Box(-1, 1, (1,))

    def play(self, action):
        return float(action[0]) * (2 * self.cue - 1) * (self.t == 3), self.t == 3, False


class Blank(Tiny):
    """Always shows the same and pays the action itself, so a return depends on memory alone."""

    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return vector(1)

    def play(self, action):
        return float(action[0]), self.t == 3, False


ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-7),
    "multi_discrete": spaces.MultiDiscrete([[2, 4], [3, 1]], start=[[5, -2], [0, 9]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "box": spaces.Box(vector(0.1, -30), vector(0.3, -10)),
    "box64": spaces.Box(0.1, 0.7, (1, 2), np.float64),
    "half_open": spaces.Box(vector(3, -np.inf, -3e38), vector(np.inf, -2, 3e38)),
}
BEST_ACTIONS = {
    "discrete": -5,
    "multi_discrete": [[6, -1], [2, 9]],
    "multi_binary": [[1, 0], [0, 1]],
    "box": [0.25, -25],
}


class Aim(Tiny):
    """Pays for nearness to one action of the named space, and fails on any action outside it."""

    def __init__(self, space):
        self.action_space = ACTION_SPACES[space]
        self.best = np.array(BEST_ACTIONS.get(space, 0))
        self.unit = vector(0.1, 10) if space == "box" else 1

    def observe(self):
        return vector(self.np_random.normal(5, 3))

    def play(self, action):
        return -np.abs((action - self.best) / self.unit).sum(), self.t == 4, False


class OneLegal(Tiny):
    """Allows one option of each choice, and fails on any other."""

    action_space = spaces.MultiDiscrete([3, 5], start=[1, -1])

    def begin(self):
        self.legal = self.np_random.integers([3, 5])

    def masks(self):
        return tuple(np.arange(n) == k for n, k in zip([3, 5], self.legal, strict=True))

    def info(self):
        return {"action_mask": self.masks()}

    def play(self, action):
        assert list(action - self.action_space.start) == list(self.legal)
        self.begin()
        return 1.0, self.t == 5, False


class OneLegalByMethod(OneLegal):
    def info(self):
        return {}

    def action_masks(self):
        return np.concatenate(self.masks())


class BadMask(Tiny):
    def __init__(self, mask):
        self.mask = mask

    def info(self):
        return {"action_mask": np.array(self.mask)}


class Mixed(Tiny):
    """A nested observation. It pays 1 for naming the brighter half of the picture, if allowed."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (8, 8, 3), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2,), np.float64)]),
        bits=spaces.MultiBinary([2]),
    )
    action_space = spaces.Discrete(3)

    def begin(self):
        self.side = int(self.np_random.integers(2))

    def observe(self):
        picture = np.zeros((8, 8, 3), np.uint8)
        picture[:, 4 * self.side : 4 * self.side + 4] = 200
        rest = (2 + self.t % 3, self.np_random.uniform(-1, 1, 2))
        return {"picture": picture, "rest": rest, "bits": np.array([0, 1], np.int8)}

    def info(self):
        return {"action_mask": np.array([1, 1, 0], np.int8)}

    def play(self, action):
        assert action != 2
        reward = float(action == self.side)
        self.begin()
        return reward, False, self.t == 4


class ShortOrLong(Tiny):
    """Lasts 1 step or 19 with equal chances, and pays 100 a step: 1,000 on average."""

    def begin(self):
        self.length = self.np_random.choice([1, 19])

    def play(self, action):
        return 100.0, self.t == self.length, False


class Endless(Tiny):
    def play(self, action):
        return 1.0, False, False


class Constant(Endless):
    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def observe(self):
        return vector(1)


class Alternating(Tiny):
    """Allows action 0 at even steps and action 1 at odd ones, and charges 1 for either."""

    def info(self):
        return {"action_mask": np.arange(2) == self.t % 2}

    def play(self, action):
        assert action == (self.t - 1) % 2
        return -1.0, False, False


class Steer(Tiny):
    """Pays up to 1 for pushing towards the bright half of a picture, and 1 for following a sign."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (8, 8, 3), np.uint8), sign=spaces.Box(-1, 1, (1,))
    )
    action_space = spaces.Dict(push=spaces.Box(-1, 1, (1,)), follow=spaces.Box(-2, 2, (1,)))

    def begin(self):
        self.side, self.sign = self.np_random.choice([-1, 1], 2)

    def observe(self):
        picture = np.zeros((8, 8, 3), np.uint8)
        picture[:, 2 + 2 * self.side : 6 + 2 * self.side] = 200
        return {"picture": picture, "sign": vector(self.sign)}

    def play(self, action):
        return action["push"][0] * self.side + action["follow"][0] * self.sign / 2, True, False


class SeedLog(Tiny):
    """Writes each seed that it is given into a folder, and shows noise that depends on it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            with (self.folder / f"{os.getpid()}.seeds").open("a") as file:
                print(seed, file=file)
        return super().reset(seed=seed)

    def observe(self):
        return vector(self.np_random.normal())

    def play(self, action):
        return float(action), self.t == 5, False


class Breaks(Tiny):
    def __init__(self, how):
        self.how = how

    def play(self, action):
        if self.how == "exit":
            os._exit(1)
        if self.how == "raise":
            raise ZeroDivisionError("the simulator broke")
        return np.nan if self.how == "reward" else 0.0, False, False

    def observe(self):
        return vector(np.inf if self.how == "observation" and self.t == 3 else 0)


class Accident(Tiny):
    """Shows its step. At the third, one that finds the file `accident` takes it and has one."""

    def __init__(self, how, length=5):
        self.how, self.length = how, length

    def play(self, action):
        try:
            if self.t == 3:
                Path("accident").unlink()
                return self.go_wrong(), False, False
        except FileNotFoundError:
            pass
        return float(action), self.t == self.length, False

    def go_wrong(self):
        if self.how == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.how == "crash_or_hang" and not Path("crashed").exists():
            Path("crashed").touch()
            Path("accident").touch()
            ctypes.string_at(0)
        if self.how.endswith("hang"):
            # In a worker, with Python's lock held, as a simulator's compiled code might.
            library = ctypes.PyDLL if multiprocessing.parent_process() else ctypes.CDLL
            while True:
                library(None).sleep(600)
        if self.how.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.how))
        return {"void": np.nan, "huge": 3e38}[self.how]


class Drift(Tiny):
    """Saves its state. It draws from its own random stream and from NumPy's global one."""

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def begin(self):
        self.place = vector(self.np_random.normal())

    def observe(self):
        return self.place

    def play(self, action):
        self.place = self.place + np.float32(np.random.normal() + action)
        return float(self.place[0]), self.t == 7, False

    def state_dict(self):
        return {"t": self.t, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class Sloppy(Tiny):
    """Pays now an array and now a number, and draws from NumPy's global stream."""

    def __init__(self, tag="007"):
        assert tag == "007"

    def play(self, action):
        return np.random.rand(1) if self.t == 1 else 0, self.t == 2, False


class LateMask(Endless):
    def info(self):
        return {"action_mask": [1, 1]} if self.t else {}


class EitherOr(Tiny):
    observation_space = spaces.OneOf([spaces.Discrete(2)])


class Wordy(Tiny):
    action_space = spaces.Dict(left=spaces.Discrete(2), right=spaces.Text(5))


class Slope(Tiny):
    """Always shows 0, and pays 3, -4 and 0 times the action's numbers at each of five steps."""

    action_space = spaces.Box(-np.inf, np.inf, (3,))

    def observe(self):
        return vector(0)

    def play(self, action):
        return action @ [3, -4, 0], self.t == 5, False


class Stayer(Tiny):
    """Pays 1 a step. Action 1 goes on for up to four steps, and action 0 ends it."""

    def play(self, action):
        return 1.0, action == 0 or self.t == 4, False


class Wide(Tiny):
    observation_space = spaces.Box(-np.inf, np.inf, (3000,))

    def observe(self):
        return np.full(3000, self.t, np.float32)

    def play(self, action):
        return float(action), self.t == 5, False


class Flawed(Tiny):
    """Ends by chance or at a time limit, and has the one named fault."""

    observation_space = spaces.Box(0, 1, (1,))
    unseeded = random.SystemRandom()

    def __init__(self, fault=None):
        self.fault = fault
        if fault == "rounded":
            self.observation_space = spaces.Box(0, 255, (1,), np.uint8)
        if fault == "transposed":
            self.observation_space = spaces.Box(0, 1, (2, 3))

    def reset(self, *, seed=None, options=None):
        if self.fault == "unseeded_later":
            self.np_random = np.random.default_rng(seed)
        return super().reset(seed=seed or (0 if self.fault == "same_later" else None))

    def draw(self):
        if self.fault == "same":
            return 0.5
        return (self.unseeded if self.fault == "unseeded" else self.np_random).random()

    def observe(self):
        if self.fault == "rounded" and self.t == 0:
            return np.zeros(1, np.uint8)
        if self.fault == "transposed":
            return np.zeros((3, 2), np.float32)
        return vector(7 if self.fault == "stray" and self.t == 9 else self.draw())

    def info(self):
        return {"action_mask": [self.t < 9, 0]} if self.fault == "mask" else {}

    def play(self, action):
        reward = {"void": np.nan, "rich": 1e5, "unpaid": 0}.get(self.fault, 1)
        lost, late = self.draw() < 0.1, self.t == 12
        if self.fault in ("unseeded_later", "same_later"):
            return reward, False, self.t == 100
        if self.fault == "endless":
            return reward, False, False
        return reward, lost or (late and self.fault == "limit"), late


class Quits(Endless):
    def __init__(self, when):
        setattr(self, {"step": "play", "reset": "begin"}[when], lambda *_: sys.exit(0))


class Lawless(Endless):
    """From its third step, when Gymnasium's own checks are over."""

    def __init__(self, fault):
        self.fault = fault

    def step(self, action):
        seen, reward, *flags, info = super().step(action)
        return {
            "old_api": (seen, reward, False, info),
            "no_info": (seen, reward, *flags, None),
            "rewards": (seen, np.ones(2), *flags, info),
        }.get(self.fault if self.t > 2 else None, (seen, reward, *flags, info))


class SlowSlope(Slope):
    """Slow in whichever worker first takes the file `slow`."""

    delay = None

    def play(self, action):
        if SlowSlope.delay is None:
            SlowSlope.delay = 0
            with suppress(FileNotFoundError):
                Path("slow").unlink()
                SlowSlope.delay = 0.05
        time.sleep(SlowSlope.delay)
        return super().play(action)
