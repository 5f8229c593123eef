"""`set_attr` and `call`."""

from fractions import Fraction
from pathlib import Path

import gymnasium
import pytest
from harness import learn, logged
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from tiny_users import Levels, OnlyOne, SavedLevels
from torchrl.envs import GymWrapper

from voltrl import A2C, Budget, RolloutDataModule
from voltrl.settings import EvalSettings, RolloutSettings, SetupError

slow = pytest.mark.slow
# An episode's return is four times its level, and each rollout has whole episodes.
EACH_ROLLOUT = {"eval.every_steps": 256, "rollout.max_lag": 0, "env.max_episode_steps": 9}


def after(steps, act):
    def hook(trainer, model, *_):
        if model.progress.env_steps == steps:
            act(trainer.datamodule)

    return LambdaCallback(on_train_batch_end=hook)


def trusting():
    return LambdaCallback(
        setup=lambda trainer, *_, **__: setattr(trainer.datamodule, "trust", True)
    )


def levels(run, stage="train"):
    return [total / 4 for _, total in logged(run.dir, f"{stage}/return")]


@slow
@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (lambda: Levels, 0),
        (lambda: Levels, 2),
        (lambda: gymnasium.vector.SyncVectorEnv([Levels] * 8), 0),
        pytest.param(
            lambda: lambda num_envs: gymnasium.vector.AsyncVectorEnv([Levels] * num_envs),
            0,
            marks=pytest.mark.exhaustive,
        ),
        (lambda: lambda: GymWrapper(Levels(), categorical_action_encoding=True), 0),
    ],
    ids=["here", "workers", "sync", "async", "torchrl"],
)
def test_they_reach_training_by_the_next_rollout_and_evaluation_only_if_asked(make, workers):
    callbacks = [
        after(256, lambda data: data.set_attr("level", 3)),
        after(512, lambda data: data.call("promote", by=2, evaluation=True)),
    ]
    run = learn(make(), 768, settings=EACH_ROLLOUT, callbacks=callbacks, workers=workers)
    assert (levels(run), levels(run, "eval")) == ([0, 3, 5], [0, 2, 2])


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_set_at_the_start_holds_for_the_first_episodes(workers):
    start = LambdaCallback(on_train_start=lambda trainer, _: trainer.datamodule.call("promote"))
    run = learn(Levels, 32, settings={"rollout.steps": 4}, callbacks=[start], workers=workers)
    assert logged(run.dir, "train/info/began_at") == [(32, 1)]


@slow
def test_a_new_worker_repeats_each_call_once(caplog):
    def promote_and_crash(data):
        data.call("promote")
        Path("accident").touch()

    callbacks = [after(256, lambda data: data.call("promote")), after(512, promote_and_crash)]
    run = learn(Levels, 1024, settings={"rollout.max_lag": 0}, callbacks=callbacks, workers=2)
    assert "It is replaced" in caplog.text
    assert levels(run) == [0, 1, 2, 2]


@slow
@pytest.mark.parametrize(("env", "workers"), [(Levels, 0), (SavedLevels, 0), (Levels, 1)])
def test_a_continued_run_has_them(env, workers):
    def both(data):
        data.set_attr("level", 2, evaluation=True)
        data.call("promote")

    learn(env, 256, settings=EACH_ROLLOUT, callbacks=[after(256, both)], workers=workers)
    run = learn(env, 512, settings=EACH_ROLLOUT, workers=workers, trust=True)
    assert (levels(run), levels(run, "eval")) == ([0, 3], [2, 2])


@slow
def test_in_a_single_instance_an_attribute_is_put_back_for_evaluation():
    settings = {"env.num_envs": 1, "rollout.steps": 256, "eval.every_steps": 256}
    raised = after(256, lambda data: data.set_attr("level", 10))
    run = learn(OnlyOne, 768, settings=settings, callbacks=[raised])
    assert ([x // 10 for x in levels(run)], max(levels(run, "eval")) <= 1) == ([0, 1, 1], True)


@slow
def test_in_a_single_instance_a_call_cannot_leave_evaluation_alone():
    promote = after(32, lambda data: data.call("promote"))
    with pytest.raises(SetupError, match=r"calling promote would change it too.*evaluation=True"):
        learn(OnlyOne, 64, settings={"env.num_envs": 1}, callbacks=[promote])


@slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_misspelt_name_is_refused(workers):
    with pytest.raises(SetupError, match=r"Levels has no attribute levle\. Did you mean level"):
        learn(Levels, callbacks=[after(256, lambda x: x.set_attr("levle", 1))], workers=workers)


def fit(env, steps, *callbacks, start=None):
    """Rollouts of 32 steps, and an evaluation after every second one."""
    data = RolloutDataModule(
        env, RolloutSettings(steps=4), EvalSettings(episodes=1, every_steps=64), workers=0
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(callbacks=[Budget(total_steps=steps), *callbacks], max_epochs=-1, **quiet)
    trainer.fit(A2C(), data, ckpt_path=start)
    return trainer.callback_metrics["eval/return"].item() / 4


def test_evaluation_gets_what_came_between_its_last_episodes_and_the_checkpoint():
    def promote_and_save(data):
        data.set_attr("level", 7, evaluation=True)
        data.call("promote", evaluation=True)
        data.trainer.save_checkpoint("between.ckpt")

    first = after(32, lambda data: data.call("promote", evaluation=True))
    assert fit(SavedLevels, 192, first, after(96, promote_and_save)) == 8
    assert fit(SavedLevels, 192, trusting(), start="between.ckpt") == 8
    with pytest.raises(SetupError, match=r"calls the environment's method promote.*--trust"):
        fit(SavedLevels, 192, start="between.ckpt")


def test_a_run_continues_only_if_an_object_is_given_again():
    def give_and_save(data):
        data.set_attr("level", Fraction(3), evaluation=True)
        data.trainer.save_checkpoint("given.ckpt")

    assert fit(Levels, 128, after(32, give_and_save)) == 3
    with pytest.raises(SetupError, match=r"set_attr\('level', \.\.\., evaluation=True\)"):
        fit(Levels, 128, start="given.ckpt")

    def give(trainer, *_, **__):
        trainer.datamodule.set_attr("level", Fraction(5), evaluation=True)

    for hook in ("setup", "on_fit_start", "on_train_start"):
        assert fit(Levels, 128, LambdaCallback(**{hook: give}), start="given.ckpt") == 5
