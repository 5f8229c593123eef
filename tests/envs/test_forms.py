"""Every form in which an environment can be given behaves alike."""

import random
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeReward, TimeLimit
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from harness import fit, play
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv, VecNorm

from voltrl.collectors.monitor import EpisodeStats
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.making import make_env
from voltrl.envs.seeds import shared_generators_apart
from voltrl.settings import GymSettings, SetupError

OF_THE_MODULE = np.random.default_rng(0)


class Plain(gymnasium.Env):
    """It shows what its `draws` give, and ends at each step with that `chance`."""

    action_space = Discrete(2)

    def __init__(self, draws=(lambda: 0,), chance=0.0):
        self.draws, self.chance = draws, chance
        self.observation_space = Box(-np.inf, np.inf, (len(draws),))

    def see(self):
        return np.float32([draw() for draw in self.draws])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.see(), {"cost": 100.0, "level": 1}

    def step(self, action):
        self.time += 1
        ends = bool(self.np_random.random() < self.chance)
        return self.see(), 1.0, ends, False, {"cost": 2.0, "time": self.time, "players": 3}


class Solo(pettingzoo.ParallelEnv):
    metadata, possible_agents = {}, ("me",)

    def __init__(self, env):
        self.env = env

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["me"]
        return tuple({"me": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        return tuple({"me": part} for part in self.env.step(actions["me"]))


def registered(make):
    gymnasium.registry.pop("Form-v0", None)
    gymnasium.register("Form-v0", lambda: make())
    return "Form-v0"


def as_class(make):
    class Made(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(make())

    return Made


def vector(kind, mode, wrapper=lambda env: env):
    return lambda make: lambda num_envs: wrapper(kind([make] * num_envs, autoreset_mode=mode))


def in_torchrl(make):
    return GymWrapper(make(), categorical_action_encoding=True)


Forked = partial(AsyncVectorEnv, context="fork")
FORMS = {
    "id": registered,
    "class": as_class,
    "function": lambda make: make,
    "instance": lambda make: make(),
    "sync instance": lambda make: SyncVectorEnv([make] * 2),
    "async instance": lambda make: Forked([make] * 2),
    **{f"sync {mode.name}": vector(SyncVectorEnv, mode) for mode in AutoresetMode},
    "async": vector(Forked, AutoresetMode.SAME_STEP),
    **{
        f"wrapped {mode.name}": vector(SyncVectorEnv, mode, RecordEpisodeStatistics)
        for mode in AutoresetMode
    },
    "pettingzoo": lambda make: lambda: Solo(make()),
    "pettingzoo instance": lambda make: Solo(make()),
    "torchrl": lambda make: lambda: in_torchrl(make),
    "torchrl batch": lambda make: lambda num_envs: SerialEnv(num_envs, lambda: in_torchrl(make)),
}
every_form = pytest.mark.parametrize("form", FORMS)


def played(given, steps=24, seeds=(0, 1), **changes):
    """The steps of two copies, and the episodes that ended in them."""
    settings = as_env_settings(given, changes.get("kwargs"))
    vars(settings).update(changes)
    with closing(make_env(settings, seeds)) as env:
        rollout = play(env, torch.zeros(steps, 2, 1, dtype=torch.int64))
        return rollout, EpisodeStats(env.env_spec, env.info_stats).add(rollout)[1]


@every_form
def test_a_time_limit_replaces_the_environments_own_whether_longer_or_shorter(form):
    given = FORMS[form](lambda: TimeLimit(Plain(), 5))
    for limit, wanted in ((8, 8), (3, 3), (None, 5)):
        steps, episodes = played(given, max_episode_steps=limit)
        assert set(episodes["return"].tolist()) == {wanted}
        assert not steps["next", "agents", "terminated"].any()


@every_form
def test_a_running_normaliser_is_refused_however_deep_it_lies(form):
    with pytest.raises(SetupError, match="NormalizeReward would keep"):
        played(FORMS[form](lambda: TimeLimit(NormalizeReward(Plain()), 5)))


@pytest.mark.parametrize("form", [name for name in FORMS if "torchrl" not in name])
def test_the_figures_are_those_of_the_steps_and_not_of_the_resets(form):
    _, episodes = played(FORMS[form](lambda: Plain(chance=0.3)), info_sums=["cost"])
    length = episodes["return"]
    assert len(length.unique()) > 2
    wanted = {"time": length, "cost": 2 * length, "players": torch.full_like(length, 3)}
    assert all(episodes[f"info/{key}"].equal(figure) for key, figure in wanted.items())
    assert "info/level" not in episodes
    assert "wrapped" not in form or episodes["info/episode/r"].equal(length)


class Batched(np.random.RandomState):
    """As in ManiSkill, it has no state but that of the generators which it holds."""

    def __init__(self):
        self.held = [np.random.RandomState(0)]


def draws():
    """From each kind of generator, each of which begins alike whenever this is called."""
    helper = SimpleNamespace(deep={"down": [np.random.RandomState(0)]})
    of_torch, space = torch.Generator().manual_seed(0), Box(0, 1, (), seed=0)
    parent = np.random.default_rng(0)
    return (
        np.random.default_rng(0).random,
        random.Random(0).random,
        lambda: helper.deep["down"][0].rand(),
        lambda: torch.rand((), generator=of_torch).item(),
        lambda: parent.spawn(1)[0].random(),
        space.sample,
    )


def shown(given, **options):
    return played(given, 3, **options)[0]["next", "agents", "observation"]


def assert_own_streams(given, **options):
    first, again, other = (shown(given, seeds=x, **options) for x in ((0, 1), (0, 1), (2, 3)))
    assert first.equal(again)
    assert len(torch.cat([first, other]).unique()) == 2 * first.numel()


@every_form
def test_each_copy_has_its_own_streams_which_its_seed_decides(form):
    assert_own_streams(FORMS[form](lambda: Plain((*draws(), lambda: OF_THE_MODULE.random()))))


def test_so_has_one_that_is_given_generators_and_those_are_left_as_they_were():
    stats = pytest.importorskip("scipy.stats")
    given = (*draws(), stats.uniform().rvs)
    assert_own_streams(Plain, kwargs={"draws": given})
    assert_own_streams(Plain(given))
    assert [draw() for draw in given[:-1]] == [draw() for draw in draws()]


def test_so_has_one_whose_generator_only_holds_others():
    def make():
        batched = Batched()
        return Plain((lambda: batched.held[0].rand(),))

    assert_own_streams(make)


def test_forked_copies_do_not_share_the_global_streams():
    assert_own_streams(FORMS["async"](lambda: Plain((np.random.rand, random.random))))


def test_an_argument_without_a_generator_is_not_copied():
    made = []

    def make(log):
        log.append(env := Plain(draws()))
        return env

    played(make, kwargs={"log": made})
    assert [env.time for env in made[-2:]] == [24, 24]


def test_a_generator_that_copies_share_goes_on_after_others_have_come_and_gone():
    before = OF_THE_MODULE.bit_generator.state
    played(lambda: Plain((lambda: OF_THE_MODULE.random(),)))
    assert OF_THE_MODULE.bit_generator.state == before


def test_an_evaluation_takes_no_draws_from_a_generator_that_it_shares_with_training():
    def trained(evaluates):
        given = np.random.default_rng(0)

        def make():
            return Plain((given.random, lambda: OF_THE_MODULE.random()))

        with closing(make_env(as_env_settings(make), [0])) as env:
            with shared_generators_apart(1):
                if evaluates:
                    env.simulators()[0].see()
            return env.simulators()[0].see().tolist()

    assert trained(evaluates=True) == trained(evaluates=False)


@pytest.mark.slow
def test_workers_have_their_own_streams():
    settings = GymSettings(as_env_settings(Plain).id, 2, kwargs={"draws": draws(), "chance": 0.5})
    seen = fit(settings, 1, steps=4, workers=2).rollouts[0].groups["agents"].steps["observation"]
    assert len(seen[:, 0].unique()) == 2 * len(draws())


def test_torchrls_own_limit_and_normaliser_are_found_within_a_batch():
    def batch(transform):
        return lambda num_envs: SerialEnv(
            num_envs, lambda: TransformedEnv(in_torchrl(Plain), transform())
        )

    _, episodes = played(batch(lambda: StepCounter(5)), max_episode_steps=8)
    assert set(episodes["return"].tolist()) == {8}
    with pytest.raises(SetupError, match="would keep other statistics"):
        played(batch(lambda: VecNorm(new_api=True, in_keys=["observation"])))


def test_a_limit_beyond_pettingzoos_cycles_is_refused():
    with pytest.raises(SetupError, match=r"Raise env\.kwargs\.max_cycles"):
        played("mpe2.simple_v3", max_episode_steps=26)


class Native(VectorWrapper):
    """It hides that it is made of copies."""

    def __init__(self, num_envs, mode=None):
        super().__init__(SyncVectorEnv([Plain] * num_envs))
        self.metadata = {"autoreset_mode": mode} if mode else {}

    unwrapped = property(lambda self: self)

    def action_masks(self):
        return np.array([[True, False]] * self.num_envs)


def test_a_native_vector_declares_its_mode_and_may_have_a_method_for_masks():
    steps, _ = played(Native, kwargs={"mode": AutoresetMode.NEXT_STEP})
    assert not steps["agents", "action_mask"][..., 1].any()
    with pytest.raises(SetupError, match="does not say when it resets"):
        played(Native)


def test_an_observed_mask_of_the_wrong_size_is_refused():
    def make():
        space = Dict(action_mask=Box(0, 1, (1,)))
        return gymnasium.wrappers.TransformObservation(Plain(), lambda x: {"action_mask": x}, space)

    with pytest.raises(SetupError, match="needs 2 flags"):
        played(make)
    assert "action_mask" not in played(make, obey_observed_mask=False)[0]["agents"]


@pytest.mark.parametrize("key", ["costs", "cots", "Cost"])
def test_a_misspelt_sum_is_refused(key):
    with pytest.raises(SetupError, match=f"has {key}, and the info has only cost"):
        played(Plain, info_sums=[key], max_episode_steps=2)
