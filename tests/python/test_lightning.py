"""What users of Lightning expect."""

import csv
import warnings
from pathlib import Path

import pytest
import torch
from harness import learn, logged, summary
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from tiny_users import Cue, Reporting

import voltrl
from voltrl.cli import main
from voltrl.settings import EvalSettings, RolloutSettings, SetupError

pytestmark = pytest.mark.slow


def plain(*callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return Trainer(callbacks=list(callbacks), max_epochs=-1, accelerator="cpu", **quiet | options)


def data_of(env):
    return voltrl.RolloutDataModule(env, RolloutSettings(32), workers=0)


class Own(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        self.log("own/updates", float(model.progress.updates))

    def on_validation_epoch_end(self, trainer, model):
        self.log("own/evaluated", 1.0)


def test_a_loaded_algorithm_is_validated_tested_and_trained_on():
    settings = {"algo.gamma": 0.5, "policy.hidden": [9], "algo.extensions": ["voltrl.RND"]}
    run = learn(Cue, 1024, settings=settings)
    model = voltrl.APPO.load_from_checkpoint(run.dir / "checkpoints/last.ckpt")
    assert (model.algo.gamma, model.policy.settings.hidden) == (0.5, [9])
    torch.testing.assert_close(model.policy.state_dict(), run.policy.state_dict())
    assert plain().validate(model, data_of(Cue(2)))[0]["eval/score"] == 8
    assert plain().test(model, data_of(Reporting))[0]["test/info/time"] == 4
    plain(voltrl.Budget(256)).fit(model, data_of(Cue(3)))
    assert (model.progress.env_steps, model.progress.eval_score) == (256, 12)
    # RND's count of errors goes on from the first run's.
    assert model.extensions[0].groups[0].totals[0] == 1024 + 256
    with pytest.raises(SetupError, match="keep the spaces"):
        plain().validate(model, data_of("CartPole-v1"))
    with pytest.raises(SetupError, match="Load it with APPO"):
        voltrl.ES.load_from_checkpoint(run)


@pytest.mark.parametrize(
    "setting", [{"algo.extensions": ["tiny_seams.Bonus"]}, {"policy.encoder": "tiny_parts.Plain"}]
)
def test_loading_imports_the_runs_code_only_with_trust(setting):
    run = learn(Cue, 1, settings=setting)
    with pytest.raises(SetupError, match="trust=True"):
        voltrl.APPO.load_from_checkpoint(run)
    assert voltrl.APPO.load_from_checkpoint(run, trust=True).policy.predict([0.0])[0] in (0, 1)


@pytest.mark.parametrize(
    "metric", ["train/length", "eval/info/time", "learn/lr", "own/evaluated", "eval/length"]
)
def test_early_stopping_watches_any_metric(metric):
    callbacks = [Own(), EarlyStopping(metric, patience=1)]
    settings = {"eval.every_steps": 256, "algo.lr_schedule": "constant"}
    run = learn(Reporting, 5000, settings=settings, callbacks=callbacks)
    assert (summary(run.dir)["env_steps"], summary(run.dir)["status"]) == (512, "finished")


def test_a_callbacks_own_metrics_are_on_the_axis_of_steps(capsys):
    adam = {"algo.optimizer": "adam", "algo.critic_lr_factor": 1, "algo.lr_schedule": "constant"}
    run = learn(Cue, 512, settings=adam, callbacks=[Own(), LearningRateMonitor("step")])
    assert logged(run.dir, "own/updates") == [(256, 1), (512, 2)]
    assert logged(run.dir, "own/evaluated") == [(512, 1)]
    assert logged(run.dir, "lr-Adam") == [(0, 0.005), (256, 0.005)]
    # As the first release wrote such a row.
    rows = list(csv.DictReader((run.dir / "metrics.csv").read_text().splitlines()))
    with (run.dir / "metrics.csv").open("a") as file:
        csv.DictWriter(file, list(rows[0])).writerow({"own/updates": 7})
    main(["report", "run", "--metric", "own/updates"])
    (row,) = csv.DictReader(Path("report/table.csv").read_text().splitlines())
    assert (row["iqm"], row["env_steps"]) == ("7.0", "512")


def test_a_plain_trainers_bar_and_logger_count_environment_steps(capsys):
    trainer = plain(voltrl.Budget(512), Own(), logger=CSVLogger("."), log_every_n_steps=1)
    trainer.fit(voltrl.APPO(), data_of(Cue))
    assert "512/512 steps" in capsys.readouterr().err
    rows = csv.DictReader(Path(trainer.logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [row["step"] for row in rows if row["own/updates"]] == ["256", "512"]


def test_values_that_lightning_reduces_over_an_epoch_are_written_at_its_end():
    class Averaged(voltrl.APPO):
        def learn(self, batches):
            super().learn(batches)
            self.log("both", float(self.version), on_step=True, on_epoch=True, batch_size=1)
            self.log("mean", float(self.version), on_step=False, on_epoch=True, batch_size=1)
            self.log("hidden", 1.0, logger=False)

        def on_train_epoch_end(self):
            self.log("ends", float(self.current_epoch))

    data = voltrl.RolloutDataModule(
        Cue, RolloutSettings(32), EvalSettings(every_steps=512), workers=0
    )
    trainer = plain(voltrl.Budget(1024), logger=CSVLogger("."))
    trainer.fit(Averaged(), data)
    rows = list(
        csv.DictReader(Path(trainer.logger.log_dir, "metrics.csv").read_text().splitlines())
    )

    def written(name):
        return [(int(row["step"]), float(row[name])) for row in rows if row[name]]

    assert written("both_step") == [(256, 0), (512, 1), (768, 2), (1024, 3)]
    assert written("both_epoch") == written("mean") == [(512, 0.5), (1024, 2.5)]
    assert written("ends") == [(512, 0), (1024, 1)]
    assert "hidden" not in rows[0]


def test_a_spent_budget_says_so_and_a_raised_one_trains_on():
    model, data, budget = voltrl.APPO(), data_of(Cue), voltrl.Budget(256)
    trainer = plain(budget)
    trainer.fit(model, data)
    for again in (trainer, plain(voltrl.Budget(256))):
        with pytest.warns(UserWarning, match="already spent: total_steps=256"):
            again.fit(model, data)
    assert model.progress.env_steps == 256
    budget.total_steps = 768
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*already spent")
        trainer.fit(model, data)
    assert (model.progress.env_steps, model.progress.evaluated) == (768, True)
