import json
from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary
from tiny_envs import ACTION_SPACES, Mixed

from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.envs.seeds import Purpose, env_seeds
from voltrl.envs.spaces import choice_counts
from voltrl.settings import SetupError


@pytest.mark.parametrize("action", ACTION_SPACES.values())
def test_a_layout_survives_as_plain_data(action):
    spec = EnvSpec({"a": AgentGroup(Mixed.observation_space, action, agents=2)}, state=Discrete(4))
    restored = EnvSpec.from_plain(json.loads(json.dumps(spec.to_plain())))
    assert (restored.groups, restored.shared, restored.state) == (spec.groups, None, Discrete(4))


def test_an_integer_box_is_a_choice_unless_it_has_many_values():
    assert choice_counts(Box(np.array([0, -3]), np.array([5, 124]), dtype=int)) == [6, 128]
    with pytest.raises(SetupError, match="cannot be masked"):
        AgentGroup(Discrete(2), Box(0, 128, (2,), int), masked=True)


def test_runs_with_nearby_seeds_keep_200_000_environments_apart():
    firsts = sorted(
        env_seeds(seed, purpose, 0, 1)[0] for seed in range(1000) for purpose in Purpose
    )
    within = [b - a for a, b in pairwise(firsts) if a >> 29 == b >> 29]
    assert min(within) > 200_000
    assert firsts[-1] < 2**31


def test_a_stored_layout_suits_its_environment_however_the_spaces_were_spelt():
    spec = EnvSpec({"agents": AgentGroup(MultiBinary(3), MultiBinary(2))})
    stored = EnvSpec.from_plain(spec.to_plain())
    stored.require_compatible(spec)
    with pytest.raises(SetupError, match="keep the spaces"):
        stored.require_compatible(EnvSpec({"agents": AgentGroup(MultiBinary(4), MultiBinary(2))}))
