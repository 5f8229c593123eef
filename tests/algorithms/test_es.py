from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from harness import fit, tiny
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from tiny_games import ChaosSettings, RelaySettings
from torch.overrides import TorchFunctionMode

import voltrl
from voltrl.algorithms.es.collector import EpisodeResult
from voltrl.algorithms.es.data import ResultQueue
from voltrl.algorithms.es.variants import actor_weights, as_vector, noise
from voltrl.settings import (
    ARSSettings,
    BridgeSettings,
    DFDSettings,
    EvalSettings,
    MazeSettings,
    OpenAIESSettings,
    SetupError,
    WorkerSettings,
)

LINEAR = {"hidden": [], "normalize_vectors": False}
SLOPE = 5 * torch.tensor([0, 0, 0, 0, 0, 0, 3.0, -4, 0])
"""Of the return on `Slope`, by the log deviations, weights and biases of a linear policy."""


class Versions(Callback, dict):
    def __init__(self):
        self.statistics = {}

    def on_train_batch_start(self, trainer, pl_module, *_):
        moments = [b for name, b in pl_module.policy.named_buffers() if "inputs.0.norm" in name][:3]
        self.statistics.setdefault(pl_module.version, [float(b.sum()) for b in moments])
        self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer, pl_module):
        self[pl_module.version] = as_vector(actor_weights(pl_module.policy).values())


def search(env, rollouts, steps=5, policy=LINEAR, callbacks=(), workers=0, resume=None, **algo):
    versions = Versions()
    options = {"algo": algo, "policy": policy, "workers": workers, "resume": resume}
    run = fit(env, rollouts, kind="es", steps=steps, callbacks=[versions, *callbacks], **options)
    reports = [report for reports in run.rollouts for report in reports.of_all_ranks]
    run.results = [result for report in reports for result in report.results]
    run.statistics = versions.statistics
    run.versions, run.moved = versions, versions[max(versions)] - versions[min(versions)]
    return run


@pytest.mark.slow
def test_late_results_from_workers_are_of_the_weights_that_the_learner_rebuilds():
    run = search(tiny("Slope"), 40, steps=3, workers=2, batch_size=16, evaluation_share=0.1)
    assert {result.sign for result in run.results} == {-1, 0, 1}
    for result in run.results:
        played = run.versions[result.version] + result.sign * 0.02 * noise(result.seed, 9)
        assert result.reward == pytest.approx(float(played @ SLOPE), abs=1e-4)
    assert fmean(run.column("es/delayed_share")) > 0.5
    assert torch.cosine_similarity(run.moved, SLOPE, 0) > 0.8
    assert run.column("es/step_length")[0] == pytest.approx(0.23 * 0.01 * 3, rel=0.1)


@pytest.mark.exhaustive
def test_a_slow_worker_holds_up_no_other():
    Path("slow").touch()
    run = search(tiny("SlowSlope"), 40, workers=2, batch_size=16)
    reports = [report for batch in run.rollouts for report in batch.of_all_ranks]
    slow = [report for report in reports if report.seconds >= 5 * 4 * 0.05]
    assert not Path("slow").exists()
    assert len(slow) < len(reports) / 4
    assert torch.cosine_similarity(run.moved, SLOPE, 0) > 0.8


@pytest.mark.slow
def test_a_free_worker_that_hangs_is_replaced(caplog):
    Path("accident").touch()
    stop = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(
            trainer, "should_stop", "replaced" in caplog.text
        )
    )
    data = {"worker": WorkerSettings(timeout=2), "eval": EvalSettings(every_steps=10**9)}
    quiet = {"logger": False, "limit_val_batches": 0, "enable_checkpointing": False}
    trainer = Trainer(accelerator="cpu", callbacks=[stop], max_time={"minutes": 1}, **quiet)
    env = tiny("Accident", how="hang")
    with caplog.at_level("WARNING"):
        trainer.fit(voltrl.ES(), voltrl.PopulationDataModule(env, workers=2, **data))
    assert "gave no answer within worker.timeout=2" in caplog.text


@pytest.mark.parametrize("sampled", [False, True])
def test_the_original_recipe_is_unpaired_and_samples_in_its_evaluations_too(sampled):
    algo = asdict(DFDSettings(evaluation_share=0.5, sample_evaluations=sampled, lr=0))
    results = search(tiny("Slope"), 4, **algo).results
    assert {result.sign for result in results} == {0, 1}
    assert (len({result.reward for result in results if not result.sign}) > 1) == sampled


@pytest.mark.parametrize(
    ("estimator", "step"), [("delayed", [-1 / 3, 1 / 3, 1 / 3, -1]), ("plain", [0, 0, 1, -1])]
)
def test_a_late_result_counts_by_its_offset_from_the_present_weights(estimator, step, monkeypatch):
    # Seed n's noise is 1 on weight n. Each batch has a good probe and a bad one, worth 1 and -1.
    monkeypatch.setattr("voltrl.algorithms.es.es.noise", lambda seed, size: torch.eye(size)[seed])

    def give_results(trainer, module, reports, number):
        good = EpisodeResult((0, 0), 2 * number, sign=1, version=0, reward=1, length=5, entropy=0)
        bad = good._replace(seed=good.seed + 1, version=number, reward=0)
        reports.queue = ResultQueue()
        reports.queue.add([good, bad], horizon=(1, 0))

    algo = {"sigma": 1, "batch_size": 2, "mirrored": False, "optimizer": "torch.optim.SGD", "lr": 2}
    giving = LambdaCallback(on_train_batch_start=give_results)
    weights = search(tiny("Slope"), 2, callbacks=[giving], estimator=estimator, **algo).versions
    assert (weights[1] - weights[0])[:4].tolist() == pytest.approx([1, -1, 0, 0], abs=1e-6)
    # The second good probe was played at (0, 0, 1, 0) from version 0. That is (-1, 1, 1, 0) from
    # version 1, and its squared length is 3. The second bad one is fresh, at (0, 0, 0, 1).
    assert (weights[2] - weights[1])[:4].tolist() == pytest.approx(step, abs=1e-6)


@pytest.mark.slow
def test_long_episodes_are_used_as_often_as_short_ones_even_when_many_are_dropped():
    run = search(tiny("ShortOrLong", 16), 150, steps=4, batch_size=4, max_delay=3, mirrored=False)
    assert run.column("es/dropped")[-1] > 200
    assert max(run.column("es/age_max")) == 3
    assert fmean(run.column("es/probe_return")) == pytest.approx(1000, abs=100)


@pytest.mark.parametrize("probes_at_once", [0, 3, 100])
def test_ars_takes_the_step_of_its_paper(probes_at_once, monkeypatch):
    monkeypatch.setattr("voltrl.algorithms.es.es._WEIGHTS_AT_ONCE", 9 * probes_at_once)
    run = search(tiny("Slope", 16), 1, **asdict(ARSSettings()))
    returns = {(result.seed, result.sign): result.reward for result in run.results}
    seeds = sorted({seed for seed, _ in returns}, key=lambda s: -max(returns[s, 1], returns[s, -1]))
    kept = torch.tensor([[returns[seed, 1], returns[seed, -1]] for seed in seeds[:4]])
    total = (kept[:, 0] - kept[:, 1]) @ torch.stack([noise(seed, 9) for seed in seeds[:4]])
    torch.testing.assert_close(run.moved, 0.01 / (4 * kept.std(correction=0)) * total)


@pytest.mark.slow
@pytest.mark.parametrize("algo", [{}, {"estimator": "plain"}, {"archive_size": 2}])
def test_an_update_never_holds_the_weights_of_all_its_probes(algo):
    class Sizes(TorchFunctionMode):
        largest = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor):
                self.largest = max(self.largest, made.numel())
            return made

    sizes = Sizes()
    learning = LambdaCallback(
        on_train_batch_start=lambda *_: sizes.__enter__(),
        on_train_batch_end=lambda *_: sizes.__exit__(None, None, None),
    )
    run = search(tiny("Wide"), 12, policy={}, callbacks=[learning], novelty_states=2, **algo)
    assert run.moved.any()
    assert 1 <= sizes.largest / len(run.moved) < 10


def test_whole_generations_play_no_more_than_they_use_and_count_only_that():
    algo = asdict(OpenAIESSettings(batch_size=6))
    run = search(tiny("ShortOrLong", 4), 40, steps=4, policy={"hidden": []}, **algo)
    updates = run.column("updates")[-1]
    used = [result for result in run.results if result.version < updates]
    assert len(used) == 6 * updates > 12
    assert set(run.column("es/age_max") + run.column("es/dropped")) == {0}
    assert run.column("env_steps")[updates - 1] == sum(result.length for result in used)


def test_merged_statistics_are_those_of_all_the_steps_that_were_played():
    algo = {"synchronous": True, "batch_size": 6, "evaluation_share": 0}
    run = search(tiny("ShortOrLong", 4), 30, steps=3, policy={}, **algo)
    # It shows the number of the step. The latest generation may still be at play.
    whole = [result.length for result in run.results if result.version < 3]
    pooled = np.hstack([np.arange(length) for length in whole])
    found = run.statistics[3]
    assert found == pytest.approx([len(pooled), pooled.mean(), pooled.var()])


@pytest.mark.parametrize("shaping", ["standardize", "rank"])
def test_equal_returns_give_no_update(shaping, caplog):
    run = search(tiny("Stayer"), 12, batch_size=4, alive_bonus=1, sigma=1, shaping=shaping)
    assert caplog.text.count("scored alike") == 1
    assert not run.moved.any()
    assert run.column("es/skipped")[-1] == run.column("updates")[-1] > 3
    assert min(run.column("train/return")) > 1


@pytest.mark.parametrize("weight", [0, 100])
def test_entropy_is_in_the_objective(weight):
    algo = {"batch_size": 8, "sample_actions": True, "evaluation_share": 0}
    run = search(
        tiny("Slope"), 10, policy=LINEAR | {"initial_std": 1e-3}, entropy_weight=weight, **algo
    )
    assert (run.moved[:3].sum() > run.moved @ SLOPE / 25) == bool(weight)


def test_novelty_alone_leads_away_from_the_archive():
    algo = {"batch_size": 8, "archive_size": 50, "novelty_states": 2, "evaluation_share": 0}
    run = search(tiny("Slope"), 30, omega_min=1, mirrored=False, **algo)
    assert run.column("es/archive_size")[-1] == 31
    assert min(run.column("es/novelty")[2:]) > 0
    # In the three weights that affect play, a random walk would get about 3 steps away.
    assert run.moved[6:].norm() > 6 * run.column("es/step_length")[-1]


@pytest.mark.slow
def test_it_learns_with_memory_and_with_groups_that_take_turns():
    algo = {"sigma": 0.3, "lr": 0.1, "batch_size": 64}
    memory = {"recurrent": "lstm", "hidden": [8], "memory_size": 8}
    assert search(tiny("Recall", 64), 25, steps=6, policy=memory, **algo).score == 1
    assert search(RelaySettings(num_envs=64), 10, steps=6, **algo).score == 1


@pytest.mark.slow
@pytest.mark.parametrize("synchronous", [False, True])
def test_a_continued_run_equals_the_unbroken_one(synchronous):
    env = MazeSettings(max_episode_steps=7)
    options = {"archive_size": 3, "evaluation_share": 0.3, "batch_size": 4, "novelty_states": 4}
    options |= {"sample_actions": True, "synchronous": synchronous, "reference_states": 8}
    options |= {"policy": {"recurrent": "gru", "batch_norm": True, "hidden": [4]}, "sigma": 0.3}
    saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("half.ckpt"))
    assert search(env, 6, callbacks=[saving], **options).moved.any()
    runs = [search(env, 10, resume=start, **options) for start in ("half.ckpt", None)]
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), rtol=0, atol=0)
    assert runs[0].model.omega == runs[1].model.omega


def test_agents_may_come_and_go():
    algo = {"batch_size": 4, "archive_size": 2, "novelty_states": 3, "evaluation_share": 0.3}
    assert search(ChaosSettings(), 10, policy={"recurrent": "gru"}, **algo).column("updates")


@pytest.mark.parametrize(
    ("env", "options", "advice"),
    [
        (BridgeSettings(num_envs=2), {}, r"env.opponents=\[random\]"),
        (tiny("Slope"), {"algo": {"batch_size": 5}}, "Make it even"),
        (tiny("Slope"), {"algo": {"optimizer": "adam"}}, "Cannot import adam"),
        (tiny("Slope"), {"algo": {"optimizer_kwargs": {"beta": 1}}}, "algo.optimizer_kwargs"),
        (tiny("Slope"), {"algo": {"optimizer": "torch.optim.LBFGS"}}, "Use torch.optim.Adam"),
        (tiny("Slope"), {"algo": {"entropy_weight": 1}}, "sample_actions=true"),
        (tiny("Slope"), {"precision": "bf16-mixed"}, "precision=32-true"),
        (
            tiny("Slope"),
            {"kind": "appo", "policy": {"batch_norm": True}},
            "needs a reference batch",
        ),
    ],
)
def test_what_cannot_work_is_refused(env, options, advice):
    with pytest.raises(SetupError, match=advice):
        fit(env, 1, **{"kind": "es", **options})
