import shutil
from pathlib import Path

import pytest
import torch
from harness import QUICK, TRAIN_PY, logged, python, steps_logged, summary, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import voltrl
from voltrl.cli import main
from voltrl.policies.policy import has_bfloat16
from voltrl.policies.stored import read_checkpoint


@pytest.mark.slow
def test_a_run_leaves_its_folder_complete(capsys):
    run = train(
        *QUICK, "total_steps=2200", "checkpoint.keep_best=2", "checkpoint.numbered_every_steps=1000"
    )
    scores = logged(run, "eval/score")
    assert [steps for steps, _ in scores] == [512, 1024, 1536, 2048, 2304]
    assert steps_logged(run) == list(range(256, 2305, 256))
    for name in (
        "train/return",
        "perf/steps_per_second",
        "learn/explained_variance",
        "lag/seconds",
    ):
        assert len(logged(run, name)) == 9
    expected = {"status": "finished", "env_steps": 2304, "eval_score": scores[-1][1]}
    assert summary(run).items() >= expected.items()

    stored = {
        file.stem: read_checkpoint(file)["voltrl"]["progress"] for file in run.glob("*/*.ckpt")
    }
    best = sorted(progress["eval_score"] for name, progress in stored.items() if "best" in name)
    assert best == sorted(score for _, score in scores)[-2:]
    others = {
        name: progress["env_steps"] for name, progress in stored.items() if "best" not in name
    }
    assert others == {"last": 2304, "step-1024": 1024, "step-2048": 2048}
    printed = capsys.readouterr()
    assert "voltrl eval run" in printed.out
    assert "Tuned settings" not in printed.out
    assert f"Device: {summary(run)['device']}, in 32-true" in printed.out
    assert summary(run)["device"].startswith("cuda (" if torch.cuda.is_available() else "cpu")
    assert "steps/s, training return" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "steps"),
    [("total_episodes=1", 256), ("max_seconds=0.001", 256), ("stop_at_score=5", 512)],
)
def test_a_run_ends_at_the_first_budget_met(budget, steps):
    ended = summary(train(*QUICK, budget))
    assert (ended["env_steps"], ended["stopped_by"]) == (steps, budget.partition("=")[0])
    assert ended["eval_score"] > 5


@pytest.mark.slow
@pytest.mark.parametrize("first", [768, 1024])
def test_a_finished_run_is_left_alone_until_its_budget_is_raised(first, capsys):
    run = train(*QUICK, f"total_steps={first}")
    before = {file: file.stat().st_mtime_ns for file in run.rglob("*")}
    train(*QUICK, f"total_steps={first}")
    assert "Raise total_steps to extend it" in capsys.readouterr().out
    assert {file: file.stat().st_mtime_ns for file in run.rglob("*")} == before

    train(*QUICK, "total_steps=2048")
    assert steps_logged(run) == list(range(256, 2049, 256))
    optimizer = read_checkpoint(run)["optimizer_states"][0]
    assert optimizer["state"][0]["count"] == 8
    assert len(list(run.glob("checkpoints/best-*"))) == 3


@pytest.mark.slow
def test_rows_that_no_checkpoint_holds_are_not_doubled():
    run = train(*QUICK, "total_steps=1536", "checkpoint.numbered_every_steps=700")
    shutil.copy(run / "checkpoints/step-768.ckpt", run / "checkpoints/last.ckpt")
    with (run / "metrics.csv").open("a") as file:
        file.write("17")
    train(*QUICK, "total_steps=2048", "checkpoint.numbered_every_steps=700")
    assert steps_logged(run) == list(range(256, 2049, 256))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "before"),
    [("algo.gamma=0.5", 0.995), ("env.kwargs.sutton_barto_reward=True", "unset")],
)
def test_other_settings_in_the_same_folder_are_refused_by_name(change, before, capsys):
    run = train(*QUICK, "total_steps=256")
    config = (run / "config.yaml").read_text()
    with pytest.raises(SystemExit):
        train(*QUICK, "total_steps=512", change)
    assert f"{change} (it was {before})" in capsys.readouterr().err
    assert (run / "config.yaml").read_text() == config


def test_someone_elses_files_are_not_overwritten(capsys):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine: true")
    with pytest.raises(SystemExit):
        train(*QUICK)
    assert "is not a voltrl run" in capsys.readouterr().err
    assert Path("run/config.yaml").read_text() == "mine: true"


@pytest.mark.slow
def test_a_runs_config_repeats_it_under_fit():
    run = train(*QUICK, "total_steps=512", "seed=4")
    main(["fit", "--config", "run/config.yaml", "--run_dir", "again"])
    main(["fit", "--config", "run/config.yaml", "--run_dir", "other", "--seed", "5"])
    first, again, other = (
        voltrl.load(name).value([0, 1, 0, 0]) for name in (run, "again", "other")
    )
    assert first == again != other


@pytest.mark.slow
def test_init_from_takes_the_weights_and_not_the_counters(capsys):
    source = train(*QUICK, "total_steps=512", "policy.softsign_gains=[3]").rename("source")
    run = train(*QUICK, "total_steps=256", "init_from=source", "algo.lr=0", "seed=1")
    assert summary(run)["env_steps"] == 256
    weights = [voltrl.load(folder).groups[0].trunks.state_dict() for folder in (source, run)]
    torch.testing.assert_close(*weights)
    train(*QUICK, "total_steps=512", "init_from=source", "algo.lr=0", "seed=1")
    assert voltrl.load(run).settings.softsign_gains == [3]
    with pytest.raises(SystemExit):
        train(*QUICK, "run_dir=wider", "init_from=source", "policy.hidden=[8]")
    assert "a network of another shape" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["total_steps=1536", "trainer.max_epochs=3"])
@pytest.mark.parametrize(("bar", "evaluated"), [(400, [1536]), (5, [512, 1024, 1536])])
def test_evaluations_can_wait_for_a_good_training_return(bar, evaluated, ending):
    run = train(*QUICK, ending, f"eval.min_train_return={bar}")
    assert [steps for steps, _ in logged(run, "eval/score")] == evaluated


def test_a_failure_is_recorded():
    with pytest.raises(ZeroDivisionError):
        train("algo=ppo", "env=gym", "env.id=tiny_envs:Breaks-v0", "+env.kwargs.how=raise")
    assert summary(Path("run"))["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "precision"),
    [
        ("seed=0", "32-true"),
        ("policy.hidden=[256]", "bf16-mixed" if has_bfloat16("cpu") else "32-true"),
        ("precision=bf16-mixed", "bf16-mixed"),
        # Lightning's choice for a CPU.
        ("precision=16-mixed", "bf16-mixed"),
    ],
)
@pytest.mark.filterwarnings("ignore:You passed `Trainer")
def test_precision_fits_the_network_and_the_processor(setting, precision):
    assert (
        summary(train(*QUICK, "accelerator=cpu", "total_steps=1", setting))["precision"]
        == precision
    )


@pytest.mark.slow
def test_tensorboard_plots_against_environment_steps():
    run = train(*QUICK, "total_steps=512", "logger=tensorboard")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/return")
    assert [(e.step, pytest.approx(e.value)) for e in events] == logged(run, "train/return")


@pytest.mark.slow
def test_wandb_works_offline():
    wandb = ("logger=wandb", "logger.project=mine", "logger.clip_every_steps=512")
    wandb += ("registry.name=pole", "registry.artifacts=true")
    python(TRAIN_PY, *QUICK, "run_dir=run", "total_steps=512", *wandb)
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/videos/eval/*.gif"))) == 1
    (record,) = Path("run/wandb").glob(f"offline-run-*/run-{summary(Path('run'))['run_id']}.wandb")
    assert all(word in record.read_bytes() for word in (b"mine", b"eval/score", b"gae_lambda"))
    assert all(word in record.read_bytes() for word in (b"model.ckpt", b"version-1"))
    python(TRAIN_PY, *QUICK, "run_dir=run", "total_steps=768", *wandb)
    assert [file.name for file in Path("run/wandb").glob("offline-run-*/*.wandb")] == [
        record.name
    ] * 2
    assert steps_logged(Path("run")) == [256, 512, 768]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_pong_trains_with_its_tuned_settings():
    small = ("env.num_envs=2", "eval.episodes=1", "eval.max_episode_steps=200")
    run = train(
        "algo=ppo", "env=pong", *small, "policy.normalizer_warmup_steps=64", "total_steps=200"
    )
    assert logged(run, "eval/length")[-1][1] == 200
    assert -6 < summary(run)["eval_score"] < 0
    assert logged(run, "learn/kl")[-1][1] > 0
