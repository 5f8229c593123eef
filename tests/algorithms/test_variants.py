from copy import deepcopy

import pytest
import torch
from harness import fresh_policy, tiny

from voltrl.algorithms.es.collector import states_of_random_play
from voltrl.algorithms.es.variants import (
    Variants,
    actor_statistics,
    actor_weights,
    as_vector,
    set_batch_norms,
)
from voltrl.policies.normalizers import VirtualBatchNorm
from voltrl.settings import RiceSettings

IMAGES = {"conv": [[4, 3, 1]], "conv_features": 8, "impala_channels": [2, 3], "batch_norm": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (tiny("Aim", space="box"), {"recurrent": "gru", "layer_norm": True}),
        (tiny("Mixed"), {"recurrent": "lstm", "normalize_pixels": True, **IMAGES}),
        (tiny("Mixed"), {"encoder": "impala", **IMAGES}),
        (RiceSettings(num_regions=5, negotiation=True), {}),
    ],
)
@torch.no_grad()
def test_one_batched_pass_gives_what_each_set_of_weights_would(env, settings):
    policy = fresh_policy(env, critic="shared", hidden=[8], memory_size=4, **settings)
    states = states_of_random_play(env, [0], 6)["agents"]
    if policy.groups[0].memory_size:
        states["rnn_state"] = torch.randn(6, policy.groups[0].memory_size)
    copies = [deepcopy(policy) for _ in range(3)]
    replaced = [actor_weights(copy) | actor_statistics(copy) for copy in copies]
    for tensor in (tensor for named in replaced for tensor in named.values()):
        tensor += 0.1 * torch.randn_like(tensor)
    table = torch.stack([as_vector(named.values()) for named in replaced])
    variants = Variants(policy, actor_weights(policy) | actor_statistics(policy), table, True)
    # Tracing must hold on to neither these rows nor these weights.
    table *= 2
    variants.act("agents", states.view(3, 2).roll(1, 0).to_dict())
    table /= 2
    together, memories = variants.act("agents", states.view(3, 2).to_dict())
    for place, (copy, rows) in enumerate(zip(copies, states.view(3, 2), strict=True)):
        network, own = copy.groups[0], slice(2 * place, 2 * place + 2)
        given = (
            rows.get("action_mask", None),
            rows.get("rnn_state", None),
            [torch.zeros(2).bool()],
        )
        alone, memory = network.act(network.prepare(dict(rows)), *given)
        torch.testing.assert_close(together.mode()[own], alone.mode())
        torch.testing.assert_close(together.entropy()[own], alone.entropy())
        torch.testing.assert_close(None if memory is None else memories[place], memory)


def test_virtual_batch_norm_standardises_the_reference_batch_in_every_layer():
    network = fresh_policy(tiny("Mixed"), critic="shared", **IMAGES).groups[0]
    states = dict(states_of_random_play(tiny("Mixed"), [0], 50)["agents"])
    set_batch_norms(network, states)
    outputs = []
    for layer in network.modules():
        if isinstance(layer, VirtualBatchNorm):
            layer.register_forward_hook(lambda *call: outputs.append(call[2].detach().clone()))
    network.act(network.prepare(states))
    assert len(outputs) == 4
    for output in outputs:
        deviation, mean = torch.std_mean(output.transpose(0, 1).flatten(1), 1, correction=0)
        assert mean.abs().max() < 1e-3
        assert deviation.median() == pytest.approx(1, abs=0.01)
