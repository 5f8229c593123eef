"""`voltrl.train` and `voltrl.evaluate`."""

import gc
import os
import signal
import threading
import time
import weakref
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from harness import evaluate, learn, logged, python, refusal, summary
from lightning.pytorch.callbacks import LambdaCallback
from tiny_parallel import Swap
from tiny_seams import Bonus
from tiny_users import Cue, Locked, OnlyOne, Sharing
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import GymEnv, GymWrapper, SerialEnv

import voltrl
from voltrl.cli import main
from voltrl.envs.copying import copy_of
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import A2CPERSettings, GymSettings, SetupError


def vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([partial(Cue, 2)] * num_envs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: partial(Cue, 2),
        lambda: lambda: Cue(2),
        lambda: Cue(2),
        lambda: (lambda env: lambda: env)(Cue(2)),
        lambda: GymSettings(Cue, kwargs={"pay": 2}),
        lambda: GymSettings("tiny_users:Cue", wrappers=[lambda env: setattr(env, "pay", 2) or env]),
        lambda: vector(8),
        lambda: vector,
        lambda: GymWrapper(Cue(2), categorical_action_encoding=True),
    ],
    ids=["partial", "lambda", "instance", "same", "class", "wrapper", "vector", "sized", "torchrl"],
)
def test_each_kind_of_environment_is_learned_and_evaluated(make):
    env = make()
    run = learn(env, 1024)
    assert run.score == voltrl.evaluate(run.policy, env, 10)["return_mean"] == 8
    assert (run.dir, summary(run.dir)["env_steps"]) == (Path("run").absolute(), 1024)


@pytest.mark.parametrize("env", [Swap, Swap(), "tiny_parallel:Swap"])
def test_a_pettingzoo_environment_is_told_by_its_type(env):
    run = learn(env, 256)
    assert voltrl.evaluate(run, env, 3)["episodes"] == 3
    assert run.policy.env_spec.groups["agents"].agents == 2


@pytest.mark.slow
def test_it_is_the_commands_twin(capsys):
    run = voltrl.train("CartPole-v1", total_steps=512, seed=3, settings={"algo.epochs": 2})
    words = ["train", "algo=ppo", "env=gym", "env.id=CartPole-v1", "seed=3", "algo.epochs=2"]
    main([*words, "total_steps=512", f"run_dir={run.dir}"])
    assert f"{run.dir} is finished" in capsys.readouterr().out
    main([*words, "total_steps=512", "run_dir=command"])
    torch.testing.assert_close(run.policy.state_dict(), voltrl.load("command").state_dict())
    assert voltrl.evaluate(run.policy, "CartPole-v1", 7) == evaluate(
        capsys, run.dir, "--episodes", 7
    )


@pytest.mark.slow
def test_settings_objects_are_tuned_except_where_they_are_given():
    run = voltrl.train(GymSettings("CartPole-v1", 8), A2CPERSettings(gamma=0.5), 1, workers=0)
    # The tuned settings have 16 environments, 16 steps and a discount of 0.98.
    assert summary(run.dir)["env_steps"] == 8 * 16
    algo = voltrl.A2CPER.load_from_checkpoint(run).algo
    assert (algo.gamma, algo.lr) == (0.5, 0.003)
    run = voltrl.train(gymnasium.make("CartPole-v1"), "a2c_per", 1, workers=0)
    assert summary(run.dir)["env_steps"] == 16 * 16


@pytest.mark.slow
def test_a_mended_class_continues_its_failed_run():
    def make(fails_after):
        class Mine(Cue):
            steps = 0

            def answer(self, action):
                self.steps += 1
                return 1 / (self.steps < fails_after)

        return Mine

    with pytest.raises(ZeroDivisionError):
        learn(make(40), 512, settings={"eval.every_steps": 256, "eval.episodes": 1})
    run = learn(make(1000), 512, settings={"eval.every_steps": 256, "eval.episodes": 1})
    assert [steps for steps, _ in logged(run.dir, "updates")] == [256, 512]


def test_objects_may_stand_for_import_paths_and_arguments():
    class Wide(torch.nn.Linear):
        def __init__(self, shapes):
            super().__init__(shapes[0][0], 5)

    settings = {"policy.encoder": Wide, "algo.extensions": [Bonus(3.0)]}
    run = learn(Cue, 256, settings=settings | {"env.kwargs.pay": np.array(2.0)})
    assert run.policy.groups[0].action_head.linear.in_features == 5
    assert logged(run.dir, "learn/bonus_reward") == [(256, 3)]
    assert logged(run.dir, "train/return")[0][1] > 3


@pytest.mark.slow
def test_torchrls_collector_goes_to_the_datamodule_and_is_needed_again(capsys):
    def collector(env, policy):
        collector.was_called = True
        return Collector(env, policy, frames_per_batch=256)

    learn(Cue, 256, collector=collector)
    assert collector.was_called
    assert "got its collector from a Python program" in refusal(capsys, "resume", "run")
    with pytest.raises(SetupError, match="collector=None"):
        learn(Cue, 512)
    assert summary(learn(Cue, 512, collector=collector, resume=True).dir)["env_steps"] == 512
    with pytest.raises(SetupError, match="replay_buffer does not apply to the chosen algo"):
        learn(Cue, run_dir="other", replay_buffer=ReplayBuffer())


def test_the_users_instance_is_left_alone_and_its_changes_are_kept():
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    env.unwrapped.read = lambda: env.unwrapped.model.opt.gravity[2]
    copy = copy_of(env).unwrapped
    env.unwrapped.model.opt.gravity[2] = -2
    assert copy.model.opt.gravity[2] == copy.read() == -1
    learn(own := Cue(), 256)
    assert not hasattr(own, "time")


@pytest.mark.slow
def test_an_instance_that_cannot_be_copied_is_used_itself():
    run = learn(env := Locked(), 512, algo="appo", settings={"eval.every_steps": 128})
    assert run.score == voltrl.evaluate(run.policy, env, 5)["return_mean"] == 4
    assert not env.closed


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "a2c_per", "es"])
def test_a_simulator_that_allows_one_instance_trains_evaluates_and_exports(algo, capsys):
    with pytest.raises(SetupError, match=r"takes one client.*env\.num_envs=1"):
        learn(OnlyOne)
    OnlyOne.made, settings = 0, {"env.num_envs": 1, "eval.every_steps": 256}
    settings |= {"replay.warmup": 8} if algo == "a2c_per" else {}
    settings |= {"algo.batch_size": 8, "algo.sigma": 0.3, "algo.lr": 0.2} if algo == "es" else {}
    run = learn(OnlyOne, 768, algo=algo, settings=settings)
    assert (run.score, OnlyOne.made, OnlyOne.busy) == (4, 1, False)
    assert {length for _, length in logged(run.dir, "train/length")} == {4}
    assert evaluate(capsys, run.dir)["return_mean"] == 4
    assert voltrl.evaluate(run, lambda: OnlyOne())["return_mean"] == 4
    if algo == "ppo":
        main(["export", "run"])
        assert summary(learn(OnlyOne, 1024, settings=settings).dir)["env_steps"] == 1024


@pytest.mark.slow
def test_one_instance_in_each_worker_is_evaluated_by_the_learner():
    assert learn(OnlyOne, 768, algo="appo", workers=2, settings={"env.num_envs": 2}).score == 4


SCRIPT = """
import gymnasium, voltrl
from lightning.pytorch import Trainer
from tiny_users import Cue

PAY = 3

class Mine(Cue):
    def answer(self, action):
        return PAY

gymnasium.register("Mine-v0", Mine)
for env in (Mine, "Mine-v0"):
    run = voltrl.train(env, "appo", 1, workers=1, settings={"rollout.steps": 4})
    print("result", run.score, run.dir.parent.name)
data = voltrl.RolloutDataModule(lambda: Mine(2), workers=1)
Trainer(callbacks=[voltrl.Budget(1)], logger=False, max_epochs=1).fit(model := voltrl.APPO(), data)
print("result", model.progress.eval_score)
"""


@pytest.mark.slow
def test_workers_get_what_a_script_without_a_guard_defines(capsys):
    Path("script.py").write_text(SCRIPT)
    results = [line.split() for line in python("script.py").stdout.splitlines() if "result" in line]
    assert [words[1] for words in results] == ["12.0", "12.0", "24.0"]
    folder = Path("lightning_logs", results[0][2], "version_0")
    assert "voltrl.evaluate" in refusal(capsys, "eval", folder)
    assert "got its env.id from a Python program" in refusal(capsys, "resume", folder)


@pytest.mark.slow
@pytest.mark.parametrize("stuck", [False, True])
def test_an_interruption_leaves_the_process_alive_and_the_run_saved(stuck, monkeypatch):
    def interrupt(trainer, model, *_):
        if model.progress.env_steps == 512:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60 * stuck)

    monkeypatch.setattr("voltrl.runs.interruption.GRACE_SECONDS", 0.5 if stuck else 10)
    handler, threads = signal.getsignal(signal.SIGINT), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        learn(Cue, callbacks=[LambdaCallback(on_train_batch_end=interrupt)])
    assert summary(Path("run"))["status"] == "interrupted"
    assert signal.getsignal(signal.SIGINT) is handler
    assert threading.active_count() <= threads + 1
    assert stuck or learn(Cue).score == 4


@pytest.mark.slow
@pytest.mark.parametrize("source", [lambda run: run, lambda run: run.policy, lambda run: run.dir])
def test_fine_tuning_starts_from_the_weights_and_takes_their_shape(source):
    first = learn(Cue, 1024, settings={"policy.hidden": [7]})
    tuned = learn(Cue(5), 256, "tuned", {"algo.lr": 0}, init_from=source(first))
    assert (tuned.score, tuned.policy.settings.hidden) == (20, [7])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options", "said"),
    [
        (3, {}, "A int is not an environment"),
        (lambda: None, {}, "A NoneType is not an environment"),
        (lambda size: Cue(), {}, "'size'.*env.kwargs.NAME"),
        ("CartPol-v1", {}, "Did you mean.*CartPole"),
        (Cue, {"algo": "poo"}, "algo=poo is unknown. Did you mean ppo"),
        (Cue, {"algo": "PPO"}, "Did you mean ppo"),
        (Cue(), {"settings": {"env.kwargs.pay": 2}}, "Give its class"),
        (Cue, {"settings": {"algo.extensions": [voltrl.Extension]}}, "does nothing"),
        (Cue, {"algo": voltrl.APPO}, "pass this as module"),
        (Cue, {"learning_rate": 1}, "Did you mean algo.lr"),
        (Cue, {"settings": {"algo.lr": -1}}, "algo.lr=-1.0 is out of range"),
        (Cue, {"settings": {"algo.lr": "fast"}}, "algo.lr cannot take fast"),
        (Cue, {"settings": {"algo.sigma": 1}}, "does not apply to the chosen algo"),
        (Cue, {"settings": {"trainer.max_epoch": 1}}, "not an argument of Lightning's Trainer"),
        (Cue, {"callbacks": [print]}, "instances of lightning.Callback"),
        (vector(4), {"settings": {"env.num_envs": 8}}, "makes 4 environments at once, not 8"),
    ],
)
def test_a_mistake_raises_the_commands_error_and_leaves_nothing(env, options, said):
    with pytest.raises(SetupError, match=said):
        voltrl.train(env, **options)
    assert list(Path().rglob("summary.json")) == []


@pytest.mark.slow
def test_a_run_is_evaluated_in_its_own_environment_unless_another_is_given():
    run = learn(Cue, 1024, settings={"env.kwargs.pay": 3})
    assert voltrl.evaluate(run, episodes=2)["return_mean"] == 12
    assert voltrl.evaluate(run.policy, Cue, 2)["return_mean"] == 12
    assert voltrl.evaluate(run.policy, lambda: Cue(), 2)["return_mean"] == 4
    with pytest.raises(SetupError, match="without the info beside it"):
        run.policy.predict(Cue().reset())


@pytest.mark.slow
def test_an_object_can_be_checked():
    assert voltrl.check(lambda: Cue(2), steps=100) == []
    assert "share state" in voltrl.check(Sharing, steps=100)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["os.mkdir#00000000", "os:mkdir#00000000", "<mkdir#00000000>"])
def test_an_objects_name_in_a_checkpoint_imports_nothing(name, capsys):
    checkpoint = read_checkpoint(learn(Cue, 1))
    checkpoint["voltrl"]["env"]["init_args"] |= {"id": name, "kwargs": {"path": "made"}}
    torch.save(checkpoint, "other.ckpt")
    assert "was an object in the Python program" in refusal(capsys, "eval", "other.ckpt")
    assert not Path("made").exists()


@pytest.mark.slow
def test_copies_of_an_instance_draw_their_own_numbers():
    class Own(Cue):
        def answer(self, action):
            return self.random.random()

    env = Own()
    env.random = np.random.default_rng(0)
    assert voltrl.evaluate(learn(env, 1), episodes=8)["return_sem"] > 0.05


@pytest.mark.slow
def test_the_time_limit_of_an_instance_can_be_raised_and_wrappers_keep_their_arguments():
    wrapper = {"path": gymnasium.wrappers.ReshapeObservation, "shape": (1, 2)}
    settings = {"env.max_episode_steps": 210, "env.wrappers": [wrapper], "eval.episodes": 1}
    assert learn(gymnasium.make("MountainCar-v0"), 1, settings=settings).score == -210


@pytest.mark.slow
def test_a_batched_torchrl_environment_need_not_have_been_started():
    def make():
        return SerialEnv(2, lambda: GymEnv("CartPole-v1"))

    for env in (make, make()):
        assert summary(learn(env, 1, None, {"eval.episodes": 2}).dir)["env_steps"] == 64


@pytest.mark.slow
def test_evaluate_takes_a_choice_and_the_runs_opponent(capsys):
    assert voltrl.evaluate(learn("cartpole", 1).policy, "cartpole", 2)["episodes"] == 2
    game = "pettingzoo.classic.tictactoe_v3"
    run = learn(game, 1, "game", {"env.rival": None})
    assert voltrl.evaluate(run.policy, game, 4) == evaluate(capsys, run.dir, "--episodes", 4)


def test_torchrls_replay_buffer_goes_to_the_datamodule_and_is_not_kept():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=8)
    settings = {"replay.warmup": 16, "rollout.steps": 16, "eval.episodes": 1, "algo.n_step": 1}
    run = voltrl.train(Cue, "dqn", 64, workers=0, settings=settings, replay_buffer=buffer)
    assert len(buffer) >= 48
    assert logged(run.dir, "updates")[-1][1] > 0
    left = weakref.ref(buffer)
    del buffer
    gc.collect()
    assert left() is None


@pytest.mark.parametrize("kind", [Cue, Swap, partial(GymEnv, "CartPole-v1")])
def test_a_function_for_a_single_instance_is_called_once(kind):
    made = []

    def make():
        made.append(kind())
        return made[-1]

    settings = {"env.single_instance": True, "env.num_envs": 1, "eval.episodes": 2}
    voltrl.train(make, algo="mappo", total_steps=256, run_dir="run", settings=settings)
    assert (len(made), summary(Path("run"))["env_steps"]) == (1, 256)
