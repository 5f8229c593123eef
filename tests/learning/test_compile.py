"""`compile=true`. The graphs are traced as usual, and then run without generating any code."""

import pytest
import torch
from harness import refusal, train
from torch._dynamo.utils import counters

from voltrl.policies.compiling import padded_size
from voltrl.policies.stored import read_checkpoint

BRIEF = "workers=0 env.num_envs=4 rollout.steps=8 policy.hidden=[8] eval.episodes=1 tuned=none "
BRIEF += "algo.optimizer=adam trainer.enable_progress_bar=false total_steps=192"
POINTING = "env=gym env.id=tiny_tensors:Pointing"
SCHEDULED = "algo.clip_schedule=linear algo.entropy_weight=0.1 algo.entropy_schedule=linear"
REPLAY = "replay.warmup=32 replay.batch_size=8 replay.updates_per_step=0.1"


@pytest.fixture(autouse=True)
def _traced_only(monkeypatch):
    # It draws a whole rollout's noise at once, which gives other numbers.
    monkeypatch.setattr("voltrl.policies.actor._MOST_WORK", 0)
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="eager"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "most_graphs"),
    [
        (f"algo=ppo {POINTING} algo.minibatch_size=11 {SCHEDULED}", 6),
        (
            f"algo=ppo {POINTING} policy.recurrent=gru algo.chunk_length=3 algo.minibatch_size=16",
            10,
        ),
        (f"algo=a2c {POINTING} env.kwargs.discrete=true env.kwargs.masked=true", 3),
        (f"algo=sac {POINTING} {REPLAY}", 3),
        (f"algo=dqn {POINTING} {REPLAY} env.kwargs.discrete=true", 2),
    ],
)
def test_it_learns_the_same_weights_in_a_few_unbroken_graphs(settings, most_graphs):
    found = [
        read_checkpoint(train(*f"{BRIEF} {settings} compile={way}".split()).rename(way))
        for way in ("false", "true")
    ]
    torch.testing.assert_close(*(each["state_dict"] for each in found), rtol=1e-4, atol=1e-5)
    assert not counters["graph_break"]
    assert 2 <= counters["stats"]["unique_graphs"] <= most_graphs


def test_batches_are_padded_to_two_sizes_in_each_doubling():
    assert sorted({padded_size(rows) for rows in range(1, 65)}) == [8, 12, 16, 24, 32, 48, 64]
    assert all(rows <= padded_size(rows) < 1.5 * rows for rows in range(8, 500))
    assert padded_size(24_576) == 24_576


def test_an_algorithm_without_gradients_refuses_it(capsys):
    assert "Set compile=false" in refusal(capsys, "train", "algo=es", "env=maze", "compile=true")
