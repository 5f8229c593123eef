from pathlib import Path

import numpy as np
import pytest
from harness import train
from onnxruntime import InferenceSession

import voltrl
from voltrl.cli import export, main

BRIEF = ("algo=ppo", "total_steps=256", "rollout.steps=16", "eval.episodes=1", "algo.lr=0.01")
BRIEF += ("policy.hidden=[8]", "algo.epochs=1")


@pytest.mark.slow
def test_masks_pictures_and_memory_are_inside(capsys):
    run = train(
        *BRIEF, "env=gym", "env.id=tiny_envs:Mixed-v0", "policy=lstm", "policy.conv=[[4,4,2]]"
    )
    main(["export", str(run)])
    assert "agrees on 100.0% of 256 decisions" in capsys.readouterr().out
    session, policy = InferenceSession("run/policy.onnx"), voltrl.load(run)
    inputs = {
        "observation.picture": np.zeros((1, 8, 8, 3), np.uint8),
        "observation.rest.0": np.array([3]),
        "observation.rest.1": np.zeros((1, 2), np.float32),
        "observation.bits": np.ones((1, 2), np.uint8),
        "memory": np.ones((1, policy.groups[0].memory_size), np.float32),
    }

    def act(option, start):
        given = {"action_mask": np.arange(3)[None] == option, "episode_start": np.array([start])}
        return session.run(None, inputs | given)

    assert [act(option, True)[0].item() for option in range(3)] == [0, 1, 2]
    assert abs(act(0, True)[1] - act(0, False)[1]).max() > 0.1


@pytest.mark.slow
def test_normalisers_and_bounds_are_inside_and_a_wrong_export_is_not_written(monkeypatch):
    run = train(
        *BRIEF, "env=gym", "env.id=tiny_envs:Aim-v0", "env.kwargs.space=box", "policy.hidden=[]"
    )
    main(["export", str(run), "-o", "aim.onnx"])
    seen = np.float32([[-1e4], [2], [5], [9], [1e4]])
    (actions,) = InferenceSession("aim.onnx").run(None, {"observation": seen})
    np.testing.assert_allclose(actions, voltrl.load(run).predict(seen)[0], rtol=1e-5)
    assert (actions >= np.float32([0.1, -30])).all()
    assert (actions <= np.float32([0.3, -10])).all()

    train(*BRIEF, "env=gym", "env.id=tiny_envs:Aim-v0", "env.kwargs.space=box", "run_dir=other")
    monkeypatch.setattr(export, "to_onnx", lambda *_: Path("aim.onnx").read_bytes())
    with pytest.raises(SystemExit, match="does not act as the policy does"):
        main(["export", "other"])
    assert not Path("other/policy.onnx").exists()


@pytest.mark.slow
def test_an_encoder_that_fixes_the_batch_is_explained(capsys):
    run = train(*BRIEF, "env=cartpole", "policy.encoder=tiny_parts.Counting")
    with pytest.raises(SystemExit):
        main(["export", str(run), "--trust"])
    assert "x.shape[0]" in capsys.readouterr().err
