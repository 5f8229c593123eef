import pytest
from harness import fit, tiny
from tiny_games import ChaosSettings

from voltrl.settings import *


@pytest.mark.parametrize(
    "env,policy",
    [
        (tiny("Aim", space="box"), {}),
        (tiny("Recall"), {"recurrent": "lstm"}),
        (tiny("Mixed"), {"batch_norm": True, "conv": [[4, 3, 1]], "conv_features": 8}),
        (ChaosSettings(), {"recurrent": "gru"}),
        (RiceSettings(num_regions=3, protocol="club"), {}),
        (MazeSettings(max_episode_steps=5), {"layer_norm": True}),
    ],
)
@pytest.mark.parametrize("sync", [False, True])
def test_x(env, policy, sync):
    run = fit(
        env,
        12,
        kind="es",
        steps=8,
        algo=dict(
            batch_size=8,
            archive_size=3,
            novelty_states=5,
            reference_states=8,
            synchronous=sync,
            evaluation_share=0.2,
            sample_actions=sync,
        ),
        policy=policy,
    )
    assert run.column("updates")
