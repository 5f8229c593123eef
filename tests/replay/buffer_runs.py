"""Tiny environments and runs for the tests of TorchRL's interface to replay."""

import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch import Trainer, seed_everything
from tiny_envs import Tiny, vector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import voltrl
from voltrl import settings
from voltrl.settings import EvalSettings, PolicySettings

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}


class Ladder(Tiny):
    """Shows its step, and pays ten times that plus the action. The action 1 at step 2 terminates,
    and step 5 is the time limit.
    """

    def __init__(self, continuous=False):
        if continuous:
            self.action_space = spaces.Box(0, 3, (1,))

    def play(self, action):
        ends = self.t == 3 and np.sum(action) >= 1
        return 10 * (self.t - 1) + float(np.sum(action)), bool(ends), self.t == 5


class Errand(Tiny):
    """Walks along a line for four steps. Its places tell its episode, and its goal is far away."""

    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], Tiny.observation_space)
    )

    def begin(self):
        self.start = 10 * int(self.np_random.integers(10**5))

    def observe(self):
        return {"achieved_goal": vector(self.start + self.t), "desired_goal": vector(-1)}

    def play(self, action):
        return 0.0, self.t == 4, False


def assert_climbs_the_ladder(steps):
    """The steps, which are TorchRL's, are those of `Ladder`, with both kinds of ending."""
    at, action = steps["observation"], steps["action"].reshape(-1, 1)
    assert torch.equal(steps["next", "observation"], at + 1)
    torch.testing.assert_close(steps["next", "reward"], 10 * at + action)
    assert torch.equal(steps["next", "terminated"], (at == 2) & (action >= 1))
    assert torch.equal(steps["next", "truncated"], at == 4)
    assert torch.equal(steps["next", "done"], steps["next", "terminated"] | (at == 4))
    assert steps["next", "terminated"].any() and steps["next", "truncated"].any()


def torchrl_buffer(capacity=1000, **options):
    return TensorDictReplayBuffer(
        storage=LazyTensorStorage(capacity), **{"batch_size": 32, **options}
    )


def data_for(kind, env, replay=(), **options):
    sequences = kind == "A2CPER"
    module = voltrl.ReplayDataModule if sequences else voltrl.TransitionDataModule
    own = settings.ReplaySettings if sequences else settings.TransitionSettings
    replay = own(**{"warmup": 16, **({"sequence_length": 4} if sequences else {}), **dict(replay)})
    options = {"workers": 0, "eval": EvalSettings(episodes=8), **options}
    return module(env, settings.RolloutSettings(8), replay, **options)


def learn(kind, data, steps, resume=None, callbacks=(), **algo):
    """Fit the algorithm with a plain Trainer, and return it."""
    seed_everything(0, verbose=False)
    algo = getattr(settings, f"{kind}Settings")(**{"optimizer": "adam", **algo})
    model = getattr(voltrl, kind)(algo, PolicySettings(hidden=[16]))
    trainer = Trainer(callbacks=[voltrl.Budget(steps), *callbacks], max_epochs=-1, **QUIET)
    trainer.fit(model, data, ckpt_path=resume)
    return model
