"""Training on two ranks, under Lightning's launcher, torchrun and SLURM."""

import json
import socket
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness import TRAIN_PY, logged, python, running, steps_logged, summary, train

from voltrl.cli import main

DDP = (
    *("strategy=ddp", "devices=2", "accelerator=cpu"),
    "trainer.callbacks=[{class_path:rank_probe.SaveEachRank}]",
)
SEED_LOG = (
    *("env=gym", "env.id=tiny_envs:SeedLog-v0", "+env.kwargs.folder=.", "env.num_envs=4"),
    *("rollout.steps=16", "eval.every_steps=256", "eval.episodes=6"),
)


def assert_ranks_agree(run):
    first, second = (torch.load(run / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    return first


def seeds_given():
    return [line for file in Path().glob("*.seeds") for line in file.read_text().split()]


@pytest.mark.slow
def test_a_sweep_of_ranks_with_workers_keeps_weights_equal_and_seeds_apart():
    python(TRAIN_PY, "--multirun", "seed=0,1", *DDP, *SEED_LOG, "workers=1", "total_steps=512")
    runs = sorted(Path("lightning_logs").glob("*/*"))
    assert [run.name for run in runs] == ["version_0", "version_1"]
    for run in runs:
        weights = assert_ranks_agree(run)
        assert weights["groups.0.inputs.0.normalizer.samples"] == summary(run)["env_steps"] == 512
        assert [steps for steps, _ in logged(run, "updates")] == [128, 256, 384, 512]
        main(["eval", str(run), "--episodes", "4"])
    # For each seed: two ranks, each with 1 probe, 4 to train and 3 to validate; then 4 to test.
    # Its two surveys share 4 more.
    assert Counter(Counter(seeds_given()).values()) == {1: 2 * (2 * (1 + 4 + 3) + 4), 2: 2 * 4}


@pytest.mark.slow
def test_ranks_continue_a_run_with_new_seeds_and_their_own_buffers():
    replay = ("algo=a2c_per", "workers=0", "replay.warmup=8", "replay.batch_size=8")
    python(TRAIN_PY, *DDP, *SEED_LOG, *replay, "precision=bf16-mixed", "total_steps=256")
    (run,) = Path("lightning_logs").glob("*/*")
    python("-m", "voltrl", "resume", run, "total_steps=512", "--trust")
    assert [*Path("lightning_logs").glob("*/*")] == [run]
    assert_ranks_agree(run)
    assert [steps for steps, _ in logged(run, "eval/score")] == [256, 512]
    # The three surveys share 4 seeds, and all others are new.
    assert Counter(Counter(seeds_given()).values()) == {1: 2 * 2 * (1 + 4 + 3), 3: 4}
    files = sorted(run.glob("checkpoints/replay*"))
    assert [file.name for file in files] == ["replay-512-rank0.pt", "replay-512-rank1.pt"]
    first, second = (torch.load(file)["buffers"]["agents"]["rows"]["observation"] for file in files)
    # In each command, each of a rank's 4 environments finishes 6 episodes of 5 steps.
    assert len(first) == len(second) == 2 * 4 * 6
    assert not torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Chaos", "Relay"])
def test_ranks_with_unequal_or_no_decisions_stay_in_step(game):
    model = {"algo": {"minibatch_size": 1, "epochs": 1}, "policy": {"recurrent": "gru"}}
    data = {
        "env": {"class_path": f"tiny_games.{game}Settings", "init_args": {"num_envs": 1}},
        "rollout": {"steps": 1},
    }
    config = {
        "run_dir": "run",
        "total_steps": 40,
        "model": {"class_path": "voltrl.APPO", "init_args": model},
        "data": {"class_path": "voltrl.RolloutDataModule", "init_args": {**data, "workers": 0}},
        "trainer": {"devices": 2, "accelerator": "cpu", "callbacks": ["rank_probe.SaveEachRank"]},
    }
    Path("config.yaml").write_text(json.dumps(config))
    python("-m", "voltrl", "fit", "--config", "config.yaml")
    weights = assert_ranks_agree(Path("run"))
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert len(logged(Path("run"), "learn/grad_norm")) >= 6


@pytest.mark.exhaustive
def test_ranks_share_a_population_and_take_the_same_steps():
    search = ("algo=es", "workers=0", "algo.batch_size=6", "algo.synchronous=true")
    search += ("algo.archive_size=3", "algo.omega_min=0.5", "algo.evaluation_share=0")
    # Fresh, so that one test's ranks start just as a user's do, with hashes of their own.
    python(TRAIN_PY, *DDP, *SEED_LOG, *search, "run_dir=run", "total_steps=150", fresh=True)
    assert_ranks_agree(Path("run"))
    # Each generation is six episodes of five steps, four on one rank and two on the other.
    assert [steps for steps, _ in logged(Path("run"), "updates")] == [30, 60, 90, 120, 150]
    assert logged(Path("run"), "es/step_length")[-1][1] > 0


@pytest.mark.slow
def test_two_nodes_under_torchrun_continue_a_run_of_one_rank_and_hand_it_back():
    replay = (*SEED_LOG, "algo=a2c_per", "workers=0", "replay.warmup=8", "replay.batch_size=8")
    run = train(*replay, "total_steps=256")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ("-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1")
    launcher += (f"--master-port={port}", "--local-addr=127.0.0.1")
    job = (TRAIN_PY, *replay, *DDP, "devices=1", "num_nodes=2", "run_dir=run", "total_steps=512")
    job += ("registry.name=shared",)
    with (
        running(*launcher, "--node-rank=0", *job, GLOO_SOCKET_IFNAME="lo") as first,
        running(*launcher, "--node-rank=1", *job, GLOO_SOCKET_IFNAME="lo") as second,
    ):
        assert (first.wait(200), second.wait(60)) == (0, 0), Path("output").read_text()
    assert_ranks_agree(run)
    assert "new episodes, since the number of ranks has changed" in Path("output").read_text()
    assert [version.name for version in Path("model_registry/shared").iterdir()] == ["1"]

    train(*replay, "total_steps=576")
    assert steps_logged(run) == [64, 128, 192, 256, 384, 512, 576]
    # Each environment finishes 12 episodes of 5 steps, then 6 on either rank, and then 3.
    sizes = dict(logged(run, "replay/sequences"))
    assert [sizes[steps] for steps in (256, 512, 576)] == [48, 24 + 24, 96 + 12]


@pytest.mark.exhaustive
def test_ranks_that_slurm_starts_share_one_new_folder():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    job |= {"SLURM_NODEID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    words = (TRAIN_PY, *SEED_LOG, *DDP, "algo=a2c_per", "workers=0", "total_steps=128")
    # The second is fresh, since Lightning reads a process's rank as it is imported.
    with (
        running(*words, **job, SLURM_PROCID="1", SLURM_LOCALID="1", fresh=True) as second,
        running(*words, **job, SLURM_PROCID="0", SLURM_LOCALID="0") as first,
    ):
        assert (first.wait(200), second.wait(60)) == (0, 0), Path("output").read_text()
    (run,) = Path("lightning_logs").glob("*/*")
    files = sorted(file.name for file in run.glob("checkpoints/replay*"))
    assert (run.name, files) == ("version_0", ["replay-128-rank0.pt", "replay-128-rank1.pt"])


@pytest.mark.parametrize(("status", "requeued"), [(138, True), (143, False), (0, False)])
def test_the_slurm_script_requeues_only_after_the_warning_signal(status, requeued):
    for name, body in {"srun": f'echo "$@"; exit {status}', "scontrol": 'echo "$@"'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    job = {"SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "4", "SLURM_JOB_ID": "7", "PATH": "."}
    script = TRAIN_PY.parent / "scripts" / "slurm.sh"
    done = subprocess.run([script, "env=pong"], env=job, capture_output=True, text=True)
    said = ["voltrl train strategy=ddp num_nodes=2 devices=4 env=pong", *["requeue 7"] * requeued]
    assert (done.returncode, done.stdout.splitlines()) == (status, said)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["appo", "a2c_per", "bc"])
def test_ranks_train_two_extensions_alike(algo):
    own = {"a2c_per": ("replay.warmup=8", "replay.batch_size=8"), "bc": ("teacher=random",)}
    # Cloning has no use for RND's rewards.
    first = "tiny_seams.PredictAction" if algo == "bc" else "{path:voltrl.RND,lr:0.004}"
    extensions = f"algo.extensions=[{first},tiny_seams.PredictAction]"
    settings = (f"algo={algo}", extensions, *own.get(algo, ()), "workers=0", "total_steps=512")
    python(TRAIN_PY, *DDP, *SEED_LOG, *settings, "run_dir=run")
    first, second = (torch.load(f"run/module{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    if algo == "bc":
        assert {key.split(".")[1] for key in first if key.startswith("extensions.")} == {"0", "1"}
        return
    # Replay has not yet been given the 4 steps of each environment's unfinished episode.
    assert first["extensions.0.groups.0.totals"][0] == (480 if algo == "a2c_per" else 512)
    losses = [loss for _, loss in logged(Path("run"), "learn/rnd_loss")]
    assert losses[-1] < losses[0]
