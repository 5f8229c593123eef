"""How many CPU threads the learner takes."""

import os

import pytest
import torch
from harness import learn
from lightning.pytorch.callbacks import LambdaCallback
from tiny_users import Cue


@pytest.mark.parametrize(
    ("width", "allowed", "asked", "expected"),
    [(16, "", "auto", 1), (256, "", "auto", 2), (256, "1", "auto", 1), (256, "1", 2, 2)],
)
def test_a_wide_network_takes_the_cores_that_it_is_allowed(
    monkeypatch, width, allowed, asked, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setenv("OMP_NUM_THREADS", allowed)
    seen = set()
    watch = LambdaCallback(on_before_backward=lambda *_: seen.add(torch.get_num_threads()))
    settings = {"policy.hidden": [width], "workers": 0, "threads": asked, "algo.epochs": 1}
    learn(Cue, 256, settings=settings, callbacks=[watch])
    assert seen == {expected}
