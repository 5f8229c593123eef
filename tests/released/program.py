"""A user's program that was written against release 0.1.0, and uses every name that it exported.

It is never brought up to date: it has to go on working as it is.
"""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from lightning.pytorch import Trainer
from voltrl.settings.tasks import RiceSettings

import voltrl
from voltrl import settings as s
from voltrl.cli import main
from voltrl.settings.envs import GymSettings
from voltrl.settings.games import PettingZooSettings
from voltrl.tasks.driving import DrivingEnv
from voltrl.tasks.rice import Choice, Protocol

HOOKS = (
    *("experience", "estimate", "standardized", "rescale_critic", "decision_losses", "descend"),
    *("descend_in_minibatches", "clipped_together", "note", "noted", "report", "lag"),
    *("update_normalizers", "finish_step", "scheduled", "configure_optimizers"),
)


class Gate(gymnasium.Env):
    """Only the action that the observation names is allowed, and it pays 1."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    side = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return np.float32([self.side]), {}

    def step(self, action):
        return np.float32([0]), float(action == self.side), True, False, {}

    def action_masks(self):
        return np.arange(2) == self.side

    def state_dict(self):
        return {"side": self.side}

    def load_state_dict(self, state):
        self.side = state["side"]


class Encoder(torch.nn.Linear):
    def __init__(self, shapes, width):
        super().__init__(sum(shape[0] for shape in shapes), width)

    def forward(self, *arrays):
        return super().forward(torch.cat(arrays, 1))


class Pledge(Protocol):
    def stages(self):
        return {"pledge": Choice((), self.levels)}

    def terms(self):
        return {"floor": ()}

    def negotiate(self, stage, chosen, state):
        return {"floor": self.fraction(chosen).amin(1, keepdim=True).expand(-1, self.regions)}

    def observe(self, state):
        return [state["floor"]]

    def allowed(self, state):
        return {"mitigation_rate": self.at_least(state["floor"])}


def _watching(name):
    def method(self, *arguments, **options):
        self.called.add(name)
        return getattr(super(Watched, self), name)(*arguments, **options)

    return method


# It overrides each method of the update, and notes that it was called.
Watched = type("Watched", (voltrl.APPO,), {"called": set(), **{n: _watching(n) for n in HOOKS}})


def choose(observation, mask):
    return mask.argmax()


def fit(model, data, steps=32):
    budget = voltrl.Budget(steps, total_episodes=None, max_seconds=None, stop_at_score=None)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(accelerator="cpu", callbacks=[budget], max_epochs=-1, **quiet)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    return voltrl.load("model.ckpt", trust=True)


def train_each_algorithm():
    gate, rollout = GymSettings(f"{__name__}:Gate", 2), s.RolloutSettings(8, 1)
    small, brief = s.PolicySettings(hidden=[4]), s.EvalSettings(episodes=2)
    common = {"eval": brief, "workers": 0, "seed": 1, "backend": "process"}
    common["worker"] = s.WorkerSettings(timeout=60, restarts=1)
    own = s.PolicySettings(f"{__name__}.Encoder", {"width": 4}, recurrent="gru", memory_size=3)
    replay = s.ReplaySettings(sequence_length=2, capacity=8, warmup=2, batch_size=2)
    searches = (s.ESSettings(batch_size=4), s.OpenAIESSettings(), s.ARSSettings())
    watched = Watched(s.APPOSettings(epochs=1), own)
    for model, data in [
        (watched, voltrl.RolloutDataModule(gate, rollout, **common)),
        (voltrl.A2C(s.A2CSettings(), small), voltrl.RolloutDataModule(gate, rollout, brief, 0)),
        (
            voltrl.A2CPER(algo=s.A2CPERSettings(), policy=small),
            voltrl.ReplayDataModule(gate, rollout, replay, **common),
        ),
        (
            voltrl.BC(s.BCSettings(), small),
            voltrl.DemonstrationDataModule(gate, rollout, f"{__name__}:choose", **common),
        ),
        *(
            (voltrl.ES(algo, small), voltrl.PopulationDataModule(gate, rollout, **common))
            for algo in searches
        ),
    ]:
        policy = fit(model, data)
        assert isinstance(policy, voltrl.Policy)
        assert model.progress.eval_score == 1
        masks = [[True, False], [False, True]]
        action, state = policy.predict([[0.0], [1.0]], None, [True, True], True, masks, None, None)
        assert action.tolist() == [0, 1]
        assert policy.value([[0.0], [1.0]], state, episode_start=[False, False]).shape == (2,)
    assert watched.called == set(HOOKS)
    assert watched.algo.epochs == 1


def train_on_a_protocol():
    world = RiceSettings(num_envs=1, num_regions=2, protocol=f"{__name__}:Pledge")
    data = voltrl.RolloutDataModule(world, s.RolloutSettings(8), s.EvalSettings(episodes=1), 0)
    policy = fit(voltrl.MAPPO(s.MAPPOSettings(epochs=1), s.PolicySettings(hidden=[4])), data, 8)
    layout = policy.layout
    seen = np.zeros((2, *layout.groups["agents"].observation.shape))
    shared, state = np.zeros(layout.shared.shape), np.zeros(layout.state.shape)
    assert len(policy.predict(observation=seen, group="agents", shared=shared)[0]) == 2
    assert policy.value(observation=seen, group="agents", shared=shared, world=state).shape == (2,)


def describe_each_environment():
    environments = [
        s.MujocoSettings("Hopper-v5", 2, 100, False, {}, []),
        s.AtariSettings("pong", 2, frame_size=42),
        s.EnvPoolSettings("CartPole-v1", 2),
        s.ProcgenSettings(num_envs=2),
        s.VmasSettings("navigation", 2),
        s.TorchRLSettings("my_module:make", 2),
        s.PettingZooSettings("mpe2.simple_spread_v3", 2),
        s.PongDuelSettings("", 2),
        s.BridgeSettings(num_envs=2),
        s.DrivingSettings(num_envs=2),
        s.RiceSettings(num_envs=2),
        s.MazeSettings(num_envs=2),
        s.GymSettings("CartPole-v1", 2),
    ]
    assert all(isinstance(env, s.EnvSettings) and env.num_envs == 2 for env in environments)
    assert PettingZooSettings is s.PettingZooSettings
    assert DrivingEnv(s.DrivingSettings(), [0]).reset()["agents", "observation"].shape[0] == 1
    try:
        s.APPOSettings(gamma=2)
    except s.SetupError as error:
        assert isinstance(error, ValueError)
    else:
        raise AssertionError


def use_the_commands():
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/mine.yaml").write_text(
        "defaults:\n  - /schema/A2CSettings@_here_\n  - _self_\nlr: 0.01\n"
    )
    for command in (
        "train --config-dir conf algo=mine env=cartpole policy=mlp logger=csv tuned=none "
        "workers=0 total_steps=8 rollout.steps=4 env.num_envs=2 run_dir=run registry.name=mine",
        "fit --config run/config.yaml --seed 1 --run_dir again --init_from mine@1",
        "eval mine@latest --episodes 1 --max-episode-steps 5 --sample --seed 2 --trust --json",
        "check env=cartpole --steps 64 --seconds 5",
        "record run -o clip.gif --episodes 1 --max-steps 2",
        "registry list --dir model_registry",
        "registry show mine@1",
        "report run again --metric eval/return --lowest -o report",
    ):
        main(command.split())
    assert all(Path(name).is_file() for name in ("clip.gif", "report/table.csv"))


if __name__ == "__main__":
    train_each_algorithm()
    train_on_a_protocol()
    describe_each_environment()
    use_the_commands()
