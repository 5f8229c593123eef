"""Gymnasium's vector environments."""

import gymnasium
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from harness import fit, learn, logged
from tiny_users import Counting, Cue
from torchrl.envs import GymWrapper

from voltrl.envs.detecting import as_env_settings
from voltrl.settings import SetupError

KINDS = {
    "sync": lambda mode: SyncVectorEnv([Counting] * 3, autoreset_mode=mode, copy=False),
    "async": lambda mode: AsyncVectorEnv([Counting] * 3, context="fork", autoreset_mode=mode),
    "wrapped": lambda mode: RecordEpisodeStatistics(KINDS["sync"](mode)),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        *((kind, limit) for kind in ("sync", "wrapped") for limit in (None, 3)),
        pytest.param("async", 3, marks=pytest.mark.slow),
    ],
)
def test_every_transition_is_a_true_one(kind, mode, limit):
    env = as_env_settings(lambda: KINDS[kind](mode))
    env.max_episode_steps = limit
    run = fit(env, 2, steps=40)
    for rollout in run.rollouts:
        steps, episodes = rollout.groups["agents"].steps, rollout.episodes
        seen, valid = steps["observation"], steps["valid"]
        assert steps["reward"][valid].equal(seen[valid][:, 1] + 1)
        # Also at a time limit, the next observation is of the same episode.
        row, at = (valid & ~steps["terminated"]).nonzero(as_tuple=True)
        assert (seen[row, at + 1] - seen[row, at] == torch.tensor([0, 1])).all()
        assert steps["truncated"].any()
        assert steps["terminated"].any()
        assert episodes["return"].equal(episodes["length"] * (episodes["length"] + 1) / 2)
        assert episodes["info/time"].equal(episodes["length"])
        assert limit is None or episodes["length"].max() == limit


@pytest.mark.slow
def test_a_native_one_that_spends_a_step_on_each_reset():
    env = gymnasium.make_vec("CartPole-v1", 8, "vector_entry_point")
    run = learn(env, 1024, settings={"eval.every_steps": 512})
    for stage in ("train", "eval"):
        assert logged(run.dir, f"{stage}/return") == logged(run.dir, f"{stage}/length")
    with pytest.raises(SetupError, match="cannot reset one environment by itself"):
        learn(env, run_dir="cut", settings={"env.max_episode_steps": 5})


@pytest.mark.slow
def test_one_in_same_step_mode_under_torchrl():
    def make(num_envs):
        batch = SyncVectorEnv([Cue] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
        return GymWrapper(batch, categorical_action_encoding=True)

    assert learn(make, 1024, settings={"eval.every_steps": 256}).score == 4


def test_a_running_normaliser_is_refused():
    with pytest.raises(SetupError, match="NormalizeObservation would keep"):
        learn(NormalizeObservation(SyncVectorEnv([Cue] * 2)))


@pytest.mark.slow
def test_workers_evaluate_on_different_episodes():
    class Drawn(Cue):
        def info(self):
            return {f"draw {self.np_random.random()}": 2} if self.time == 4 else {}

    run = learn(
        lambda num_envs: SyncVectorEnv([Drawn] * num_envs),
        1,
        workers=2,
        settings={"eval.episodes": 8},
    )
    assert (run.dir / "metrics.csv").read_text().count("eval/info/draw") == 8
