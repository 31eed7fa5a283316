import torch

import mmground.register  # noqa: F401
from mmground.engine.muon import MuonAdamW, orthogonalise


def test_singular_values_move_to_one_and_directions_stay():
    torch.manual_seed(0)
    matrices = torch.randn(3, 64, 32)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalise(matrices) @ right.mT
    assert (core - torch.eye(32)).abs().max() < 0.35
    torch.testing.assert_close(core, torch.diag_embed(core.diagonal(dim1=1, dim2=2)), atol=1e-3, rtol=0)


def test_small_parameters_follow_adamw():
    results = []
    for kind in (MuonAdamW, torch.optim.AdamW):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 12).view(3, 4).clone())
        optimiser = kind([weight], lr=0.1, weight_decay=0.05, betas=(0.9, 0.99))
        for _ in range(5):
            optimiser.zero_grad()
            (weight - 0.3).pow(4).sum().backward()
            optimiser.step()
        results.append(weight.detach())
    torch.testing.assert_close(*results)
