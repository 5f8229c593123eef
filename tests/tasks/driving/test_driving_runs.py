from pathlib import Path

import numpy as np
import pytest
import torch
from harness import evaluate, fit, logged, parity_failures, shared_file, train
from tiny_scenes import car, scene, write

import voltrl
from voltrl.policies.encoders import SetEncoder
from voltrl.policies.stored import policy_weights, read_checkpoint
from voltrl.settings import DrivingSettings

pytestmark = pytest.mark.slow

SMALL = ("env=driving", "workers=0", "env.num_envs=4", "eval.episodes=2")


@pytest.mark.parametrize("name", ["nocturne_280", "gpudrive_402"])
def test_the_simulator_repeats_nocturnes_traces(name, capsys):
    trace, real = shared_file(f"driving/{name}_trace.npz"), shared_file(f"driving/{name}.json.gz")
    assert parity_failures(capsys, "driving", trace, real) == []


def test_parity_fails_on_a_trace_that_differs(capsys):
    arrays = dict(np.load(shared_file("driving/nocturne_280_trace.npz")))
    arrays["random_state"][5, 0, 0] += 0.1
    np.savez("trace.npz", **arrays)
    real = shared_file("driving/nocturne_280.json.gz")
    (failure,) = parity_failures(capsys, "driving", "trace.npz", real)
    assert failure.startswith("position")


def test_the_baseline_is_nocturnes_and_counts_vehicles_not_scenes(capsys):
    folder = shared_file("driving")
    run = train("algo=mappo", *SMALL, "total_steps=1")
    found = evaluate(capsys, run, "--episodes", 2, f"env.scenes={folder}", "env.max_vehicles=45")
    assert found["idle_goal_rate"] == pytest.approx((1 + 16) / (4 + 45))
    assert found["idle_collision_rate"] == pytest.approx(5 / (4 + 45))


def test_it_learns_to_drive_where_doing_nothing_does_badly():
    algo = {"lr": 3e-3, "epochs": 2, "gae_lambda": 0.9, "entropy_weight": 0.003}
    run = fit(DrivingSettings(num_envs=32), 60, kind="mappo", steps=20, algo=algo)
    found = run.rows[-1]
    assert found["eval/idle_goal_rate"] < 0.15
    assert found["eval/idle_collision_rate"] > 0.3
    assert found["eval/score"] == found["eval/goal_rate"] > 0.3


@pytest.mark.exhaustive
def test_sets_train_through_a_narrow_encoder_with_slots_that_are_empty():
    env = DrivingSettings(num_envs=2, max_vehicles=6, observation="sets")
    run = fit(env, 2, kind="mappo", steps=4, policy={"set_hidden": [5], "recurrent": "gru"})
    pools = run.model.policy.networks["agents"].modules()
    widths = {each.items.features for each in pools if isinstance(each, SetEncoder)}
    assert widths == {5}
    assert all(weight.isfinite().all() for weight in run.model.parameters())


def test_a_start_from_other_weights_takes_their_shapes_in_place_of_the_tuned_ones(capsys):
    shapes = ("env.observation=compact", "env.turn_head=true", "policy.hidden=[24]")
    source = train("algo=mappo", *SMALL, *shapes, "total_steps=1").rename("source")
    settings = ("algo=mappo", *SMALL, "init_from=source", "algo.lr=0")
    ours, theirs = (
        policy_weights(read_checkpoint(x)) for x in (train(*settings, "total_steps=1"), source)
    )
    layers = [name for name in theirs if "trunks" in name]
    assert layers
    assert all(ours[name].equal(theirs[name]) for name in layers)
    source.rename("moved")
    assert logged(train(*settings, "total_steps=128"), "eval/score")[-1][0] == 128
    Path("run").rename("done")
    with pytest.raises(SystemExit):
        train("algo=mappo", *SMALL, "init_from=moved", "policy.hidden=[8]")
    assert "another shape" in capsys.readouterr().err


def test_evaluation_has_its_own_scenes_wherever_it_is_run(capsys, monkeypatch):
    write(scene([car(0, 0, speed=5)]), "training/a.json")
    write(scene([car(0, y, speed=5) for y in (0, 9, 18)]), "testing.json")
    scenes = ("env.scenes=training", "env.eval_scenes=testing.json", "env.generated_share=0")
    run = train("algo=ippo", *SMALL, *scenes, "total_steps=400").absolute()
    assert logged(run, "train/vehicles")[-1][1] == 1
    assert logged(run, "eval/vehicles")[-1][1] == 3
    monkeypatch.chdir("training")
    found = evaluate(capsys, run, "--episodes", 2)
    assert (found["vehicles"], found["idle_goal_rate"]) == (3, 1)
    assert found["fde"] > found["ade"] > found["idle_fde"] == pytest.approx(0, abs=1e-6)
    for key in ("scenes", "eval_scenes"):
        assert evaluate(capsys, run, "--episodes", 1, f"env.{key}=a.json")["vehicles"] == 1


def test_nocturnes_task_trains_on_few_vehicles_of_a_scene_and_evaluates_on_all():
    write(scene([car(0, y, speed=5) for y in range(0, 45, 9)]), "a.json")
    scenes = ("env.scenes=a.json", "env.generated_share=0", "env.max_episode_steps=4")
    run = train(
        "algo=mappo", "env=nocturne", *SMALL[1:], *scenes, "env.hold_out=false", "total_steps=64"
    )
    assert logged(run, "train/vehicles")[-1][1] == 3
    assert logged(run, "eval/vehicles")[-1][1] == 5
    env = read_checkpoint(run)["voltrl"]["env"]["init_args"]
    assert (env["observation"], env["turn_head"]) == ("sets", True)


def test_a_run_on_nocturnes_summary_turns_the_head_and_reads_110_numbers():
    short = ("env.max_episode_steps=4", "env.scene_pool=4", "total_steps=64")
    run = train("algo=mappo", "env=nocturne_summary", *SMALL[1:], *short)
    assert read_checkpoint(run)["voltrl"]["env"]["init_args"]["turn_head"]
    assert voltrl.load(run).predict(np.zeros(110, np.float32))[0].shape == (3,)


def test_a_fault_in_evaluations_scenes_shows_before_training(capsys):
    with pytest.raises(SystemExit):
        train("algo=mappo", *SMALL, "env.eval_scenes=missing")
    assert "Cannot open the scenes" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize("pool", [0, 3])
def test_a_continued_run_equals_the_unbroken_one(pool):
    write(scene([car(0, y, speed=5) for y in (0, 9, 18)]), "a.json")
    settings = ("algo=rmappo", *SMALL, "env.scenes=a.json", "algo.lr_schedule=constant")
    settings += (f"env.episodes_per_scene={1 + pool}", f"env.scene_pool={pool}")
    settings += ("algo.entropy_schedule=constant", "env.eval_scenes=a.json")
    train(*settings, "total_steps=640").rename("unbroken")
    train(*settings, "total_steps=240")
    train(*settings, "total_steps=640")
    ours, theirs = (policy_weights(read_checkpoint(Path(name))) for name in ("run", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
