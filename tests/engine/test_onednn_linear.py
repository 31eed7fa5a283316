import pytest
import torch
from torch import nn

from mmground.engine.conv_bn_fusion import shallow_copy
from mmground.engine.onednn_linear import WideLinear, widen_linear_layers
from mmground.toolkit.deploy.tracing import trace
from mmground.utils import hardware

pytestmark = pytest.mark.skipif("avx2" not in hardware.cpu_flags(), reason="this is no x86 CPU with AVX2")


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_a_wide_layer_gives_the_product_in_float64(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(300, 256, bias=bool(seed)), nn.Linear(256, 4))
    widen_linear_layers(model)
    layer = model[0]
    assert [type(each) for each in model] == [WideLinear, nn.Linear]
    for values in (torch.randn(300, 2, 7, 9).permute(1, 2, 3, 0), torch.randn(70, 300), torch.randn(300)):
        expected = values.double() @ layer.weight.double().T + (layer.bias.double() if seed else 0)
        torch.testing.assert_close(layer(values), expected.float(), atol=1e-5, rtol=0)


def test_tracing_autocast_and_gradients_get_the_plain_layer():
    layer, values = nn.Linear(256, 256), torch.randn(2, 100, 256)
    widen_linear_layers(layer)
    graph = trace(layer, lambda x: [layer(x)], {"x": values}, ["y"], {})
    assert "MatMul" in {node.op_type for node in graph.model.graph.node}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert layer(values).dtype == torch.bfloat16
    layer(values).sum().backward()
    assert layer.bias.grad.tolist() == [200] * 256


def test_only_the_inferencers_copy_is_widened(open_model):
    assert WideLinear in set(map(type, open_model.stages.model.backbone.modules()))
    assert WideLinear not in set(map(type, shallow_copy(open_model.model).modules()))
