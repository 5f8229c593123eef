import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from harness import TESTS, fit, python
from torch import nn

from voltrl.envs.env_spec import AGENTS, AgentGroup, EnvSpec, rollout_bytes
from voltrl.policies.policy import Policy
from voltrl.policies.sizes import policy_size
from voltrl.settings import GymSettings, PolicySettings, SetupError
from voltrl.utils import memory
from voltrl.utils.memory import Need, blame, out_of_memory, require_memory, within_memory

GB = 10**9
VECTORS = EnvSpec({AGENTS: AgentGroup(Box(-1, 1, (4,)), Discrete(2))})
PICTURES = EnvSpec({AGENTS: AgentGroup(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6))})

TRAIN = "train env=cartpole algo=ppo workers=0 total_steps=64 run_dir=run"
LONG_ES = "algo=es env=maze policy.hidden=[256,256] total_steps=10000000000"
# The last setting of each is the one to blame.
HUGE = [
    *(
        f"{TRAIN} {settings}"
        for settings in (
            "env.num_envs=10000000",
            f"env.num_envs={10**30}",
            "rollout.steps=1000000000",
            "eval.episodes=1000000000000",
            "env.num_envs=500000 workers=500000",
            "policy.hidden=[1000000,1000000]",
            "policy.hidden=[20000,20000]",
            f"policy.hidden=[{10**30}]",
            "algo=a2c rollout.steps=128 policy.hidden=[2000000]",
            "policy=lstm policy.memory_size=1000000",
            "algo=a2c_per replay.capacity=10000000000",
            "algo=a2c_per replay.capacity=30000000",
            "algo=a2c_per replay.batch_size=1000000000",
            "algo=a2c_per replay.sequence_length=1000000000",
            "algo=dqn replay.capacity=10000000000",
            "algo=dqn replay.batch_size=1000000000",
            "algo=dqn policy.hidden=[1000000,1000000]",
            "algo=dqn env=pong total_steps=1000000000 replay.capacity=50000000",
            "algo=sac env=hopper algo.critic_hidden=[1000000,1000000]",
            "algo=es policy.hidden=[1000,1000] env.num_envs=2000",
            f"algo=es algo.batch_size={10**30}",
            "algo=es policy.batch_norm=true algo.reference_states=1000000000",
            f"{LONG_ES} algo.archive_size=1000000",
            f"{LONG_ES} algo.max_delay=1000000",
            "env=pong env.frame_size=100000",
            "env=pong env.frame_stack=10000000",
            "env=pong policy.conv=[[1000000,8,4]]",
            "env=bridge env.num_envs=10000000",
            "env=driving env.max_vehicles=100000000",
            "algo=a2c env=rice env.num_regions=1000",
            "algo=a2c env=rice env.negotiation=true env.num_envs=16 env.levels=1000",
        )
    ),
    "check env=pong env.frame_size=100000",
]


class Wide(nn.Linear):
    made = 0

    def __init__(self, shapes, width):
        super().__init__(shapes[0][0], width)
        Wide.made += 1


@pytest.fixture
def machine(monkeypatch):
    """Sets the free memory, and the free address space."""

    def limit(free, addresses=float("inf")):
        monkeypatch.setattr(memory, "free_memory", lambda: free)
        monkeypatch.setattr(memory, "_free_addresses", lambda: addresses)

    return limit


def cartpole(num_envs=2):
    return GymSettings("CartPole-v1", num_envs)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_huge_settings_are_refused_under_a_cap_on_memory_and_time():
    lines = python(TESTS / "huge_settings.py", json.dumps(HUGE)).stdout.splitlines()
    for command, outcome in zip(HUGE, map(json.loads, lines), strict=True):
        assert outcome["status"] == 2, (command, outcome)
        (message,) = [line for line in outcome["errors"].splitlines() if line.startswith("Error")]
        assert command.split()[-1].partition("=")[0] + "=" in message, (command, message)
        assert "GB, and" in message and "GB is available" in message
    assert not Path("run").exists()


def test_a_refusal_names_the_largest_need_and_gives_the_sum(machine):
    machine(6_200_000_000)
    envs = Need(60 * GB, blame("env.", cartpole(10**7), "num_envs", "kwargs"))
    with pytest.raises(SetupError) as refusal:
        require_memory(Need(GB, {"other=1": 10**9}), envs)
    assert str(refusal.value) == (
        "env.num_envs=10,000,000 needs at least 61 GB, and 6.2 GB is available. Lower it."
    )


def test_the_factors_of_a_product_are_named_together(machine):
    machine(GB)
    with pytest.raises(SetupError, match=r"^b=900 with a=100 needs .* one of them"):
        require_memory(Need(2 * GB, {"a=100": 100, "b=900": 900, "c=2": 2}))


def test_ranks_and_workers_share_the_machine_but_not_an_address_space(machine):
    machine(10 * GB, addresses=2 * GB)
    needs = Need(2 * GB, {"a=1": 1}), Need(GB, {"b=1": 1}, "worker")
    require_memory(*needs, ranks=2, workers=3)
    with pytest.raises(SetupError, match=r"devices=2 .* 12 GB, and 10 GB"):
        require_memory(*needs, ranks=2, workers=4)
    with pytest.raises(SetupError, match="3 GB, and 2 GB is available under ulimit -v"):
        require_memory(*needs, Need(GB, {}, "reserved"))


def test_what_is_on_a_gpu_or_on_a_cluster_does_not_use_this_machine(machine):
    machine(GB)
    needs = Need(8 * GB, {"a=1": 1}, "device"), Need(8 * GB, {"b=1": 1}, "worker")
    require_memory(*needs, gpu=8 * GB)
    with pytest.raises(SetupError, match="7 GB is available on the GPU"):
        require_memory(*needs, gpu=7 * GB)


@pytest.mark.parametrize(
    ("line", "file", "none"),
    [("0::/job/step", "memory.max", "max"), ("4:memory:/job/step", "memory.limit_in_bytes", 2**63)],
)
def test_the_limit_of_an_enclosing_cgroup_counts(monkeypatch, line, file, none):
    job = Path("cgroups", line.split(":")[1], "job")
    (job / "step").mkdir(parents=True)
    (job / file).write_text("1000\n")
    (job / "step" / file).write_text(f"{none}\n")
    Path("own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", Path("own"))
    monkeypatch.setattr(memory, "_CGROUPS", Path("cgroups"))
    monkeypatch.setattr(memory, "_free_swap", lambda: 2 * GB)
    with pytest.raises(SetupError, match="and 2 GB is available"):
        require_memory(Need(3 * GB, {"a=1": 1}))


def test_simulators_are_judged_by_steady_growth_and_not_by_one_jump(machine, monkeypatch):
    def make(sizes):
        made = []
        process = SimpleNamespace(memory_info=lambda: (sum(made), sum(made)))
        monkeypatch.setattr(memory.psutil, "Process", lambda: process)
        for seed in within_memory(range(len(sizes)), cartpole(len(sizes))):
            made.append(sizes[seed])

    machine(GB)
    make([0] * 6 + [GB] + [0] * 1001)
    # After 8 of them, 1,000 are left.
    with pytest.raises(SetupError, match="num_envs=1,008 needs at least 10 GB"):
        make([10**7] * 1008)


def test_a_rollout_has_the_size_worked_out_by_hand():
    # Three observations of 16 bytes; two actions of 8, and two outcomes of 11.
    assert rollout_bytes(VECTORS, envs=1000, steps=10) == 10 * (1000 * 86 + 6000)


def test_a_network_has_the_size_worked_out_by_hand():
    size = policy_size(VECTORS, PolicySettings(hidden=[10**6], critic="shared"), torch.float32)
    assert size.weights == 4 * (5 * 10**6 + 3 * (10**6 + 1))
    assert (size.widest, size.activations) == (4 * 10**6, {AGENTS: 4 * (10**6 + 3 * 2 + 1)})
    # The first convolution gives 20 x 20 x 32.
    assert policy_size(PICTURES, PolicySettings(), torch.bfloat16).widest == 2 * 12_800


@pytest.mark.parametrize(
    "settings", [{"recurrent": "lstm"}, {"encoder": "impala"}, {"initial_logits": [[0, 1]]}]
)
def test_sizing_a_network_counts_its_weights_and_draws_no_random_numbers(settings):
    settings, before = PolicySettings(**settings), torch.get_rng_state()
    size = policy_size(PICTURES, settings, torch.float32)
    assert torch.equal(before, torch.get_rng_state())
    assert size.weights == sum(weight.nbytes for weight in Policy(PICTURES, settings).parameters())


@pytest.mark.slow
def test_a_plain_trainer_is_refused_only_what_does_not_fit(machine):
    # Two networks of 4 x 363,000 bytes, each with gradients and Adam's moments, take 11.7 MB.
    settings = {"policy": {"hidden": [600, 600]}, "steps": 4, "algo": {"epochs": 1}}
    machine(12 * 10**6)
    fit(cartpole(), 1, **settings)
    machine(11 * 10**6)
    with pytest.raises(SetupError, match=r"policy.hidden=\[600,600\] needs at least 0.012 GB"):
        fit(cartpole(), 1, **settings)


def test_what_a_short_run_never_fills_is_not_counted(machine):
    machine(50 * 10**6)
    fit(cartpole(), 1, kind="a2c_per", replay={"capacity": 10**6})
    fit(cartpole(), 1, kind="es", algo={"archive_size": 10**9, "max_delay": 10**9})
    with pytest.raises(SetupError, match="capacity=1,000,000 needs"):
        fit(cartpole(), 10**6, kind="a2c_per", replay={"capacity": 10**6})


@pytest.mark.slow
def test_an_own_encoder_is_made_once_and_refused_if_too_wide(machine, monkeypatch):
    def train(width):
        policy = {"encoder": f"{__name__}.Wide", "encoder_kwargs": {"width": width}}
        fit(cartpole(), 1, policy=policy | {"critic": "shared"})

    monkeypatch.setattr(Wide, "made", 0)
    machine(10**7)
    train(8)
    assert Wide.made == 1
    # Its gradients would not fit; its weights would not; the allocator refuses them.
    for width, made in ((200_000, 2), (10**6, 2), (10**16, 2)):
        with pytest.raises(SetupError, match=r"policy\.encoder_kwargs"):
            train(width)
        assert Wide.made == made


def test_an_allocators_failure_becomes_a_short_error():
    with pytest.raises(RuntimeError) as torchs:
        torch.empty(10**17, dtype=torch.uint8)
    with pytest.raises(MemoryError) as numpys:
        np.empty(2**57, np.uint8)
    wrapped = ValueError("The environment could not be made.")
    wrapped.__cause__ = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB.")
    sizes = {"100,000,000 GB": torchs.value, "128. PiB": numpys.value, "2.50 GiB": wrapped}
    for size, error in sizes.items():
        assert f"asking for {size} more. Lower env.num_envs" in str(out_of_memory(error))
    assert str(out_of_memory(MemoryError())).startswith("Out of memory. Lower")
    assert out_of_memory(RuntimeError("The shapes differ.")) is None
