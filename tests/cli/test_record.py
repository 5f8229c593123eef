from pathlib import Path

import numpy as np
import pytest
from harness import QUICK, fresh_policy, tiny, train
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from voltrl.cli import main
from voltrl.evaluation.recording import Recorder
from voltrl.settings import (
    AtariSettings,
    DrivingSettings,
    EnvPoolSettings,
    PettingZooSettings,
    PongDuelSettings,
)

TINY_CLIPS = ("logger.clip_every_steps=512", "logger.clip_max_steps=3")


def frames(path):
    with Image.open(path) as gif:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


@pytest.mark.slow
def test_a_run_is_recorded_into_its_folder_or_where_asked():
    run = train(*QUICK, "total_steps=1")
    main(["record", str(run), "env.max_episode_steps=6", "--episodes", "2"])
    # A GIF stores equal neighbours as one longer frame.
    with Image.open(run / "recording.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 2 * 7 * 20
    main(["record", str(run), "--max-steps", "4", "-o", "clips/short.gif"])
    assert 1 < len(frames("clips/short.gif")) <= 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        DrivingSettings(),
        AtariSettings("pong"),
        PongDuelSettings(),
        EnvPoolSettings("CartPole-v1"),
        PettingZooSettings("mpe2.simple_spread_v3"),
    ],
    ids=lambda env: env.family,
)
def test_each_kind_of_environment_is_seen_to_move(env):
    gif = Recorder(env, 0).gif(fresh_policy(env), 1, 20, deterministic=False)
    Path("clip.gif").write_bytes(gif)
    first, *_, last = frames("clip.gif")
    assert (first != last).any()
    assert len(np.unique(last.reshape(-1, 3), axis=0)) > 2


@pytest.mark.slow
def test_training_keeps_clips_and_shows_them_in_tensorboard():
    run = train(*QUICK, *TINY_CLIPS, "total_steps=1024", "logger=tensorboard")
    assert {path.name for path in (run / "clips").iterdir()} == {"step-512.gif", "step-1024.gif"}
    shown = EventAccumulator(str(run / "tensorboard")).Reload().Images("eval/clip")
    assert [image.step for image in shown] == [512, 1024]
    assert shown[1].encoded_image_string == (run / "clips/step-1024.gif").read_bytes()


def test_an_environment_that_cannot_draw_says_so_before_training(capsys):
    with pytest.raises(SystemExit):
        train("algo=ppo", "env=gym", f"env.id={tiny('Counter').id}", *TINY_CLIPS)
    assert "render_mode='rgb_array'" in capsys.readouterr().err
    assert not Path("run/metrics.csv").exists()
