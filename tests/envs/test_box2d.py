"""An environment that holds objects of a C++ library."""

import pytest

from voltrl.envs.making import make_env
from voltrl.settings import GymSettings


def test_copies_of_an_environment_with_swig_objects_start_apart():
    pytest.importorskip("Box2D")
    env = make_env(GymSettings("LunarLander-v3", 2), [1, 2])
    first, second = env.reset()["agents", "observation"]
    env.close()
    assert not first.equal(second)
