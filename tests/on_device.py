"""The bodies of `test_device.py`'s tests, each of which needs a process of its own.

python on_device.py NAME ARGUMENT...
"""

import csv
import io
import json
import math
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import second_device
import torch
from lightning.pytorch import LightningModule

from voltrl.cli import main
from voltrl.learning import fusing, kernels
from voltrl.policies import numpy_acting
from voltrl.policies.stored import read_checkpoint

STEPS, ENVS = 8, 8
ROLLOUT = STEPS * ENVS
BRIEF = f"rollout.steps={STEPS} env.num_envs={ENVS} policy.hidden=[8] eval.episodes=8 tuned=none "
BRIEF += "trainer.enable_progress_bar=false checkpoint.keep_best=0 workers=0 "
BRIEF += "policy.memory_size=8"
POINTING = "env=gym env.id=tiny_tensors:Pointing env.device=learner"
REPLAY = "replay.warmup=32 replay.batch_size=8 replay.updates_per_step=0.1"
ALGOS = {
    "appo": "algo=appo algo.epochs=2 algo.minibatch_size=32 algo.sil_weight=0.1",
    "mappo": "algo=mappo algo.epochs=1 algo.minibatch_size=32 policy.recurrent=gru",
    "a2c": "algo=a2c env.kwargs.discrete=true env.kwargs.masked=true",
    "a2c_per": "algo=a2c_per replay.warmup=8 replay.batch_size=16 replay.sequence_length=4",
    "sac": f"algo=sac {REPLAY}",
    "dqn": f"algo=dqn replay.alpha=0.5 {REPLAY} env.kwargs.discrete=true",
    "bc": "algo=bc teacher=random algo.minibatch_size=32",
    "es": "algo=es algo.batch_size=4",
}
phases = []


def train(folder, settings, rollouts=3, accelerator="sim"):
    """Run `voltrl train`, and return its output. Of two settings with one key, the later wins."""
    words = f"{BRIEF} total_steps={rollouts * ROLLOUT} accelerator={accelerator} {settings}".split()
    phases.clear()
    with redirect_stdout(printed := io.StringIO()):
        main(["train", f"run_dir={folder}", *{w.partition("=")[0]: w for w in words}.values()])
    return printed.getvalue()


def phases_of(name):
    found = [phase for phase in phases if phase.name == name]
    assert found
    return found


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def logged(folder, name):
    """One column of `metrics.csv`. `harness` has this too, but takes seconds to import."""
    with Path(folder, "metrics.csv").open(newline="") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def weights(folder):
    return read_checkpoint(folder)["state_dict"]


def refusal(settings):
    with redirect_stderr(printed := io.StringIO()), pytest.raises(SystemExit):
        train("refused", settings)
    return printed.getvalue()


def whole_life(precision, *algos):
    for algo in algos:
        folder, updates = Path(algo + precision), 0
        for part, accelerator in enumerate(["sim", "cpu", "sim"], 1):
            settings = f"{POINTING} {ALGOS[algo]} precision={precision}"
            printed = train(folder, settings, part + 1, accelerator)
            assert ("Continuing" in printed) == (part > 1)
            assert f"Device: {accelerator}" in printed and summary(folder)["device"] == accelerator
            assert updates < (updates := logged(folder, "updates")[-1])
        with redirect_stdout(printed := io.StringIO()):
            main(["eval", str(folder), "--episodes", "4", "--json", "--trust"])
        assert math.isfinite(json.loads(printed.getvalue())["return_mean"])
        # The command fails unless ONNX Runtime acts as the policy does.
        main(["export", str(folder), "--trust"])
        assert (folder / "policy.onnx").exists()


def two_ranks():
    for algo, settings in ALGOS.items():
        precision = "32-true" if algo == "es" else "16-mixed" if "a2c" in algo else "bf16-mixed"
        for rollouts in (4, 6):
            train(algo, f"{POINTING} {settings} devices=2 precision={precision}", rollouts)
            assert not any(phase.counts["device_tensor_pickled"] for phase in phases)
            assert not second_device.counts["device_tensor_pickled"]
            torch.distributed.barrier()
        assert summary(Path(algo))["device"] == "2 x sim"
        assert logged(Path(algo), "updates")[-1] >= 2


def _require_few_reads(steps=STEPS, ignored=None):
    def reads(phase):
        own = (
            (kind, n) for (kind, site), n in phase.sites.items() if ignored not in site.split(":")
        )
        return sum(n for kind, n in own if kind in ("d2h", "item", "shape"))

    # The first rollout also makes the environments.
    for collect, learn in list(zip(phases_of("collect"), phases_of("learn"), strict=True))[1:]:
        assert max(0, reads(collect) - steps) + reads(learn) <= 5, (collect.sites, learn.sites)


def few_reads_and_no_observation(*cases):
    """A hundred times as wide an observation must not add a byte to what crosses."""
    for number, case in enumerate(cases):
        crossed = []
        for width in (3, 300):
            settings = f"{POINTING} {ALGOS.get(case, case)} env.kwargs.width={width}"
            train(f"{number}-{width}", settings, 3)
            _require_few_reads()
            kinds = ("collect", "learn", "evaluate")
            crossed.append(
                [sum(x.counts["d2h_bytes"] for x in phases_of(kind)[-2:]) for kind in kinds]
            )
        # ES sends the observations' means and variances, in float64.
        crossed[0][0] += 2 * (300 - 3) * 2 * 8 * (case == "es")
        assert crossed[0] == crossed[1], case


def simulators_of_several_agents():
    rice = "env=rice env.num_regions=3 env.negotiation=true algo.minibatch_size=64"
    rice += " eval.max_episode_steps=4"
    train("rice", f"algo=mappo algo.epochs=1 {rice} env.device=learner", 2)
    _require_few_reads()
    train("taught", f"algo=bc {rice} teacher=tiny_tensors:last_allowed env.num_envs=1", 1)
    # Two groups. VMAS's own physics and checks read the device many times in a step.
    vmas = "env=vmas env.id=simple_speaker_listener env.max_episode_steps=5 env.device=learner"
    train("vmas", f"algo=mappo algo.epochs=1 {vmas}", 2)
    _require_few_reads(ignored="envs/adapters/vmas.py")
    assert all(phase.counts["d2h_bytes"] < 40 * ROLLOUT for phase in phases_of("collect")[1:])


def same_weights(*cases):
    second_device.draw_as_the_cpu_does()
    # The NumPy policy draws a whole rollout's noise at once, which gives other numbers.
    numpy_acting._MOST_WORK = 0
    for number, case in enumerate(cases):
        settings = case if "env=rice" in case else f"{POINTING} {ALGOS.get(case, case)}"
        # Priorities are renewed later on a device, which matters only with several updates a time.
        settings += {"dqn": " replay.updates_per_step=0.015", "a2c_per": " replay.ratio=0.6"}.get(
            case, ""
        )
        # SOAP's first steps blow rounding up, since most of its eigenvalues are then 0.
        settings += " algo.optimizer=adam" * (case != "es")
        for accelerator in ("sim", "cpu"):
            train(f"{number}-{accelerator}", settings, 3, accelerator)
        assert logged(Path(f"{number}-cpu"), "updates")[-1] >= 2
        found = [weights(f"{number}-{accelerator}") for accelerator in ("sim", "cpu")]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5, msg=lambda text, c=case: c + text)


def exact_resume():
    for algo in ("dqn", "a2c_per"):
        settings = f"{ALGOS[algo].split(' env.')[0]} env=rice env.num_regions=2 env.device=learner"
        settings += " eval.max_episode_steps=4"
        settings += " algo.lr_schedule=constant"
        train(f"{algo}-whole", settings, 3)
        for rollouts in (2, 3):
            train(f"{algo}-cut", settings, rollouts)
        found = [weights(f"{algo}-{name}") for name in ("whole", "cut")]
        torch.testing.assert_close(*found, rtol=0, atol=0)


def skipped_steps():
    for optimizer in ("adam", "soap"):
        settings = f"{POINTING} algo=ppo precision=16-mixed algo.optimizer={optimizer}"
        # So large a loss overflows at first, until the scaler has halved its scale often enough.
        train(
            optimizer, settings + " algo.value_weight=1e4 algo.epochs=8 algo.minibatch_size=32", 5
        )
        _require_few_reads()
        skipped = logged(optimizer, "learn/skipped_steps")
        # The scale settles just below overflow, so a later step may still be skipped.
        assert skipped[0] > 1 >= max(skipped[1:]) and 0 in skipped
        assert all(0 < norm < math.inf for norm in logged(optimizer, "learn/grad_norm"))


def unfused_adam():
    settings = f"{POINTING} algo=a2c precision=16-mixed"
    train("run", settings, 1)
    checkpoint = torch.load(file := "run/checkpoints/last.ckpt")
    for group in checkpoint["optimizer_states"][0]["param_groups"]:
        group["fused"] = False
    torch.save(checkpoint, file)
    train("run", settings, 2)
    assert logged("run", "updates") == [1, 2]


def one_copy_each_way():
    pong = "algo=appo env=pong env.frame_size=42 policy.conv=[[4,8,4]] policy.conv_features=8"
    pong += " rollout.max_lag=0 eval.max_episode_steps=4"
    frames = ENVS * 4 * 42 * 42
    for workers, batches, site in [
        (0, STEPS, "policies/actor.py"),
        (4, 2 * STEPS, "workers/stepper.py"),
    ]:
        train(f"pong{workers}", f"{pong} workers={workers}", 2)
        collect, learn = phases_of("collect")[-1], phases_of("learn")[-1]
        uploads = sum(n for (kind, at), n in collect.sites.items() if kind == "h2d" and site in at)
        assert uploads == collect.counts["d2h"] == collect.reads == batches
        # One more step's frames, for the values where the rollout stopped, plus flags and indices.
        uploaded = collect.counts["h2d_bytes"] + learn.counts["h2d_bytes"]
        assert (STEPS + 1) * frames < uploaded < (STEPS + 1.2) * frames, uploaded / frames
        assert learn.reads <= 5


def no_index_is_uploaded():
    uploaded = []
    for epochs in (1, 8):
        train(f"epochs{epochs}", f"{POINTING} algo=ppo algo.minibatch_size=16 algo.epochs={epochs}")
        uploaded.append(phases_of("learn")[-1].counts["h2d_bytes"])
    assert uploaded[0] == uploaded[1]


def fused(accelerator, more):
    """The traced graph runs as it is, in place of machine code or a CUDA graph."""
    calls = []

    def interpreted(graph, *_):
        return torch.no_grad()(lambda inputs: calls.append(1) or graph(*inputs))

    kernels.compiled, fusing.has_compiler = interpreted, lambda: True
    # The simulation moves a weight by swapping it, which Dynamo's weak references to it forbid.
    LightningModule.cpu = lambda self: self
    settings = f"{POINTING} {ALGOS['sac']} algo.optimizer=adam {more}"
    for name in ("eager", "fused"):
        train(name, f"{settings} compile={name == 'fused'}", 4, accelerator)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    assert len(calls) == read_checkpoint("fused")["global_step"] > 1
    torch.testing.assert_close(weights("fused"), weights("eager"), rtol=1e-3, atol=1e-4)
    if accelerator == "sim":
        _require_few_reads()


def refusals():
    assert "Give it one, or set env.device=auto" in refusal("env=cartpole env.device=learner")
    assert "Set workers=0" in refusal(f"{POINTING} workers=2")
    assert "runs on sim:0" in refusal(f"{POINTING} env.device=cpu env.kwargs.device=sim")
    main(
        [
            "check",
            "env=gym",
            "env.id=tiny_tensors:Pointing",
            "env.kwargs.device=sim",
            "--steps",
            "32",
        ]
    )
    # An environment that puts itself on the device gets no workers.
    train("own", f"{POINTING} env.device=auto env.kwargs.device=sim workers=auto")
    _require_few_reads()


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    phases = second_device.install_in_voltrl()
    globals()[sys.argv[1]](*sys.argv[2:])
