"""The solvers of the class heads against closed forms and SciPy, and the mean in a box against pixels."""

import pytest
import torch
from scipy.optimize import minimize
from torch.nn import functional as F

from open_vocab.descriptors import box_means
from open_vocab.solvers import logistic, ridge


@pytest.mark.parametrize("seed", range(3))
def test_each_column_is_its_own_ridge_regression(seed):
    torch.manual_seed(seed)
    inputs, targets, weights = torch.randn(40, 6), torch.randn(40, 3), torch.rand(40, 3) * torch.tensor([0, 1, 50])
    for column, found in enumerate(ridge(inputs, targets, weights, 0.5).T):
        weighted = inputs.T * weights[:, column]
        wanted = torch.linalg.solve(weighted @ inputs + 0.5 * torch.eye(6), weighted @ targets[:, column])
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("marked", [1.0, 0.7])
def test_the_logistic_regression_finds_scipys_minimum(marked):
    torch.manual_seed(0)
    inputs, offsets = torch.randn(60, 4).double(), torch.randn(60, 1).double()
    positive, ones = (inputs[:, :1] + torch.randn(60, 1) > 1).double(), torch.ones(60, 1).double()

    def loss(weights):
        chance = (F.pad(inputs, (0, 1), value=1) @ torch.tensor(weights)[:, None] + offsets).sigmoid()
        return float(
            -(positive * chance.log() + (1 - positive) * (1 - marked * chance).log()).sum() + weights @ weights / 2
        )

    found = logistic(inputs, ones[None], offsets, positive, 1 - positive, marked * ones, ones[:5])
    assert found[:, 0].tolist() == pytest.approx(minimize(loss, [0.0] * 5).x.tolist(), abs=2e-3)


def test_a_boxs_mean_is_that_of_its_pixels():
    patches = torch.arange(24.0).reshape(1, 2, 3, 4)
    pixels = F.interpolate(patches, (30, 40))[0, :, 5:22, 8:36]
    box = torch.tensor([22 / 40, 13.5 / 30, 28 / 40, 17 / 30]).reshape(1, 1, 1, 4)
    torch.testing.assert_close(box_means(patches, box).flatten(), pixels.mean((1, 2)))
