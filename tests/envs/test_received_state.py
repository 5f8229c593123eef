"""What a stranger's checkpoint can do to an environment."""

import pytest
import torch

from voltrl.envs.making import make_env
from voltrl.envs.saving import GlobalStreams, from_stored, to_stored
from voltrl.envs.spaces import space_from_plain
from voltrl.settings import GymSettings, SetupError


def test_it_sets_only_the_attributes_that_are_saved():
    env = make_env(GymSettings("CartPole-v1"), [0])
    saved = from_stored(env.save_simulation())
    saved[0][0]["layers"][-1] |= {"state": [0, 0, 0, 0], "gravity": 0}
    env.load_simulation(to_stored(saved))
    cart = env.simulators()[0].unwrapped
    assert (cart.state, cart.gravity) == ([0, 0, 0, 0], 9.8)


def test_a_little_data_that_stands_for_much_is_refused():
    state, deep, space = 0, 0, {"kind": "Discrete", "n": 2, "start": 0}
    for _ in range(60):
        state, space = {"list": [state] * 2}, {"kind": "Tuple", "entries": {0: space, 1: space}}
    for _ in range(500):
        deep = {"list": [deep]}
    wide = {"numpy": (torch.zeros(1, dtype=torch.uint8).expand(2**50), "|u1", (2**50,), False)}
    for read, stored in [
        *((from_stored, x) for x in (state, deep, wide)),
        (space_from_plain, space),
    ]:
        with pytest.raises(SetupError, match="did not write"):
            read(stored)
    with pytest.raises(SetupError, match="needs at least"):
        space_from_plain({"kind": "Box", "dtype": "float32", "shape": [2**50], "low": 0, "high": 1})


def test_a_generator_is_not_set_to_read_outside_its_state():
    saved = GlobalStreams().state_dict()
    numpy = from_stored(saved["numpy"])
    numpy["state"]["pos"] = -(10**9)
    with pytest.raises(SetupError, match="did not write"):
        GlobalStreams().load_state_dict(saved | {"numpy": to_stored(numpy)})
