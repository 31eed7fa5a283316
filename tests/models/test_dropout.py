"""The CPU's own dropout and attention, against PyTorch's."""

import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torch.nn import functional as F

from mmground.models.cpu_layers import QuickDropout, use_cpu_layers
from mmground.models.layers import attend, run_layer, zero_at_random


@pytest.mark.parametrize("rate", [0.05, 0.1, 0.5])
def test_dropout_zeroes_its_share_independently_and_scales_the_rest(rate):
    torch.manual_seed(0)
    use_cpu_layers(layer := nn.Dropout(rate))
    values = torch.ones(7, 301, 103).transpose(0, 2).requires_grad_()
    (output := layer(values)).sum().backward()
    dropped = output.flatten() == 0
    assert type(layer) is QuickDropout and output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert binomtest(int(dropped.sum()), len(dropped), rate).pvalue > 0.001
    assert binomtest(int((dropped[:-1:2] & dropped[1::2]).sum()), len(dropped) // 2, rate**2).pvalue > 0.001
    assert torch.equal(values.grad, output) and layer.eval()(values) is values


def test_the_seed_of_pytorch_decides_the_mask_also_when_a_layer_is_recomputed():
    values, gradients = torch.randn(5, 40, requires_grad=True), []
    for recompute in (False, True):
        torch.manual_seed(3)
        gradients += torch.autograd.grad(
            run_layer(lambda x: zero_at_random(x, 0.3).sin(), recompute, values).sum(), values
        )
    assert torch.equal(*gradients)
    assert not torch.equal(zero_at_random(values, 0.3), zero_at_random(values, 0.3))


@pytest.mark.parametrize("kind", ["none", "visible", "bias"])
@pytest.mark.parametrize(("dtype", "dropout", "tolerance"), [(torch.float32, 1e-9, 1e-5), (torch.bfloat16, 0, 2e-2)])
def test_attention_in_training_has_the_output_and_gradients_of_pytorch(kind, dtype, dropout, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, *shape).to(dtype).requires_grad_() for shape in ((5, 16), (9, 16), (9, 8))]
    masks = {"visible": (torch.rand(2, 1, 5, 9) > 0.4) | (torch.arange(9) == 0), "bias": torch.randn(2, 3, 5, 9)}
    exact = [each.detach().float().requires_grad_() for each in inputs]
    expected = F.scaled_dot_product_attention(*exact, masks.get(kind)).transpose(1, 2).flatten(2)
    output = attend(*inputs, masks.get(kind), dropout)
    found = [output, *torch.autograd.grad(output.sin().sum(), inputs)]
    for value, truth in zip(found, [expected, *torch.autograd.grad(expected.sin().sum(), exact)], strict=True):
        assert (value - truth).norm() <= tolerance * truth.norm()


def test_attention_with_dropout_is_right_on_average():
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 1, 6, 4, requires_grad=True) for _ in range(3))
    mean = attend(*(each.expand(20_000, -1, -1, -1) for each in (query, key, value)), dropout=0.3).mean(0)
    assert torch.allclose(mean, F.scaled_dot_product_attention(query, key, value)[0, 0], atol=0.02)
