from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from hypothesis import given, strategies as st
from torch.distributions import Categorical, Normal

from voltrl.objectives.moments import moments_of
from voltrl.policies.encoders import MLP, Repeated
from voltrl.policies.heads import DiscreteHead, Gaussians, make_head
from voltrl.policies.inputs import make_input
from voltrl.policies.normalizers import ValueHead
from voltrl.settings import PolicySettings, SetupError


@given(st.lists(st.integers(1, 4), min_size=1, max_size=7), st.integers(0, 999))
def test_masked_choices_agree_with_torchs_distributions(counts, seed):
    torch.manual_seed(seed)
    head, features = DiscreteHead(3, MultiDiscrete(counts), []), 100 * torch.randn(20, 3)
    masks = [(torch.rand(20, n) < 0.5) | (torch.arange(n) == seed % n) for n in counts]
    ours = head(features, torch.cat(masks, 1))
    logits = head.linear(features).split(counts, 1)
    theirs = [
        Categorical(logits=x.where(m, -torch.inf)) for x, m in zip(logits, masks, strict=True)
    ]
    choice = ours.sample(None)
    torch.testing.assert_close(
        ours.log_prob(choice), sum(map(Categorical.log_prob, theirs, choice.T))
    )
    torch.testing.assert_close(ours.entropy(), sum(map(Categorical.entropy, theirs)))


def test_options_are_drawn_with_their_probabilities():
    head = DiscreteHead(1, MultiDiscrete([3]), [])
    head.linear.bias.data = torch.tensor([0.1, 0.3, 0.6]).log()
    drawn = head(torch.zeros(40_000, 1), None).sample(None)[:, 0]
    assert (drawn.bincount() / 40_000).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.01)


def test_gaussians_agree_with_torchs():
    mean, std = torch.randn(2).expand(20_000, 2), torch.tensor([0.1, 2])
    ours, theirs = Gaussians(mean, std.log()), Normal(mean, std)
    choice = ours.sample(None)
    torch.testing.assert_close(choice.std(0), std, rtol=0.03, atol=0)
    torch.testing.assert_close(ours.log_prob(choice), theirs.log_prob(choice).sum(1))
    torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(1))


def test_a_critic_that_has_learned_nothing_predicts_the_mean_return():
    head = ValueHead(4)
    head.update(moments_of(torch.tensor([10.0, 30.0])))
    assert head.normalizer.restore(head(torch.randn(2, 4))).tolist() == [20, 20]


def test_new_return_statistics_leave_the_predicted_values_alone():
    head, features = ValueHead(4), torch.randn(5, 4)
    torch.nn.init.normal_(head.linear.weight)
    before = head(features)
    head.update(moments_of(torch.tensor([10.0, 30.0])))
    assert head.normalizer(torch.tensor(40.0)) == pytest.approx(2)
    torch.testing.assert_close(head.normalizer.restore(head(features)), before)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 40, 50), (1, 2, 0)),
        ((40, 50, 3), (0, 1, 2)),
        ((2, 40, 50, 3), (1, 2, 0, 3)),
        ((2, 4, 40, 50), (2, 3, 0, 1)),
        ((2, 4, 40, 50, 3), (2, 3, 0, 1, 4)),
        ((40, 50), (0, 1)),
    ],
)
def test_images_are_transposed_and_not_reshaped(shape, axes):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    stage = make_input(Box(0, 255, shape, np.uint8), PolicySettings())
    prepared = stage(torch.tensor(image)[None], torch.float32)[0]
    np.testing.assert_allclose(prepared, image.transpose(axes).reshape(40, 50, -1) / 255, rtol=1e-6)


def test_pixels_are_standardised_with_a_floor_on_their_deviation():
    stage = make_input(
        Box(0, 255, (40, 40), np.uint8),
        PolicySettings(normalize_pixels=True, min_pixel_std=10 / 255),
    )
    frames = torch.full((3, 40, 40), 100, dtype=torch.uint8)
    frames[:, 0, :2] = torch.tensor([[0, 100], [80, 100], [120, 130]])
    stage.normalizer.update(stage.moments(frames, torch.tensor([0] * 13 + [1] * 13), lambda x: x))
    assert stage(frames[2:], torch.float32)[0, 0, :3, 0].tolist() == pytest.approx([2, 3, 0])


def test_initial_logits_run_straight_between_their_corners():
    head = DiscreteHead(1, MultiDiscrete([4, 2]), [[0, 3], [2, -1]])
    assert head.linear.bias.tolist() == [3, 1, -1, -1, 3, 1]


def test_rounding_for_acting_changes_nothing_where_rows_are_shared():
    torch.manual_seed(0)
    mlp = MLP([7, 64], "relu", PolicySettings())
    torch.nn.init.normal_(mlp[0].bias)
    table = Repeated(torch.randn(2, 4).bfloat16(), torch.tensor([0, 1, 1]))
    parts = [torch.randn(3, 3).bfloat16(), table]
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(mlp.on_parts(parts), deepcopy(mlp).bfloat16().on_parts(parts))


def test_a_standardised_number_is_cut_to_the_clip():
    space = Box(-np.inf, np.inf, (3,))
    prepare = make_input(space, PolicySettings(observation_clip=2))
    assert prepare(torch.tensor([[-9.0, 1, 9]]), torch.float32).tolist() == [[-2, 1, 2]]


def test_softsign_copies_follow_the_standardised_vector_and_are_not_centred():
    prepare = make_input(Box(-np.inf, np.inf, (1,)), PolicySettings(softsign_gains=[1, 3]))
    seen = torch.tensor([[4.0], [8.0]])
    prepare.normalizer.update(prepare.moments(seen, torch.arange(2), pooled=False))
    # The mean is 6 and the deviation 2.
    found = prepare(torch.tensor([[0.0], [2.0], [-3e38]]), torch.float32)
    assert prepare.shape == (3,)
    expected = [[-3, 0, 0], [-2, 1, 1.5], [-10, -20 / 11, -60 / 31]]
    torch.testing.assert_close(found, torch.tensor(expected))


def test_each_dimension_of_an_action_can_start_with_logits_of_its_own():
    settings = PolicySettings(initial_logits=[[0, 0, 2], [0, 2, 0], [2, 1, -1]])
    head = make_head(4, MultiDiscrete([3, 2, 2]), settings)
    assert head.linear.bias.tolist() == [2, 1, 0, 0, 0, -1, -1]
    with pytest.raises(SetupError, match="from 0 to 1"):
        make_head(4, MultiDiscrete([3, 2]), settings)
    with pytest.raises(SetupError, match="rising"):
        PolicySettings(initial_logits=[[0, 1], [0, 1, 1]])
    with pytest.raises(SetupError, match="finite"):
        PolicySettings(initial_logits=[[0, -np.inf], [1, 0]])
