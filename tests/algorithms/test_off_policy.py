"""What SAC and DQN share."""

from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from harness import (
    TRAIN_PY,
    evaluate,
    logged,
    python,
    refusal,
    replaying,
    sampled,
    summary,
    tiny,
    train,
)
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from onnxruntime import InferenceSession

import voltrl
from voltrl.algorithms.sac.settings import SACSettings
from voltrl.cli import main
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import PolicySettings, SetupError, TransitionSettings

ENVS = {
    "sac": ("env=gym", "env.id=tiny_envs:Blank-v0"),
    "dqn": ("env=cartpole", "replay.alpha=0.5"),
}
BRIEF = ("replay.warmup=64", "replay.batch_size=16", "policy.hidden=[8]", "eval.episodes=2")
BRIEF += ("env.num_envs=8", "rollout.steps=16")
BRIEF += ("replay.updates_per_step=0.05", "trainer.enable_progress_bar=false")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
both = pytest.mark.parametrize("algo", ENVS)
sac_first = pytest.mark.parametrize(
    "algo", ["sac", pytest.param("dqn", marks=pytest.mark.exhaustive)]
)


def brief(algo, *settings):
    return (f"algo={algo}", *ENVS[algo], *BRIEF, "workers=0", *settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "n_step"), sampled(product(ENVS, [1, 3, 8]), [("sac", 3), ("dqn", 1), ("dqn", 8)])
)
def test_a_reward_of_1_under_a_time_limit_is_worth_10_at_gamma_09(algo, n_step):
    settings = {"env.max_episode_steps": 5, "env.kwargs.continuous": algo == "sac"}
    settings |= {"algo.gamma": 0.9, "algo.n_step": n_step, "algo.tau": 1.0}
    if algo == "sac":
        # The entropy would add to it.
        settings["algo.initial_temperature"] = 1e-6
    run = replaying("tiny_envs:Constant-v0", algo, 400, settings)
    assert run.policy.value(np.ones(1)) == pytest.approx(10, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "values"), [("truncated", [1, 2]), ("terminated", [0, 1])])
def test_values_bootstrap_from_the_true_last_observation_or_not_at_all(ending, values):
    settings = {"env.kwargs.ending": ending, "algo.gamma": 0.5, "algo.tau": 0.5}
    run = replaying("tiny_envs:Fork-v0", "dqn", 250, settings)
    assert run.policy.value(np.arange(2)) == pytest.approx(values, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("pay", [1e-6, 1e6])
def test_the_rewards_units_do_not_matter(pay):
    run = replaying("tiny_users:Cue", "dqn", 100, {"env.kwargs.pay": pay, "algo.n_step": 1})
    assert run.score == pytest.approx(4 * pay)


@pytest.mark.parametrize("envs", [1, 8])
def test_updates_are_counted_per_environment_step(envs):
    settings = (f"env.num_envs={envs}", f"rollout.steps={32 // envs}", "replay.warmup=80")
    run = train(*brief("dqn", *settings, "replay.updates_per_step=0.3", "total_steps=224"))
    # The third rollout of 32 steps is the first to earn any, and each earns 9.6.
    assert [count for _, count in logged(run, "updates")] == [0, 0, 9, 19, 28, 38, 48]


@pytest.mark.slow
def test_the_target_is_copied_only_when_it_is_due():
    run = train(*brief("dqn", "algo.tau=1", "algo.target_every=12", "total_steps=128"))
    for steps, equal in [(128, False), (256, True), (384, False)]:
        train(*brief("dqn", "algo.tau=1", "algo.target_every=12", f"total_steps={steps}"))
        weights, name = read_checkpoint(run)["state_dict"], "head.linear.weight"
        pair = weights[f"targets.0.{name}"], weights[f"policy.groups.0.critic.{name}"]
        assert torch.equal(*pair) == equal


@pytest.mark.slow
@both
def test_the_target_starts_from_the_weights_of_init_from(algo):
    first = train(*brief(algo, "total_steps=256")).rename("first")
    run = train(*brief(algo, "total_steps=1", "replay.warmup=999", "seed=1", "init_from=first"))
    before, now = (read_checkpoint(each)["state_dict"] for each in (first, run))
    targets = [name for name in now if name.startswith("targets.")]
    assert targets
    for name in targets:
        assert torch.equal(now[name], before[name.replace("targets.0", "policy.groups.0.critic")])


@pytest.mark.slow
def test_a_checkpoint_writes_only_what_is_new_and_removes_what_is_overwritten(caplog, capsys):
    settings, listed = brief("dqn", "eval.every_steps=128", "replay.capacity=300"), []
    for steps in (256, 384, 512):
        run = train(*settings, f"total_steps={steps}")
        listed.append({file: file.stat().st_mtime_ns for file in run.glob("*/replay-part-*")})
    assert [len(files) for files in listed] == [2, 3, 3]
    assert listed[0].items() < listed[1].items()
    assert len(listed[1].items() & listed[2].items()) == 2
    assert {torch.load(file)["part"]["count"] for file in listed[2]} == {128}

    next(iter(listed[2])).unlink()
    with pytest.raises(SystemExit):
        train(*settings, "total_steps=640")
    assert "To go on without that replay, delete" in capsys.readouterr().err
    assert len([*run.glob("*/replay-part-*")]) == 2
    (run / "checkpoints/replay-512-rank0.pt").unlink()
    train(*settings, "total_steps=640")
    assert "Replay starts empty" in caplog.text
    assert logged(run, "replay/transitions")[-1][1] <= 128


@pytest.mark.slow
def test_a_buffer_on_disk_learns_just_the_same_and_leaves_nothing():
    runs = [
        train(*brief("dqn", "total_steps=256", *where)).rename(f"run{len(where)}")
        for where in [(), ("replay.memmap_dir=scratch/deep", "replay.capacity=1000")]
    ]
    torch.testing.assert_close(*(read_checkpoint(x)["state_dict"] for x in runs), rtol=0, atol=0)
    assert list(Path("scratch/deep").iterdir()) == []
    moved = ("total_steps=384", "run_dir=run0", "replay.memmap_dir=elsewhere")
    train(*brief("dqn", *moved))
    assert logged(runs[0], "replay/transitions")[-1][1] > 256


@pytest.mark.slow
@both
def test_an_extensions_reward_and_loss_are_used(algo, caplog):
    run = train(*brief(algo, "total_steps=384", "algo.extensions=[voltrl.RND]"))
    assert logged(run, "learn/rnd_reward") and logged(run, "learn/rnd_loss")
    assert "does not use" not in caplog.text


@pytest.mark.slow
def test_an_extensions_reward_counts_at_every_step_of_a_target():
    class Bonus(voltrl.Extension):
        def reward(self, group, batch):
            return torch.full_like(batch.steps["reward"], 2)

    settings = {"env.max_episode_steps": 5, "algo.extensions": [Bonus()], "algo.gamma": 0.5}
    run = replaying("tiny_envs:Constant-v0", "dqn", 400, settings | {"algo.tau": 0.5})
    assert run.policy.value(np.ones(1)) == pytest.approx(6, abs=0.05)


@pytest.mark.slow
@sac_first
def test_in_bfloat16_it_learns_and_keeps_its_targets_in_float32(algo):
    settings = {"algo.gamma": 0, "env.kwargs.space": "box" if algo == "sac" else "discrete"}
    run = replaying("tiny_envs:Aim-v0", algo, 300, settings | {"precision": "bf16-mixed"})
    # Random actions get -4 or less.
    assert run.score > -1
    weights = read_checkpoint(run.dir)["state_dict"]
    assert {x.dtype for name, x in weights.items() if "targets" in name} == {torch.float32}


@pytest.mark.slow
@sac_first
def test_in_float16_it_skips_the_steps_that_overflow_and_then_learns(algo):
    model = getattr(voltrl, algo.upper())(policy=PolicySettings(hidden=[16]))
    model.algo.gamma, model.algo.lr, model.algo.initial_temperature = 0, 0.01, 0.01
    env = tiny("Aim", space="box" if algo == "sac" else "discrete")
    replay = TransitionSettings(warmup=64, batch_size=32, alpha=0.5)
    half = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**34))
    trainer = Trainer(callbacks=[voltrl.Budget(2000)], max_epochs=-1, plugins=[half], **QUIET)
    trainer.fit(model, voltrl.TransitionDataModule(env, replay=replay, workers=0))
    assert model.policy.compute_dtype == torch.float16 and half.scaler.get_scale() < 2**30
    assert model.progress.eval_score > -1


@pytest.mark.slow
@both
def test_it_is_exported_and_registered_as_it_acts(algo, capsys):
    run = train(*brief(algo, "total_steps=256", "registry.name=model"))
    main(["export", str(run)])
    policy = voltrl.load("model@1")
    shape = policy.env_spec.groups["agents"].observation.shape
    seen = np.random.default_rng(0).normal(size=(50, *shape)).astype(np.float32)
    (actions,) = InferenceSession("run/policy.onnx").run(None, {"observation": seen})
    np.testing.assert_allclose(actions, policy.predict(seen)[0], atol=1e-5)
    assert evaluate(capsys, "model@1", "--episodes", 2)["episodes"] == 2


@pytest.mark.slow
@sac_first
def test_ranks_with_workers_agree_and_one_rank_takes_over_their_buffers(algo):
    ddp = ("devices=2", "workers=1", "trainer.callbacks=[{class_path:rank_probe.SaveEachRank}]")
    settings = brief(algo, *["algo.critic_form=crossq"] * (algo == "sac"))
    python(TRAIN_PY, *settings, *ddp, "run_dir=run", "total_steps=768")
    run = Path("run")
    first, second = (torch.load(run / f"module{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert logged(run, "updates")[-1][1] == 19 and logged(run, "lag/updates")[-1][1] > 0
    train(*settings, ddp[2], "total_steps=896")
    # Each environment's newest decision has no successor yet, and the earlier ones' never will.
    assert 896 - 3 * 8 <= logged(run, "replay/transitions")[-1][1] <= 896
    assert [file.name for file in run.glob("*/replay-*-rank*")] == ["replay-896-rank0.pt"]
    assert summary(run)["status"] == "finished"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (brief("dqn", "policy=lstm"), "replay.alpha works on single ones"),
        (brief("sac", "policy.critic=shared"), "own layers"),
        (brief("dqn", "policy.critic=central"), "acts on its own values"),
        (("algo=sac", "env=cartpole"), "Use algo=dqn"),
        (("algo=dqn", *ENVS["sac"]), "Use algo=sac"),
        (brief("sac", "env.id=tiny_envs:Aim-v0", "env.kwargs.space=half_open"), "finite bounds"),
        (brief("dqn", "replay.capacity=100"), "half of replay.capacity=100"),
        (brief("dqn", "replay.memmap_dir=file/below"), "Cannot write in replay.memmap_dir"),
        (brief("dqn", "replay.capacity=128", "rollout.steps=17"), "cannot hold one rollout of 136"),
        (brief("dqn", "algo.n_step=0"), "algo.n_step=0 is out of range"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, words, capsys):
    Path("file").touch()
    assert words in refusal(capsys, "train", "run_dir=run", *settings)
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize(
    ("words", "envs"),
    [
        ("env=cartpole", 2),
        ("env=cartpole env.num_envs=5", 5),
        ("env=bridge", 512),
        ("env=pong", 16),
    ],
)
def test_it_has_two_environments_unless_the_user_or_the_task_wants_more(words, envs, capsys):
    with suppress(SystemExit):
        main(["train", "algo=dqn", *words.split(), "--cfg", "job", "--resolve"])
    assert yaml.safe_load(capsys.readouterr().out)["env"]["num_envs"] == envs


def test_a_run_that_never_learned_says_so(caplog):
    train(*brief("dqn", "total_steps=128", "replay.warmup=500"))
    assert "lower replay.warmup" in caplog.text


def test_a_plain_trainer_gets_the_algorithms_own_defaults_and_loads_its_checkpoint():
    model = voltrl.SAC(SACSettings(gamma=0.5), PolicySettings(hidden=[8]))
    assert (model.policy_settings.hidden, model.policy_settings.activation) == ([8], "gelu")
    with pytest.raises(SetupError, match="Use TransitionDataModule"):
        Trainer(**QUIET).fit(model, voltrl.RolloutDataModule("tiny_envs:Blank-v0"))
    replay = TransitionSettings(warmup=8, batch_size=8)
    trainer = Trainer(callbacks=[voltrl.Budget(128)], max_epochs=-1, **QUIET)
    trainer.fit(model, voltrl.TransitionDataModule("tiny_envs:Blank-v0", None, replay, workers=0))
    trainer.save_checkpoint("model.ckpt")
    loaded = voltrl.SAC.load_from_checkpoint("model.ckpt")
    assert loaded.algo.gamma == 0.5
    assert loaded.policy.value(np.ones(1)) == model.policy.value(np.ones(1)) != 0
