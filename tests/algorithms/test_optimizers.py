import torch

from voltrl.algorithms.optimizers import MuonAdam


def test_matrices_move_as_under_torchs_muon_and_the_rest_as_under_adam():
    ours = [torch.zeros(6, 20, requires_grad=True), torch.zeros(5, requires_grad=True)]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    optimizers = [
        MuonAdam(ours[:1], ours[1:], lr=0.1),
        torch.optim.Muon(theirs[:1], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[1:], lr=0.1),
    ]
    for _ in range(4):
        for weight, twin in zip(ours, theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    assert ours[0].abs().mean() > 0.03
    torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=0)
