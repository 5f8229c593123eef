"""Which folder a command or a call trains in, and what it leaves of the caller's process."""

import gc
import random
import re
import shlex
import signal
import weakref
from enum import Enum
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import wandb
import yaml
from harness import refusal, steps_logged, summary, train
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.utilities import rank_zero_only
from tiny_users import Cue

import voltrl
from voltrl.cli import main
from voltrl.runs.origins import describe, origins
from voltrl.settings import GymSettings, SetupError
from voltrl.utils.machine import cores_of_a_rank

TINY = {"env.num_envs": 2, "rollout.steps": 8, "eval.episodes": 1, "workers": 0}
TINY |= {"trainer.enable_progress_bar": False}
WORDS = ("algo=ppo", "env=cartpole", *(f"{key}={value}" for key, value in TINY.items()))


def call(env=Cue, steps=16, settings=(), **options):
    return voltrl.train(env, total_steps=steps, settings=TINY | dict(settings), **options)


class Paid(Cue):
    wage = 1

    def answer(self, action):
        return self.wage


def interrupt_at(steps):
    def hook(_, trainer, algorithm, *more):
        if algorithm.progress.env_steps == steps:
            signal.raise_signal(signal.SIGINT)

    return hook


@pytest.mark.slow
def test_every_call_starts_a_new_folder_so_an_edit_is_never_missed(monkeypatch):
    first = call(Paid)
    monkeypatch.setattr(Paid, "wage", 5)
    Path("lightning_logs/ppo-gym/version_8").mkdir()
    second = call(Paid)
    assert (first.dir.name, second.dir.name) == ("version_0", "version_9")
    assert (first.score, second.score) == (4, 20)


def test_a_refused_command_leaves_no_folder(capsys):
    refusal(capsys, "train", *WORDS, "env.id=CartPol-v1")
    assert not list(Path().glob("lightning_logs/*"))


@pytest.mark.slow
def test_an_interrupted_command_prints_the_one_that_continues_it(capsys, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(voltrl.Budget, "on_train_batch_start", interrupt_at(16))
        main(["train", *WORDS, "total_steps=64", "algo.gamma=0.5", "name='my runs'"])
    (line,) = re.findall("To go on from 32 steps, run: (.*)", capsys.readouterr().out)
    assert shlex.split(line)[1:] == ["resume", "lightning_logs/my runs/version_0"]
    main(shlex.split(line)[1:])
    whole = train(*WORDS, "total_steps=64", "algo.gamma=0.5")
    resumed = voltrl.load("lightning_logs/my runs/version_0").state_dict()
    torch.testing.assert_close(resumed, voltrl.load(whole).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_resume_takes_the_changes_that_a_run_may_have(capsys):
    run = train(*WORDS, "total_steps=32").rename("moved")
    main(["resume", "moved", "total_steps=16"])
    assert re.search(r"it has 32 steps, and ended on \d{4}-\d\d-\d\d at", capsys.readouterr().out)
    main(["resume", "moved", "total_steps=48", "eval.episodes=3", "devices=1", "logger=csv"])
    assert steps_logged(run) == [16, 32, 48]
    assert "episodes: 3" in (run / "config.yaml").read_text()
    for change, said in {
        "algo.gamma=0.5": "algo.gamma=0.5 (it was 0.995)",
        "algo.gama=0.5": "Did you mean algo.gamma?",
        "algo=dqn": "another algo",
        "seed=1,2": "several values",
    }.items():
        assert said in refusal(capsys, "resume", run, change)
    assert "such as moved" in refusal(capsys, "resume", ".")


@pytest.mark.slow
def test_a_finished_folder_is_returned_only_when_it_is_asked_for():
    first = call(run_dir="run", algo="a2c", resume=True, settings={"algo.gamma": 0.5})
    with pytest.raises(SetupError, match=r"it has 16 steps.*resume=True"):
        call(run_dir="run", algo="a2c", settings={"algo.gamma": 0.5})
    again = voltrl.train(Cue, run_dir="run", resume=True)
    torch.testing.assert_close(again.policy.state_dict(), first.policy.state_dict())
    longer = voltrl.train(Cue, total_steps=32, run_dir="run", resume=True)
    assert (steps_logged(longer.dir), voltrl.A2C.load_from_checkpoint(longer).algo.gamma) == (
        [16, 32],
        0.5,
    )
    with pytest.raises(SetupError, match="other settings"):
        voltrl.train(Cue, "ppo", run_dir="run", resume=True)
    with pytest.raises(SetupError, match="Name its folder as run_dir"):
        call(resume=True)


@pytest.mark.slow
def test_a_finished_run_is_not_taken_for_that_of_another_object():
    call(partial(Cue, pay=1), run_dir="run")
    for steps in (16, 32):
        with pytest.raises(SetupError, match=r"was Cue\(pay=1\), not Cue\(pay=3\)"):
            call(partial(Cue, pay=3), steps, run_dir="run", resume=True)


@pytest.mark.slow
def test_resuming_needs_the_objects_again():
    call(settings={"env.kwargs.pay": np.array(1.0)}, run_dir="run")
    with pytest.raises(SetupError, match=r"got its env\.kwargs\.pay from a Python program"):
        call(steps=32, run_dir="run", resume=True)


@pytest.mark.slow
def test_a_policy_does_not_act_without_its_wrappers_unless_it_is_told_to():
    run = call(settings={"env.wrappers": [gymnasium.wrappers.FlattenObservation]})
    for attempt in (partial(voltrl.evaluate, run.policy, Cue(2)), partial(call, init_from=run)):
        with pytest.raises(SetupError, match=r"behind the wrappers .*FlattenObservation"):
            attempt()
        attempt(settings={"env.wrappers": []})


@pytest.mark.slow
def test_the_jobs_of_a_named_sweep_have_folders_of_their_own(monkeypatch):
    jobs = []
    monkeypatch.setattr(
        "voltrl.cli.train._train_in_new_process", lambda job, *_: jobs.append(job.config)
    )
    main(["train", "-m", "algo=ppo,a2c", "env=cartpole", "name=mine", "workers=0", "run_dir=study"])
    folders = [f"study/mine_algo-{algo}_env-cartpole/seed0" for algo in ("ppo", "a2c")]
    assert [Path(job["run_dir"]).as_posix() for job in jobs] == folders


@pytest.mark.slow
def test_a_run_that_a_callback_stopped_is_finished_too():
    stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", True))
    call(steps=64, run_dir="run", callbacks=stop)
    with pytest.raises(SetupError, match="is finished"):
        call(steps=64, run_dir="run", callbacks=stop)


@pytest.mark.slow
def test_an_interrupted_call_says_how_to_go_on_with_its_objects(capsys):
    class Wide(torch.nn.Linear):
        def __init__(self, shapes):
            super().__init__(shapes[0][0], 5)

    stop = LambdaCallback(on_train_batch_start=partial(interrupt_at(16), None))
    with pytest.raises(KeyboardInterrupt):
        call(Cue(2), 64, {"policy.encoder": Wide}, callbacks=stop)
    folder = "lightning_logs/ppo-gym/version_0"
    assert f"run_dir='{folder}', resume=True" in capsys.readouterr().out
    assert "from a Python program" in refusal(capsys, "resume", folder)
    for _ in range(2):
        again = {"policy.encoder": type("Wide", (Wide,), {})}
        run = call(Cue(2), 64, again, run_dir=folder, resume=True)
    assert steps_logged(run.dir) == [16, 32, 48, 64]
    assert re.fullmatch(
        r"LambdaCallback\(.*\), then none", summary(run.dir)["origins"]["callbacks"]
    )


@pytest.mark.slow
def test_a_run_does_not_go_on_with_other_input_files(monkeypatch):
    digests = {"env.file": "1"}
    monkeypatch.setattr(GymSettings, "fingerprints", lambda _: digests)
    call(run_dir="run")
    digests["env.file"] = "2"
    with pytest.raises(SetupError, match=r"began with another env\.file"):
        call(steps=32, run_dir="run")


@pytest.mark.slow
def test_a_requeued_job_finds_its_folders_and_another_job_does_not(monkeypatch):
    # What a run inherits is in its folder, and not in its command.
    source = call(run_dir="source", settings={"policy.hidden": [7]})

    def job(number, restarts, steps):
        monkeypatch.setattr("voltrl.runs.placing._folders", [])
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        return [call(steps=count, init_from=source).dir.name for count in steps]

    assert job(7, 0, [16, 16]) == ["version_0", "version_1"]
    assert job(8, 1, [16]) == ["version_2"]
    assert job(7, 1, [16, 32]) == ["version_0", "version_1"]
    assert steps_logged(Path("lightning_logs/ppo-gym/version_1")) == [16, 32]


def test_a_lone_rank_writes_its_folder_whichever_task_of_slurm_it_is(monkeypatch):
    for name, value in {"PROCID": 3, "LOCALID": 3, "NTASKS": 4, "NTASKS_PER_NODE": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    # As Lightning sets it when it is imported.
    monkeypatch.setattr(rank_zero_only, "rank", 3)
    assert steps_logged(call().dir) == [16]


@pytest.mark.parametrize(
    ("affinity", "variables", "cores"),
    [
        (64, {}, 16),
        (16, {"SLURM_NTASKS": 4, "SLURM_CPUS_PER_TASK": 16}, 16),
        (64, {"SLURM_NTASKS": 4, "SLURM_CPUS_PER_TASK": 16}, 16),
        (16, {"SLURM_NTASKS": 1, "SLURM_CPUS_PER_TASK": 16}, 4),
        (16, {"SLURM_NTASKS": 2, "SLURM_CPUS_PER_TASK": 16, "LOCAL_WORLD_SIZE": 4}, 4),
    ],
)
def test_four_ranks_share_only_the_cores_that_they_have_in_common(
    affinity, variables, cores, monkeypatch
):
    monkeypatch.setattr("voltrl.utils.machine.usable_cores", lambda: affinity)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert cores_of_a_rank(4) == cores


def test_a_call_leaves_the_callers_random_streams_and_frees_its_replay():
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    buffers = []
    watch = LambdaCallback(
        on_train_start=lambda t, _: buffers.extend(map(weakref.ref, t.datamodule.buffers.values()))
    )
    seed()
    expected = draws()
    seed()
    gc.disable()
    try:
        call(algo="dqn", callbacks=watch)
    finally:
        gc.enable()
    assert draws() == expected
    assert [buffer() for buffer in buffers] == [None]


@pytest.mark.slow
def test_two_calls_are_two_wandb_runs():
    try:
        runs = [call(logger="wandb") for _ in range(2)]
    finally:
        wandb.teardown()
    for run in runs:
        assert len([*run.dir.glob(f"wandb/offline-*/run-{summary(run.dir)['run_id']}.wandb")]) == 1


@pytest.mark.parametrize("text", ["cost ${x}", r"a\${b} \\${oc.env:HOME}"])
def test_text_from_python_stays_text(text):
    run = call(settings={"logger.group": text})
    assert yaml.safe_load((run.dir / "config.yaml").read_text())["logger"]["group"] == text


class Levels(Callback):
    def __init__(self, levels, seed=0):
        self.levels, self.seed, self.reached = levels, seed, random.random()


class Renames(Callback):
    def __init__(self, level):
        self.target = level


def test_experiments_are_described_apart_and_their_seeds_alike():
    def closing_over(pay, seed):
        return lambda: Cue(pay + 0 * seed)

    makers = [Cue(1), Cue(2), partial(Cue, 1), partial(Cue, pay=3), lambda: Cue(1), lambda: Cue(2)]
    makers += [closing_over(1, 0), closing_over(2, 0), Cue(np.zeros(99)), Cue(np.ones(99))]
    level = Enum("Level", "EASY HARD")
    makers += [Cue(x) for x in (*level, range(1), range(2), Path("a"), Path("b"))]
    makers += [Renames(1), Renames(2), Renames(1).on_fit_start, Renames(2).on_fit_start]
    makers += [closing_over([1], 0), closing_over([2], 0)]
    assert len({describe(each) for each in makers}) == len(makers)
    assert describe(closing_over(1, 0)) == describe(closing_over(1, 5))
    found = origins({}, [Levels([1, 2], seed=3), LearningRateMonitor()])
    assert found == {"callbacks": "Levels(levels=[1, 2])"}
    gymnasium.register("Wage-v0", Cue, kwargs={"pay": 5})
    assert origins({"env.id": "Wage-v0"}, []) == {"env.id (registration)": "pay=5"}


@pytest.mark.slow
def test_an_opponent_named_as_latest_stays_the_same_when_the_run_continues():
    game, model = "pettingzoo.classic.tictactoe_v3", {"registry.name": "rival", "env.rival": None}
    against = {"env.opponents": ["rival@latest"], "env.rival": None}
    for seed, steps in enumerate((16, 32)):
        call(game, settings=model, seed=seed)
        run = call(game, steps, against, run_dir="run")
    assert steps_logged(run.dir) == [16, 32]
    assert "rival@1" in (run.dir / "config.yaml").read_text()
    assert run.env.opponents == [str(Path("model_registry/rival/1/model.ckpt").absolute())]
