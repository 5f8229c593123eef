import multiprocessing
from pathlib import Path
from statistics import median

import pytest
from faults import SlowLearner
from harness import TRAIN_PY, fit, python, steps_logged, summary, tiny
from lightning.pytorch.callbacks import LambdaCallback

from voltrl.collectors.workers.pool import WorkersLost
from voltrl.settings import WorkerSettings

pytestmark = pytest.mark.slow


def accident_after(rollouts):
    def arm(trainer, algorithm, outputs, batch, number):
        if number == rollouts:
            Path("accident").touch()

    return LambdaCallback(on_train_batch_end=arm)


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raise", "in go_wrong\n    raise ZeroDivisionError"),
        ("SIGKILL", "ended on SIGKILL"),
        ("SIGSTOP", "no answer within worker.timeout=3"),
    ],
)
def test_a_worker_that_fails_is_replaced_and_no_rollout_is_smaller(how, said, caplog):
    data = {"worker": WorkerSettings(timeout=3 if how == "SIGSTOP" else 300)}
    options = {"workers": 2, "data": data, "callbacks": [accident_after(1)]}
    run = fit(tiny("Accident", how=how), 8, **options)
    assert said in caplog.text
    assert caplog.text.count("It is replaced") == 1
    assert run.column("env_steps")[:8] == list(range(128, 1025, 128))
    assert [int(rollout.restarted.sum()) for rollout in run.rollouts[1:]].count(4) == 1
    assert multiprocessing.active_children() == []


def test_one_that_crashes_or_hangs_shows_where():
    Path("accident").touch()
    settings = ("env=gym", "env.id=tiny_envs:Accident-v0", "env.kwargs.how=crash_or_hang")
    settings += (
        "workers=1",
        "worker.timeout=3",
        "eval.episodes=1",
        "total_steps=1024",
        "run_dir=run",
    )
    crash, hang, _ = python(TRAIN_PY, *settings).stderr.split("It is replaced")
    assert all(word in crash for word in ("in go_wrong", "SIGSEGV"))
    assert all(word in hang for word in ("in go_wrong", "no answer"))
    assert summary(Path("run"))["status"] == "finished"
    assert steps_logged(Path("run")) == [1024]


@pytest.mark.parametrize(("how", "said"), [("raise", "simulator broke"), ("exit", "status 1")])
def test_replacements_are_bounded(how, said, caplog):
    with pytest.raises(WorkersLost, match=f"{said}\nIt has used up worker.restarts=2"):
        fit(tiny("Breaks", how=how), 2, workers=1, data={"worker": WorkerSettings(restarts=2)})
    assert caplog.text.count("It is replaced") == 2
    assert multiprocessing.active_children() == []


def test_a_worker_lost_in_an_evaluation_plays_its_share_again(caplog):
    arm = LambdaCallback(on_validation_start=lambda *_: Path("accident").touch())
    run = fit(tiny("Accident", how="SIGKILL"), 1, workers=2, max_lag=0, callbacks=[arm])
    assert caplog.text.count("It is replaced") == 1
    assert run.column("eval/length") == [5]


def test_replay_does_not_join_a_lost_episode_to_the_next():
    env, replay = tiny("Accident", how="SIGKILL", length=11), {"warmup": 1, "batch_size": 4}
    options = {"steps": 4, "replay": replay, "workers": 2, "callbacks": [accident_after(0)]}
    run = fit(env, 16, kind="a2c_per", **options)
    assert sum(int(rollout.restarted.sum()) for rollout in run.rollouts) == 8 + 4
    rows = run.rollouts[-1].buffers["agents"].state_dict()["rows"]
    assert rows["observation"][:, :11, 0].tolist() == [list(range(11))] * len(rows["valid"])


@pytest.mark.parametrize("synchronous", [False, True])
def test_a_search_goes_on_at_its_pace_without_a_lost_workers_episodes(synchronous, caplog):
    algo = {"batch_size": 8, "synchronous": synchronous, "evaluation_share": 0}
    options = {"steps": 2, "algo": algo, "workers": 2, "callbacks": [accident_after(30)]}
    run = fit(tiny("Accident", 6, how="SIGKILL"), 100, kind="es", **options)
    assert caplog.text.count("It is replaced") == 1
    # The 1,200 steps are enough for 30 batches, and a stalled search would have made 9.
    assert run.model.version >= (27 if synchronous else 20)
    # A free worker's results may be of any age, since the other goes on while it is replaced.
    if synchronous:
        assert max(run.column("es/age_max")) == 0


@pytest.mark.parametrize(
    "kind",
    [
        "appo",
        pytest.param("a2c_per", marks=pytest.mark.exhaustive),
        pytest.param("es", marks=pytest.mark.exhaustive),
    ],
)
def test_memory_and_files_stay_flat_with_a_slow_learner(kind):
    class Forgetful(SlowLearner):
        def on_train_batch_start(self, trainer, *_):
            trainer.callbacks[1].rollouts.clear()

    watch, replay = Forgetful(), {"capacity": 64, "warmup": 8, "ratio": 0.5}
    algo = {"epochs": 1} if kind == "appo" else {}
    # A rollout holds 0.8 MB of observations, so keeping them would show.
    env = tiny("Wide")
    fit(env, 100, kind=kind, steps=8, algo=algo, replay=replay, workers=2, callbacks=[watch])
    # Rollouts on their way hold up to eight between them. One leaked per update would make 70.
    assert median(watch.files[80:]) <= median(watch.files[10:30]) + 10
    assert max(watch.memory[80:]) - max(watch.memory[10:30]) < 25e6
