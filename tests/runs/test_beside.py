"""Evaluating beside training. A `Dial`'s score shows which weights were played."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from harness import logged, summary
from lightning.pytorch import Callback
from tiny_scores import SEEN

import voltrl
from voltrl.data.env import EnvDataModule
from voltrl.settings import GymSettings, SetupError

ROLLOUT, EPOCH = 32, 128
SETTINGS = {
    "rollout.steps": 8,
    "algo.lr": 0.0005,
    "algo.epochs": 1,
    "eval.every_steps": EPOCH,
    "eval.episodes": 2,
    "eval.confirm_episodes": 2,
    "eval.beside_training": True,
    "checkpoint.numbered_every_steps": ROLLOUT,
    "checkpoint.keep_best": 2,
}


def train(epochs=4, folder="run", env=(), settings=(), **options):
    dial = GymSettings("tiny_scores:Dial", 4, kwargs=dict(env))
    settings = SETTINGS | dict(settings)
    voltrl.train(
        dial, "ppo", total_steps=epochs * EPOCH, run_dir=folder, settings=settings, **options
    )
    return Path(folder)


def played_by(checkpoint):
    return pytest.approx(float(voltrl.load(checkpoint).predict(SEEN)[0][0]), abs=1e-6)


class At(Callback):
    def __init__(self, steps, act):
        self.steps, self.act = steps, act

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.env_steps == self.steps:
            self.act(module)


def test_training_goes_on_and_each_score_belongs_to_the_weights_that_played():
    gate = Path("gate").absolute()
    # No evaluation can end until training has taken two more rollouts.
    opening = At(EPOCH + 2 * ROLLOUT, lambda _: gate.touch())
    run = train(env={"gate": str(gate)}, callbacks=[opening])
    scores = logged(run, "eval/score")
    assert [steps for steps, _ in scores] == [EPOCH, 2 * EPOCH, 3 * EPOCH, 4 * EPOCH]
    assert len({score for _, score in scores}) == 4
    for steps, score in scores:
        assert score == played_by(run / "checkpoints" / f"step-{steps}.ckpt")
    assert summary(run)["eval_score"] == scores[-1][1]
    assert not multiprocessing.active_children()

    in_turn = train(folder="in-turn", settings={"eval.beside_training": False})
    assert dict(logged(in_turn, "eval/score")) == pytest.approx(dict(scores))
    assert logged(in_turn, "learn/policy_loss") == logged(run, "learn/policy_loss")
    names = [sorted(x.name for x in (each / "checkpoints").iterdir()) for each in (run, in_turn)]
    assert names[0] == names[1]


def test_a_best_checkpoint_holds_the_weights_that_played_though_later_ones_are_worse():
    @torch.no_grad()
    def spoil(module):
        for name, weight in module.policy.named_parameters():
            if name.endswith("bias") and "value" not in name and weight.numel() == 1:
                weight -= 0.5

    run = train(epochs=5, callbacks=[At(3 * EPOCH + ROLLOUT, spoil)])
    scores = dict(logged(run, "eval/score"))
    assert scores[4 * EPOCH] < scores[EPOCH]
    best = sorted(run.glob("checkpoints/best-*"))
    assert [int(path.name.split("-")[1]) for path in best] == [2 * EPOCH, 3 * EPOCH]
    assert scores[3 * EPOCH] == played_by(best[1])
    stored = torch.load(best[1])["voltrl"]["progress"]
    assert (stored["eval_score"], stored["env_steps"]) == (scores[3 * EPOCH], 3 * EPOCH)


def test_only_the_present_weights_can_stop_the_run():
    run = train(epochs=50, settings={"stop_at_score": 0.001})
    ended = summary(run)
    assert ended["stopped_by"] == "stop_at_score"
    assert EPOCH < ended["env_steps"] <= 2 * EPOCH
    assert ended["eval_score"] == played_by(run / "checkpoints" / "last.ckpt")


def test_a_run_goes_on_if_the_present_weights_fall_short():
    @torch.no_grad()
    def spoil(module):
        for name, weight in module.policy.named_parameters():
            if name.endswith("bias") and weight.numel() == 1:
                weight -= 0.5

    callbacks = [At(EPOCH + ROLLOUT, spoil)]
    run = train(epochs=3, settings={"stop_at_score": 0.001}, callbacks=callbacks)
    scores = logged(run, "eval/score")
    assert scores[0][1] > 0.001 > scores[1][1]
    assert summary(run)["stopped_by"] == "total_steps"
    assert [steps for steps, _ in scores[-2:]] == [2 * EPOCH, 3 * EPOCH]


def test_a_run_that_a_later_callback_stops_ends_on_the_score_of_its_last_weights():
    gate = Path("gate").absolute()

    def stop(module):
        gate.touch()
        module.trainer.should_stop = True

    class Late(At):
        """Takes its place after the callback that evaluates."""

        def on_fit_start(self, trainer, module):
            trainer.callbacks = sorted(trainer.callbacks, key=lambda each: each is self)

    run = train(env={"gate": str(gate)}, callbacks=[Late(EPOCH + 2 * ROLLOUT, stop)])
    assert [steps for steps, _ in logged(run, "eval/score")] == [EPOCH, EPOCH + 2 * ROLLOUT]
    assert summary(run)["eval_env_steps"] == EPOCH + 2 * ROLLOUT
    assert summary(run)["eval_score"] == played_by(run / "checkpoints" / "last.ckpt")


def test_a_run_continues_from_the_save_before_an_evaluation_in_turn():
    class Failing(Callback):
        def on_validation_batch_start(self, *_):
            if not Path("failed").exists():
                Path("failed").touch()
                raise KeyError

        def on_train_batch_start(self, trainer, module, *_):
            if module.progress.env_steps == EPOCH:
                module.env_data._evaluating.results()

    options = {"epochs": 50, "settings": {"stop_at_score": 0.001}, "callbacks": [Failing()]}
    with pytest.raises(KeyError):
        train(**options)
    ended = summary(train(**options, resume=True))
    assert ended["stopped_by"] == "stop_at_score"
    assert EPOCH + ROLLOUT == ended["eval_env_steps"] <= ended["env_steps"] <= EPOCH + 2 * ROLLOUT


def test_a_lost_worker_is_replaced_and_an_interrupted_run_continues():
    (fuse := Path("fuse").absolute()).touch()

    def fail(_):
        raise KeyError

    env, failing = {"fuse": str(fuse)}, At(2 * EPOCH + ROLLOUT, fail)
    with pytest.raises(KeyError):
        train(env=env, callbacks=[failing])
    assert not fuse.exists() and not multiprocessing.active_children()
    assert not list(Path("run/checkpoints").glob(".*"))
    failing.steps = None
    run = train(env=env, callbacks=[failing], resume=True)
    assert {EPOCH, 3 * EPOCH, 4 * EPOCH} <= dict(logged(run, "eval/score")).keys()


@pytest.mark.parametrize(
    ("workers", "cores", "callbacks", "beside"),
    [(1, 2, [], True), (0, 2, [], False), (1, 1, [], False), (1, 2, [Callback()], False)],
)
def test_auto_needs_a_spare_core_and_no_callback(workers, cores, callbacks, beside, monkeypatch):
    monkeypatch.setattr(EnvDataModule, "cores", cores)
    settings = {"eval.beside_training": "auto", "workers": workers}
    run = train(epochs=2, settings=settings, callbacks=callbacks)
    steps = [steps for steps, _ in logged(run, "env_steps")]
    assert (steps != sorted(steps)) == beside


def test_a_single_instance_is_refused():
    with pytest.raises(SetupError, match="single instance"):
        train(settings={"env.single_instance": True})
