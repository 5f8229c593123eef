"""Every algorithm on every kind of environment."""

import math
from itertools import product

import pytest
from harness import HAS_QT, evaluate, sampled, summary, train

from voltrl.policies.stored import read_checkpoint

pytestmark = pytest.mark.slow

TRANSITIONS = ("replay.warmup=1", "replay.batch_size=4", "replay.updates_per_step=0.1")
ALGORITHMS = {
    "appo": ("algo.epochs=1",),
    "mappo": ("algo.epochs=1",),
    "a2c": (),
    "a2c_per": ("replay.warmup=1", "replay.batch_size=2", "replay.sequence_length=2"),
    "es": ("algo.batch_size=2", "algo.evaluation_share=0"),
    "bc": ("teacher=random",),
    "sac": TRANSITIONS,
    "dqn": TRANSITIONS,
}
SHORT = "env.max_episode_steps=4"
KINDS = {
    "discrete": ("env=cartpole", SHORT),
    "continuous": ("env=hopper", SHORT),
    "dict, masks and memory": ("env=gym", "env.id=tiny_envs:Mixed-v0", "policy=gru"),
    "pixels": ("env=pong", "env.frame_size=20", "env.noop_max=0", "policy.conv=[[4,4,4]]", SHORT),
    "envpool": ("env=envpool", "env.id=Pendulum-v1", SHORT),
    "procgen": ("env=procgen", "env.id=StarpilotEasy-v0", "policy.conv=[[4,8,8]]", SHORT),
    "torchrl": (
        "env=torchrl",
        "env.id=torchrl.envs:GymEnv",
        "env.kwargs.env_name=CartPole-v1",
        SHORT,
    ),
    "parallel": ("env=pettingzoo", "env.id=tiny_parallel:MaskedLatecomer"),
    "turns": ("env=pettingzoo", "env.id=pettingzoo.classic.tictactoe_v3", "env.opponents=[pool]"),
    "duel": ("env=pong_duel", "env.frame_size=20", "policy.conv=[[4,4,4]]", SHORT),
    "maze": ("env=maze", SHORT),
    "vmas": ("env=vmas", "env.id=navigation", SHORT),
    "driving": ("env=driving", SHORT),
    "bridge": ("env=bridge",),
    "rice": ("env=rice", "env.num_regions=2", "env.negotiation=true", SHORT),
}
# Each algorithm meets at least four kinds by default, and each refusal is met once.
DEFAULT = {
    "appo": ("dict, masks and memory", "pixels", "duel", "driving"),
    "mappo": ("procgen", "parallel", "vmas", "rice"),
    "a2c": ("discrete", "envpool", "maze", "bridge"),
    "a2c_per": ("dict, masks and memory", "pixels", "parallel", "turns", "rice"),
    "es": ("continuous", "dict, masks and memory", "parallel", "turns", "maze", "bridge"),
    "bc": ("continuous", "dict, masks and memory", "torchrl", "bridge"),
    "sac": ("discrete", "continuous", "envpool", "vmas"),
    "dqn": ("continuous", "dict, masks and memory", "torchrl", "turns", "driving"),
}
CONTINUOUS = ("continuous", "envpool", "vmas")
TINY = ("tuned=none", "workers=0", "env.num_envs=2", "rollout.steps=12", "total_steps=48")
TINY += ("eval.episodes=1", "policy.hidden=[8]", "trainer.enable_progress_bar=false")


@pytest.mark.parametrize(
    ("algo", "kind"),
    sampled(
        product(ALGORITHMS, KINDS), [(algo, kind) for algo in DEFAULT for kind in DEFAULT[algo]]
    ),
)
def test_it_trains_saves_loads_and_evaluates_or_says_why_not(algo, kind, capsys, monkeypatch):
    if kind == "procgen" and not HAS_QT:
        pytest.skip("Qt 5 is not installed")
    # RICE-N's figures and archive have a test of their own.
    monkeypatch.setattr("voltrl.settings.RiceSettings.closing_commands", ())
    settings = (f"algo={algo}", *ALGORITHMS[algo], *KINDS[kind], *TINY)
    refusal = {("es", "bridge"): "Give ES opponents"}.get((algo, kind))
    if algo in ("sac", "dqn") and (algo == "sac") != (kind in CONTINUOUS):
        refusal = "Use algo="
    if refusal:
        with pytest.raises(SystemExit):
            train(*settings)
        assert refusal in capsys.readouterr().err
        return
    run = train(*settings)
    assert summary(run)["status"] == "finished"
    assert read_checkpoint(run)["voltrl"]["progress"]["updates"] > 0
    assert math.isfinite(evaluate(capsys, run, "--episodes", 1, "--trust")["return_mean"])
