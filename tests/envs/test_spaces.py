"""Any ordinary space: it is learned as well as its tidy twin, or refused with the reason."""

import warnings
from copy import deepcopy
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from harness import fit, learn, sampled
from hypothesis import given, settings, strategies as st
from tiny_users import Cue, OneBuffer, Privileged, Shown, WithState
from torchrl.envs import GymWrapper

import voltrl
from voltrl.cli import main
from voltrl.envs.detecting import as_env_settings
from voltrl.envs.env_spec import AgentGroup, EnvSpec
from voltrl.policies.encoders import CNN
from voltrl.policies.inputs import conv_output_size
from voltrl.policies.stored import read_checkpoint
from voltrl.settings import EnvPoolSettings, PolicySettings, SetupError

slow = pytest.mark.slow
# In its first few steps on a handful of distinct inputs, Adam goes further than SOAP.
ADAM = {"optimizer": "adam", "lr_schedule": "constant"}


def trained(env, updates=5, lr=0.005, **options):
    return fit(
        as_env_settings(env),
        updates,
        steps=32,
        algo={"lr": lr, **options.pop("algo", {})},
        **options,
    )


def numbers(dtype, when_0, when_1, shape=(1,), bounded=False):
    kind = np.finfo if np.dtype(dtype).kind == "f" else np.iinfo
    bounds = (when_0, when_1) if bounded else (kind(dtype).min, kind(dtype).max)
    return Shown(Box(*bounds, shape, dtype), *(np.full(shape, x, dtype) for x in (when_0, when_1)))


def picture(dtype, low, high, dark, bright):
    views = np.full((2, 36, 36, 1), dark, dtype)
    views[0, :, :18] = views[1, :, 18:] = bright
    return Shown(Box(low, high, (36, 36, 1), dtype), *views)


def under(key):
    return Shown(Dict({key: Discrete(2)}), {key: 0}, {key: 1})


ITEM = Dict(kind=Discrete(3, start=1), size=Box(0, 9, ()))
TWINS = {
    "tiny": numbers(np.float32, 0, 1e-12),
    "huge": numbers(np.float32, 0, 1e30),
    "clock": numbers(np.float64, 1.7e12, 1.7e12 + 1),
    "counter": numbers(np.int64, 2**40, 2**40 + 1),
    "narrow": numbers(np.float32, 1000, 1000.01, bounded=True),
    "half": numbers(np.float16, -1, 1),
    "scalar": numbers(np.int8, -5, 5, ()),
    "six axes": numbers(np.uint32, 0, 1, (1, 2, 1, 2, 1, 2)),
    "flag": Shown(Box(0, 1, (1,), bool), [False], [True]),
    "hollow": Shown(Tuple([Box(0, 1, (0,)), Dict(), Discrete(2)]), ([], {}, 0), ([], {}, 1)),
    "words": Shown(Text(30), "put the key on the box", "put the box on the key"),
    "set": Shown(Sequence(Box(0, 9, (2,))), ([5, 1], [2, 2]), ([2, 2], [1, 5], [2, 2])),
    "empty set": Shown(Sequence(ITEM), (), ({"kind": 3, "size": 0},)),
    "stacked set": Shown(Sequence(ITEM, stack=True), *({"kind": [k], "size": [1]} for k in (1, 2))),
    "one buffer": OneBuffer,
    **{f"key {key!r}": under(key) for key in ("next", "done", "_reset", "a.b", "", "shape", 7)},
}
PICTURES = {
    "depth": picture(np.uint16, 0, 65535, 900, 1100),
    "metres": picture(np.float32, -np.inf, np.inf, 3e-7, 5e-7),
    "kelvin": picture(np.float64, 0, 1e4, 280, 300),
    "labels": picture(np.uint8, 0, 255, 0, 1),
}


@slow
@pytest.mark.parametrize("name", TWINS)
def test_an_untidy_observation_is_learned(name):
    run, env = trained(TWINS[name], algo=ADAM), TWINS[name]
    assert run.score == 4
    views = getattr(env, "views", ([0], [1]))
    assert [run.policy.predict(view)[0] for view in views] == [0, 1]
    if not isinstance(env.observation_space, Dict | Tuple) and name != "stacked set":
        assert run.policy.predict(list(views))[0].tolist() == [0, 1]


@slow
@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_of_any_scale_is_learned(name):
    small = {"conv": [[4, 8, 4], [4, 4, 2]], "conv_features": 32}
    assert trained(PICTURES[name], lr=0.002, policy=small).score == 4


@given(st.integers(36, 70), st.integers(36, 70))
@settings(max_examples=15)
def test_the_cnn_reads_every_pixel(height, width):
    conv = [[1, *layer[1:]] for layer in PolicySettings().conv]
    network = CNN((height, width, 1), PolicySettings(conv=conv, conv_features=1))
    for weight in network.parameters():
        torch.nn.init.ones_(weight)
    image = torch.ones(1, height, width, 1, requires_grad=True)
    network(image).backward()
    assert image.grad.all()
    assert network.dense[0].in_features <= np.prod(
        [conv_output_size(n, conv) + 1 for n in (height, width)]
    )


def test_a_set_is_read_in_any_order_and_up_to_its_limit():
    items = list(np.float32([[1, 2], [3, 4], [5, 6]]))
    env = as_env_settings(Shown(Sequence(Box(0, 9, (2,))), items, items[:2]))
    policy = fit(env, 1).policy
    assert policy.value(items) == pytest.approx(policy.value(items[::-1]))
    assert policy.value(items) != pytest.approx(policy.value(items[:2]))
    env.max_items = 2
    with pytest.raises(SetupError, match=r"3 items, and env\.max_items=2"):
        fit(env, 1)


class Hands(Cue):
    """Pays for the bit in each part of the action. The mask forbids the first option."""

    action_space = Dict(
        tool=Discrete(3, start=-1),
        rest=Tuple([Box(-1, 1, (1,)), Box(4, 5, (), np.uint8), Box(-500, 500, (1,), np.int32)]),
    )

    def info(self):
        return {"action_mask": {"tool": np.int8([0, 1, 1])}}

    def answer(self, action):
        assert action["tool"] != -1
        force, gear, count = action["rest"]
        parts = (action["tool"], force[0] > 0, gear - 4, count[0] > 0)
        return np.mean([part == self.bit for part in parts])

    def step(self, action):
        with warnings.catch_warnings(action="ignore"):
            return super().step(action)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"policy": {"recurrent": "gru"}, "workers": 1},
        {"kind": "a2c_per", "replay": {"warmup": 8}},
        {
            "kind": "es",
            "lr": 0.3,
            "algo": {"sigma": 0.3, "archive_size": 3, "omega_max": 0.1},
            "policy": {"hidden": []},
        },
    ],
    ids=["memory", "replay", "es"],
)
def test_a_mixed_action_is_learned_under_its_mask(options):
    run = trained(Hands, 14, **options)
    assert run.score == 4
    action, _ = run.policy.predict([[0], [1]], action_masks={"tool": [[0, 1, 1]] * 2})
    assert (action["tool"].tolist(), action["rest"][1].tolist()) == ([0, 1], [4, 5])
    assert [part.dtype for part in action["rest"]] == [np.float32, np.uint8, np.int32]


def test_probabilities_are_those_of_sampling_and_obey_the_mask():
    spec = EnvSpec({"agents": AgentGroup(Discrete(2), MultiDiscrete([2, 3]), masked=True)})
    policy = voltrl.Policy(spec, PolicySettings())
    head = policy.groups[0].action_head.linear
    head.weight.data.zero_()
    head.bias.data = torch.tensor([1, 3, 1, 5, 4.0]).log()
    mask = [1, 1, 1, 0, 1]
    wanted = [0.25, 0.75, 0.2, 0, 0.8]
    assert policy.action_probabilities(0, action_masks=mask) == pytest.approx(wanted)
    assert policy.action_probabilities([0, 1], action_masks=[mask] * 2).shape == (2, 5)
    assert np.exp(policy.log_prob(0, [1, 2], action_masks=mask)) == pytest.approx(0.6)


def test_a_continuous_action_has_a_density():
    policy = voltrl.Policy(
        EnvSpec({"agents": AgentGroup(Discrete(2), Box(0, 4, (1,)))}), PolicySettings()
    )
    policy.groups[0].action_head.linear.weight.data.zero_()
    # The upper bound is one deviation from the middle.
    assert policy.log_prob(0, [4]) == pytest.approx(-0.5 - np.log(2 * np.pi) / 2)
    with pytest.raises(SetupError, match="Use log_prob"):
        policy.action_probabilities(0)


class MaskShown(Cue):
    observation_space = Dict(action_mask=MultiBinary(3), bit=Cue.observation_space)
    action_space = Discrete(3)

    def see(self):
        return {"action_mask": np.int8([1, 1, 0]), "bit": super().see()}

    def answer(self, action):
        assert action != 2
        return super().answer(action)


@slow
def test_a_mask_in_the_observation_is_obeyed():
    policy = trained(MaskShown, 1).policy
    assert policy.action_probabilities({"action_mask": [1, 1, 0], "bit": [0]})[2] == 0


@slow
@pytest.mark.parametrize("name", ["Play2048-v1", "Game2048-v1"])
def test_envpools_masks_are_obeyed(name):
    steps = (
        fit(EnvPoolSettings(name, max_episode_steps=20), 1, steps=50)
        .rollouts[0]
        .groups["agents"]
        .steps
    )
    masks, taken = steps["action_mask"][steps["valid"]], steps["raw_action"][steps["valid"]]
    assert masks.gather(1, taken).all()
    assert not masks.all()


@slow
@pytest.mark.parametrize(("env", "hidden"), [(Privileged, ["rich"]), (WithState, None)])
def test_the_critic_alone_sees_what_is_for_it(env, hidden):
    changes = {"algo.gamma": 0} | ({"env.critic_only": hidden} if hidden else {})
    policy = learn(env, settings=changes).policy
    seen = [{"bit": [0], "rich": rich} if hidden else [0] for rich in (0, 1)]
    values = [policy.value(seen[rich], world=None if hidden else rich) for rich in (0, 1)]
    assert values == pytest.approx([0, 10], abs=1)
    assert policy.predict({"bit": [0]} if hidden else [0])[0] in (0, 1)


@slow
def test_minigrid_trains_as_it_comes():
    run = learn("MiniGrid-Empty-5x5-v0", 8192, settings={"eval.deterministic": False})
    assert run.score > 0.8
    observation, _ = gymnasium.make("MiniGrid-Empty-5x5-v0").reset(seed=0)
    value = run.policy.value(observation)
    assert value != run.policy.value(observation | {"mission": "pick up the key"})
    assert value != run.policy.value(observation | {"direction": 2})


class Anything(gymnasium.Env):
    def __init__(self, seen, action):
        self.observation_space, self.action_space = seen, action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space = deepcopy(self.observation_space)
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        with warnings.catch_warnings(action="ignore"):
            assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


def random_space(random, seen, depth=0):
    """One in about a dozen is of a kind that is not supported."""
    kinds = ["box", "box", "discrete", "multi", "binary"] * 3 + ["odd"] + ["text", "set"] * 2 * seen
    kind = random.choice(kinds + ["dict", "tuple"] * [14, 3, 0][depth])
    shape = tuple(random.integers(1, 4, random.integers(4)).tolist())
    if kind in ("dict", "tuple"):
        parts = [random_space(random, seen, depth + 1) for _ in range(random.integers(1, 4))]
        keys = random.permutation(["a", "a.b", "0", "next", "action", "é ü", "shape"]).tolist()
        return Tuple(parts) if kind == "tuple" else Dict(list(zip(keys, parts, strict=False)))
    if kind == "box":
        dtype = np.dtype(random.choice(["f2", "f4", "f8", "u1", "i1", "i4", "i8", "u2", "?"]))
        low, high = (0, 1) if dtype.kind == "b" else (3, random.choice([3, 9, 120]))
        if dtype.itemsize > 2 and random.random() < 0.5:
            low, high = (-np.inf, np.inf) if dtype.kind == "f" else (-(10**6), 10**6)
        return Box(low, high, shape, dtype.type)
    return {
        "discrete": lambda: Discrete(random.integers(1, 5), start=random.integers(-3, 3)),
        "multi": lambda: MultiDiscrete(random.integers(1, 4, shape or 1)),
        "binary": lambda: MultiBinary(shape or 1),
        "text": lambda: Text(6),
        "set": lambda: Sequence(random_space(random, False, 1), stack=random.random() < 0.5),
        "odd": lambda: OneOf([Discrete(2)]) if seen else Graph(Discrete(2), None),
    }[kind]()


def check_generated_spaces(seed, capsys):
    random = np.random.default_rng(seed)
    env = Anything(random_space(random, True), random_space(random, False))
    changes = {"rollout.steps": 8, "eval.episodes": 2, "policy.hidden": [4]}
    changes["policy.recurrent"] = random.choice(["none", "gru"])
    if any(kind in f"{env.observation_space} {env.action_space}" for kind in ("OneOf", "Graph")):
        with pytest.raises(SetupError, match=r"(OneOf|Graph).* is not supported"):
            learn(env, 64, settings=changes)
        return
    run = learn(env, 128, settings=changes)
    env.step(run.policy.predict(env.reset(seed=0)[0], deterministic=False)[0])
    # It writes nothing unless ONNX Runtime acts as the policy does.
    main(["export", "run"])
    assert "It agrees on 100.0%" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("seed", sampled(zip(range(8)), zip(range(3))))
def test_generated_spaces_train_predict_and_export_or_are_refused(seed, capsys):
    check_generated_spaces(seed, capsys)


@slow
def test_a_dict_action_is_learned_through_torchrl():
    class Both(Cue):
        action_space = Dict(tool=Discrete(2), count=Box(-1, 1, (1,), np.int64))

        def step(self, action):
            self.pay = float(action["count"].item() == 1)
            return Cue.step(self, action | {"tool": int(action["tool"])})

        def answer(self, action):
            return float(action["tool"] == self.bit)

    assert (
        trained(lambda: GymWrapper(Both(), categorical_action_encoding=True), 10, algo=ADAM).score
        == 4
    )


@slow
def test_a_checkpoint_of_format_1_keeps_its_way_of_reading_observations():
    space = Dict(action_mask=MultiBinary(2), depth=Box(0, 9, (40, 40, 1)))
    views = ({"action_mask": [0, 0], "depth": np.full((40, 40, 1), n)} for n in (1, 8))
    old = {"policy.conv_padding": False, "precision": "32-true", "algo.optimizer": "adam"}
    old |= {"algo.critic_lr_factor": 1, "env.obey_observed_mask": False, "rollout.steps": 2}
    env = Shown(space, *views)
    with patch.object(PolicySettings, "rescale_inputs", False):
        run = learn(env, 1, settings=old)
        value, scores = run.policy.value(env.views[1]), voltrl.evaluate(run, episodes=2)
    checkpoint = read_checkpoint(run)
    stored, policy = checkpoint["voltrl"], checkpoint["voltrl"]["policy"]
    del stored["algo"], stored["env"]["init_args"]["obey_observed_mask"]
    del policy["settings"]["conv_padding"], policy["rescale_inputs"]
    stored["format"], policy["layout"] = 1, policy.pop("env_spec")
    for rank in checkpoint["RolloutDataModule"]["ranks"]:
        rank["source"] = None
    torch.save(checkpoint, "old.ckpt")
    assert voltrl.load("old.ckpt").value(env.views[1]) == value
    assert voltrl.evaluate("old.ckpt", env, 2) == scores
    continued = fit(run.env, 2, steps=2, resume="old.ckpt").policy
    assert (continued.settings.conv_padding, continued.settings.rescale_inputs) == (False, False)


def test_a_long_set_can_be_read_at_every_nth_item():
    items = list(np.float32([[1, 2], [3, 4], [5, 6]]))
    env = as_env_settings(Shown(Sequence(Box(0, 9, (2,))), items, items[:2]))
    env.max_items = 5
    policy = fit(env, 1, policy={"set_items": 3}).policy
    first, skipped, third = items
    assert policy.value(items) == policy.value([first, skipped + 1, third])
    assert policy.value(items) != policy.value([first, skipped, third + 1])
