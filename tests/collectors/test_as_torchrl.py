"""voltrl's collectors in a TorchRL user's hands, and a user's collector in voltrl's."""

import copy
import multiprocessing
from contextlib import closing
from functools import partial
from itertools import islice
from threading import Event

import pytest
import torch
from harness import fit, fresh_policy, parallel, tiny
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from tiny_games import ChaosSettings, RelaySettings
from tiny_tensors import Lab
from torchrl.collectors import BaseCollector, Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv

import voltrl
from voltrl.collectors.rollouts import RolloutCollector
from voltrl.collectors.workers.inference import InferencePool
from voltrl.collectors.workers.pool import WorkerPool
from voltrl.collectors.workers.processes import Processes
from voltrl.collectors.workers.shipping import Shipped
from voltrl.collectors.workers.stepper import SteppingCollector
from voltrl.envs.making import make_env
from voltrl.policies.actor import NoiseCorrelation
from voltrl.policies.policy import Policy
from voltrl.settings import (
    EvalSettings,
    GymSettings,
    PettingZooSettings,
    PolicySettings,
    RolloutSettings,
    SetupError,
    TransitionSettings,
    WorkerSettings,
)

CARTPOLE = GymSettings("CartPole-v1", max_episode_steps=7)
TICTACTOE = PettingZooSettings("pettingzoo.classic.tictactoe_v3", opponents=["pool", "random"])
LAB = GymSettings("tiny_tensors:Lab", 4)
GRU = {"recurrent": "gru"}
SEEDS = [[0, 1], [2, 3]]
OBSERVATION, ACTION = ("agents", "observation"), ("agents", "action")


def torchrls(frames=20, **options):
    return lambda env, policy: Collector(env, policy, frames_per_batch=frames, **options)


def source_of(place, policy, seeds=SEEDS, **options):
    """Four CartPoles, whose rollouts have five steps."""
    if place == "here":
        return RolloutCollector(CARTPOLE, range(4), 5, policy, **options)
    kind = SteppingCollector if place == "steppers" else partial(RolloutCollector, **options)
    shared = (Processes(), 2, policy, lambda n, _: Shipped(partial(kind, CARTPOLE, seeds[n], 5)))
    shared += (WorkerSettings(), Event())
    if place == "workers":
        return WorkerPool(*shared)
    acting = {"has_opponents": False, "noise_correlation": NoiseCorrelation()}
    return InferencePool(*shared, seeds=seeds, steps=5, **acting)


def train_on(source):
    if isinstance(source, WorkerPool):
        return [rollout for _, rollout in source.collect(0, 0)]
    return [source.collect(0)]


def policy_for(env, **settings):
    with closing(make_env(env, range(4))) as made:
        return Policy(made.env_spec, PolicySettings(**settings))


def always(action):
    policy = fresh_policy(CARTPOLE)
    policy.groups[0].action_head.linear.bias.data[action] = 50
    return policy


def assert_equal(one, other):
    torch.testing.assert_close(one.to_dict(), other.to_dict(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "place", ["here", *(pytest.param(x, marks=pytest.mark.slow) for x in ("workers", "steppers"))]
)
def test_our_collector_keeps_torchrls_contract(place):
    with closing(source_of(place, fresh_policy(CARTPOLE))) as source:
        collector, hooked = source.torchrl_collector, []
        assert isinstance(collector, BaseCollector)
        train_on(source)

        assert collector.set_seed(10, static_seed=True) == 10
        assert collector.set_seed(10) != 10
        collector.post_collect_hook = hooked.append
        batch = torch.cat(list(islice(collector, 3)), 1)
        assert (batch.shape, len(hooked), collector.frames_per_batch) == ((4, 15), 3, 20)
        assert batch["next", "done"].tolist() == [[t % 7 == 6 for t in range(15)]] * 4
        goes_on = ~batch["next", "done"][:, :-1]
        after, following = batch["next"][OBSERVATION][:, :-1], batch[OBSERVATION][:, 1:]
        assert torch.equal(after[goes_on], following[goes_on])
        ids = batch["collector", "traj_ids"]
        assert torch.equal(ids[:, 1:] == ids[:, :-1], goes_on)
        assert len(ids.unique()) == 12
        assert batch["agents", "log_prob"].exp().mean() == pytest.approx(0.5, abs=0.01)
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
        buffer.extend(batch.reshape(-1))
        assert buffer.sample()["next"][OBSERVATION].shape == (8, 1, 4)

        collector.set_seed(10)
        assert_equal(collector.next()["agents"], batch["agents"][:, :5])
        state = copy.deepcopy(collector.state_dict())
        expected = collector.next()
        for action, form in enumerate([TensorDict.from_module, lambda x: x.as_tensordict_module()]):
            collector.update_policy_weights_(form(always(action)))
            assert collector.next()[ACTION].unique().tolist() == [action]
        collector.load_state_dict(state)
        assert_equal(collector.next()["agents"], expected["agents"])
        assert collector.stats()["frames"] == state["frames"] + 20
        with pytest.raises(SetupError, match="do not fit"):
            collector.update_policy_weights_(fresh_policy(CARTPOLE, hidden=[3]))
        with pytest.raises(SetupError, match="cannot take worker_ids"):
            collector.update_policy_weights_(worker_ids=[0])

        # Training begins new episodes, since it has missed some steps.
        rollouts = train_on(source) + train_on(source)
        assert torch.cat([x.restarted for x in rollouts]).tolist() == [True] * 4 + [False] * 4
        assert torch.cat([x.episodes["length"] for x in rollouts]).tolist() == [7] * 4
        collector.shutdown()
        assert multiprocessing.active_children() == []
        with pytest.raises(SetupError, match="shut down"):
            train_on(source)


def test_environments_that_take_no_new_seed_say_so():
    source = RolloutCollector(RelaySettings(), [0], 3, fresh_policy(RelaySettings()))
    with pytest.raises(SetupError, match="seeds only when it is made"):
        source.torchrl_collector.set_seed(1)


@pytest.fixture
def _acting_in_torch(monkeypatch):
    """TorchRL's collector acts in torch, and NumPy would round differently."""
    monkeypatch.setattr("voltrl.policies.numpy_acting._MOST_WORK", 0)


@pytest.mark.usefixtures("_acting_in_torch")
@pytest.mark.parametrize(
    ("env", "policy", "options"),
    [
        (CARTPOLE, {"layer_norm": True}, {}),
        (CARTPOLE, GRU, {"teacher": "random"}),
        (GymSettings("Pendulum-v1"), GRU, {"noise_correlation": NoiseCorrelation(0.5, 9)}),
        (tiny("Mixed"), GRU | {"conv": [[8, 4, 2]]}, {}),
        (ChaosSettings(), GRU, {}),
        (RelaySettings(), GRU | {"critic": "central"}, {}),
        (parallel("Unlike"), {"critic": "central", "layer_norm": True}, {}),
        (TICTACTOE, {}, {}),
        (LAB, GRU, {}),
    ],
)
def test_torchrls_collector_gives_the_trajectories_that_ours_does(env, policy, options):
    policy, found = policy_for(env, **policy), []
    for steps, collector in [(5, None), (99, torchrls())]:
        source = RolloutCollector(env, range(4), steps, policy, collector=collector, **options)
        with closing(source):
            assert source.steps == 5
            found.append([source.collect(version) for version in range(4)])
    assert type(source.torchrl_collector) is Collector
    for ours, theirs in zip(*found, strict=True):
        assert_equal(ours.episodes, theirs.episodes)
        for name, group in ours.groups.items():
            assert_equal(group.steps, theirs.groups[name].steps)
            if group.global_obs is not None:
                assert_equal(group.global_obs, theirs.groups[name].global_obs)


def test_a_users_collector_continues_from_a_saved_state():
    make = partial(RolloutCollector, CARTPOLE, range(4), 5, fresh_policy(CARTPOLE, **GRU))
    first = make(collector=torchrls())
    first.collect(0)
    second = make(collector=torchrls(), state=copy.deepcopy(first.state_dict()))
    assert_equal(first.collect(0).groups["agents"].steps, second.collect(0).groups["agents"].steps)


def test_training_goes_on_after_a_user_has_iterated_their_collector():
    source = source_of("here", fresh_policy(CARTPOLE, **GRU), collector=torchrls())
    source.collect(0)
    source.torchrl_collector.next()
    first, second = source.collect(0), source.collect(0)
    assert first.restarted.all()
    assert second.episodes["length"].tolist() == [7] * 4
    assert first.groups["agents"].steps["episode_start"][0, :5].tolist() == [1, 0, 0, 0, 0]


def changing(key, function):
    return TensorDictModule(function, [key], [key])


def test_a_postproc_may_change_rewards():
    doubling = torchrls(postproc=changing(("next", "agents", "reward"), lambda x: 2 * x))
    steps = source_of("here", always(0), collector=doubling).collect(0).groups["agents"].steps
    assert steps["reward"][steps["valid"]].tolist() == [2] * 20


@pytest.mark.parametrize("place", ["here", pytest.param("workers", marks=pytest.mark.slow)])
def test_our_collectors_postproc_applies_to_iterating_and_not_to_training(place):
    with closing(source_of(place, always(0))) as source:
        source.torchrl_collector.postproc = voltrl.agent_steps
        assert source.torchrl_collector.next()["next", "reward"].shape == (20, 1)
        assert sum(rollout.env_steps for rollout in train_on(source)) == 20


def around(wrap):
    return lambda env, policy: Collector(env, wrap(policy), frames_per_batch=20)


@pytest.mark.filterwarnings("ignore:split_trajs", "ignore:SharedMemWeightSyncScheme")
@pytest.mark.parametrize(
    ("collector", "said"),
    [
        (torchrls(init_random_frames=20), "leave out init_random_frames"),
        (torchrls(total_frames=20), "ran out after 20 frames"),
        (torchrls(reset_at_each_iter=True), "Leave out reset_at_each_iter"),
        (torchrls(max_frames_per_traj=3), "Leave out max_frames_per_traj"),
        (torchrls(split_trajs=True), "Leave out split_trajs"),
        (torchrls(compact_obs=True), "Leave out compact_obs"),
        (torchrls(exploration_type=ExplorationType.MODE), "Leave out exploration_type"),
        (torchrls(postproc=changing(OBSERVATION, torch.neg)), "agents.observation is not what"),
        (torchrls(postproc=changing(("next", *OBSERVATION), torch.neg)), "next.agents.observ"),
        (torchrls(num_collectors=2, sync=True), "set workers=N"),
        (around(copy.deepcopy), "stale weights"),
        (around(lambda policy: None), "called the policy 0 times"),
        (around(lambda x: TensorDictSequential(x, changing(ACTION, torch.ones_like))), "action is"),
        (around(lambda x: TensorDictSequential(changing(OBSERVATION, torch.neg), x)), "next.ag"),
        (lambda _, policy: torchrls()(make_env(CARTPOLE, range(4)), policy), "very environment"),
        (lambda _, policy: torchrls()(GymEnv("CartPole-v1"), policy), "Give your own environment"),
        (lambda env, policy: env, "Return a TorchRL collector"),
        ("Collector", "Give a function of"),
        (Collector, "Give a function of"),
        (lambda env: None, "Give a function of"),
    ],
)
def test_a_collector_that_would_spoil_learning_is_refused(collector, said):
    def train():
        source = source_of("here", fresh_policy(CARTPOLE), collector=collector)
        source.collect(0), source.collect(1)

    with pytest.raises(SetupError, match=said):
        train()
    assert multiprocessing.active_children() == []


def test_a_flag_that_torchrl_drops_for_want_of_a_spec_is_missed():
    def forgetful(env, policy):
        env.may_be_blind = False
        env.use_global_state(central=False)
        return torchrls()(env, policy)

    source = RolloutCollector(LAB, range(4), 5, policy_for(LAB), collector=forgetful)
    with closing(source), pytest.raises(SetupError, match="Set may_be_blind"):
        source.collect(0)


def test_a_collector_in_place_of_the_function_is_refused():
    made = Collector(make_env(CARTPOLE, [0]), None, frames_per_batch=4)
    with pytest.raises(SetupError, match=r"use voltrl\.CollectorDataModule"):
        source_of("here", always(0), collector=made)


@pytest.mark.slow
def test_each_worker_makes_the_users_collector_and_acts_with_the_latest_weights():
    policy = always(0)
    with closing(source_of("workers", policy, collector=torchrls(6))) as pool:
        assert pool.steps == 3
        for action in (0, 1):
            policy.load_state_dict(always(action).state_dict())
            for rollout in train_on(pool):
                assert rollout.env_steps == 6
                assert rollout.groups["agents"].steps["raw_action"].unique().tolist() == [action]
        assert pool.torchrl_collector.next().shape == (4, 3)
    uneven = source_of("workers", policy, [[0, 1], [2]], collector=torchrls(6))
    with closing(uneven), pytest.raises(SetupError, match="a multiple of workers=2"):
        _ = uneven.steps


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("env", [RelaySettings(), ChaosSettings(), tiny("OneLegal"), CARTPOLE])
def test_a_policy_acts_in_a_rollout_of_our_environments_as_it_does_in_training(env, stops):
    policy = fresh_policy(env, **GRU)
    for network in policy.networks.values():
        torch.nn.init.normal_(network.action_head.linear.weight, std=5)
    module = policy.as_tensordict_module()
    steps = make_env(env, range(4)).rollout(10, module, break_when_any_done=stops)
    source = RolloutCollector(env, range(4), steps.shape[1], policy)
    source.torchrl_collector._actor.deterministic = True
    expected = source.rollout()
    for name in policy.networks:
        for key in ("action", "rnn_state"):
            torch.testing.assert_close(steps[name, key], expected[name, key])


def weights(run):
    return TensorDict(run.policy.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (tiny("OneLegal", 4), {"policy": GRU}),
        (parallel("Unlike", 4), {"kind": "mappo", "policy": GRU}),
        (tiny("Counter", 4), {"kind": "a2c", "policy": GRU, "workers": 2, "max_lag": 0}),
        (tiny("Counter", 4), {"kind": "a2c_per", "policy": GRU, "replay": {"warmup": 4}}),
    ],
)
def test_training_through_torchrls_collector_gives_the_same_weights(env, options):
    frames = 20 // options.get("workers", 1)
    theirs = fit(env, 4, steps=5, data={"collector": torchrls(frames)}, **options)
    assert_equal(weights(theirs), weights(fit(env, 4, steps=5, **options)))


def trained(algorithm, data, steps, *callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(callbacks=[voltrl.Budget(steps), *callbacks], max_epochs=-1, **quiet)
    trainer.fit(algorithm, data)
    return algorithm


@pytest.mark.slow
@pytest.mark.usefixtures("_acting_in_torch")
@pytest.mark.parametrize(("name", "env"), [("SAC", "Pendulum-v1"), ("DQN", "CartPole-v1")])
def test_off_policy_training_through_torchrls_collector_gives_the_same_weights(name, env):
    found = []
    for given in ({"collector": torchrls(8)}, {"rollout": RolloutSettings(4)}):
        seed_everything(0, verbose=False)
        replay = TransitionSettings(warmup=16, batch_size=8)
        settings = GymSettings(env, 2, max_episode_steps=7)
        data = voltrl.TransitionDataModule(settings, replay=replay, workers=0, **given)
        model = getattr(voltrl, name)(policy=PolicySettings(hidden=[8]))
        found.append(weights(trained(model, data, 48)))
    assert_equal(*found)


def test_the_users_collector_is_the_datamodules_and_sets_the_length_of_a_rollout():
    made, seen = [], []

    def make(env, policy):
        made.append(torchrls(24)(env, policy))
        return made[-1]

    def look(trainer, model, rollout, _):
        seen.append((trainer.datamodule.collector is made[0], rollout.env_steps))

    evaluation = EvalSettings(episodes=1, every_steps=48)
    data = voltrl.RolloutDataModule(tiny("Counter", 4), eval=evaluation, workers=0, collector=make)
    model = trained(voltrl.A2C(), data, 96, LambdaCallback(on_train_batch_start=look))
    assert seen == [(True, 24)] * 4
    assert (model.progress.env_steps, data.batches_per_epoch) == (96, 2)
    with pytest.raises(SetupError, match=r"Leave out rollout\.steps"):
        fit(tiny("Counter", 4), 1, steps=5, data={"collector": make})


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_datamodules_collector_may_be_used_during_and_after_training(workers):
    batches = []
    take = LambdaCallback(
        on_train_batch_end=lambda t, *_: batches.append(t.datamodule.collector.next())
    )
    run = fit(tiny("Counter", 4), 3, steps=5, workers=workers, max_lag=0, callbacks=[take])
    assert [batch.shape for batch in batches] == [(4, 5)] * 3
    assert all(rollout.restarted.all() for rollout in run.rollouts)

    collector = run.trainer.datamodule.collector
    outer = voltrl.CollectorDataModule(collector, epoch_steps=40)
    assert [batch.shape for batch in outer.train_dataloader()] == [(4, 5)] * 2
    assert outer.progress.env_steps == 40
    collector.shutdown()
    assert multiprocessing.active_children() == []


def test_shutting_down_closes_the_environments():
    source = RolloutCollector(LAB, range(4), 1, policy_for(LAB))
    assert Lab.open
    source.torchrl_collector.shutdown()
    assert not Lab.open
