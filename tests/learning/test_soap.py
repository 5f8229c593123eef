from copy import deepcopy

import pytest
import torch
from harness import fit, tiny
from torch import nn

from voltrl.learning import soap


def optimizer_for(module, lr=0.01, max_dim=100):
    return soap.SOAP([{"params": layer} for layer in soap.layers(module)], lr, max_dim)


def descend(module, optimizer, inputs, targets, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (module(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def problem(seed):
    """Least squares, with inputs that nearly repeat each other and are far from centred."""
    torch.manual_seed(seed)
    sources, mixing = torch.randn(256, 8), torch.linalg.qr(torch.randn(8, 8)).Q
    inputs = sources * torch.logspace(0, -1.5, 8) @ mixing + 2
    return nn.Linear(8, 3), inputs, sources @ torch.randn(8, 3) / 30


def test_with_nothing_rotated_it_is_adam():
    ours, *data = problem(0)
    theirs = deepcopy(ours)
    descend(ours, optimizer_for(ours, max_dim=1), *data, 30)
    descend(theirs, torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99)), *data, 30)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_it_fits_a_network_better_than_adam_does_at_any_rate(seed):
    torch.manual_seed(seed)
    teacher, start = (nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3)) for _ in "ab")
    batches = torch.randn(200, 64, 8) * torch.logspace(0.5, -1, 8) @ torch.randn(8, 8) / 2 + 1
    targets = teacher(batches).detach()

    def error(make_optimizer, lr):
        student = deepcopy(start)
        optimizer = make_optimizer(student, lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        for batch in zip(batches, targets, strict=True):
            descend(student, optimizer, *batch, 1)
            schedule.step()
        return (student(batches) - targets).square().mean().item()

    def adam(module, lr):
        return torch.optim.Adam(module.parameters(), lr)

    assert error(optimizer_for, 0.03) < min(error(adam, lr) for lr in (0.003, 0.01, 0.03, 0.1))


def test_its_bases_are_the_eigenvectors_of_the_gradients_covariance():
    layer = nn.Linear(3, 2, bias=False)
    optimizer = optimizer_for(layer)
    left, right = torch.tensor([0.6, 0.8]), torch.tensor([2.0, -1, 2]) / 3
    for _ in range(20):
        layer.weight.grad = left.outer(right)
        optimizer.step()
    for side, direction in {"left": left, "right": right}.items():
        basis = optimizer.state[layer.weight][f"{side}_basis"]
        assert float(basis[:, 0] @ direction) ** 2 == pytest.approx(1, abs=1e-5)
        torch.testing.assert_close(basis.T @ basis, torch.eye(len(basis)))


def test_it_goes_on_exactly_from_its_state():
    whole, *data = problem(0)
    halves = deepcopy(whole)
    descend(whole, optimizer_for(whole), *data, 50)
    descend(halves, first := optimizer_for(halves), *data, 25)
    (second := optimizer_for(halves)).load_state_dict(deepcopy(first.state_dict()))
    descend(halves, second, *data, 25)
    assert whole.weight.equal(halves.weight)


def test_every_kind_of_weight_is_trained_once_and_a_frozen_one_not_at_all():
    parts = [nn.Conv2d(2, 3, 2), nn.Conv1d(2, 3, 2), nn.GRUCell(2, 3), nn.LayerNorm((2, 3))]
    parts += [nn.Embedding(4, 3), nn.Linear(3, 4), nn.PReLU(), nn.Linear(2, 2)]
    module = nn.ModuleList(parts).to(memory_format=torch.channels_last)
    module.temperature = nn.Parameter(torch.ones(()))
    parts[5].weight = parts[4].weight
    parts[7].weight.requires_grad_(False)
    before, optimizer = deepcopy(module), optimizer_for(module)
    sum(weight.sum() for weight in module.parameters()).backward()
    optimizer.step()
    for old, new in zip(before.parameters(), module.parameters(), strict=True):
        torch.testing.assert_close(old - new, torch.full_like(old, 0.01 * new.requires_grad))


def test_a_layer_without_gradients_stays_where_it_is():
    layer = nn.Linear(3, 2)
    before, optimizer = layer.weight.clone(), optimizer_for(layer)
    for _ in range(25):
        layer.weight.grad = torch.zeros(2, 3)
        optimizer.step()
    assert layer.weight.equal(before)


@pytest.mark.parametrize(
    ("optimizer", "factors"),
    # Under SOAP: the actor's layers, the critic's, the Gaussian's spread, and the two heads.
    [("soap", [1, 0.5, 3, 1.5, 0.5, 1, 3]), ("adam", [1, 3])],
)
def test_rates_follow_the_width_and_a_separate_critic_learns_faster(optimizer, factors):
    algo = {"optimizer": optimizer, "lr": 0.002, "lr_schedule": "constant"}
    run = fit(tiny("Aim", space="box"), 1, algo=algo, policy={"hidden": [256, 8]})
    rates = [group["lr"] for group in run.trainer.optimizers[0].param_groups]
    assert rates == pytest.approx([0.002 * factor for factor in factors])
    assert run.column("learn/lr") == [0.002]
