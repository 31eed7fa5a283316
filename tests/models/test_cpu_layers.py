import copy

import pytest
import torch
from mmdet.models.backbones import ResNet
from torch import nn

from mmground.engine.conv_bn_fusion import shallow_copy
from mmground.engine.onednn_attention import onednn_attention
from mmground.models import cpu_layers
from mmground.models.cpu_layers import FoldedBottleneck, WideConv, WideLinear, in_best_layout, use_cpu_layers
from mmground.toolkit.deploy.tracing import trace
from mmground.utils import hardware
from resc.layers import PointwiseConv

pytestmark = pytest.mark.skipif("avx2" not in hardware.cpu_flags(), reason="this is no x86 CPU with AVX2")


@pytest.fixture(autouse=True)
def every_product_is_large(monkeypatch):
    for limit in ("_LEAST_PRODUCTS", "_LEAST_CHANNELS", "_LEAST_CELLS"):
        monkeypatch.setattr(cpu_layers, limit, 0)
    monkeypatch.setattr(cpu_layers, "_IS_AVX2_ONLY", True)
    torch.manual_seed(0)


def results(model, values):
    """The output, and the gradients of the input and of the trained weights."""
    values = values.detach().requires_grad_()
    output = model(values)
    output = output[-1] if isinstance(output, tuple) else output
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [output, *torch.autograd.grad(output.sin().sum(), [values, *trained])]


def assert_as_in_float64(model, values):
    expected = results(copy.deepcopy(model).double(), values.double())
    use_cpu_layers(model)
    for value, truth in zip(results(model, values), expected, strict=True):
        assert (value - truth).norm() <= 2e-5 * truth.norm()


@pytest.mark.parametrize("bias", [False, True])
def test_linear_layers_give_the_output_and_gradients_of_float64(bias):
    for values in (torch.randn(30, 2, 7, 9).permute(1, 2, 3, 0), torch.randn(70, 30), torch.randn(30)):
        model = nn.Sequential(nn.Linear(30, 56, bias=bias), nn.ReLU(inplace=True), nn.Linear(56, 4))
        assert_as_in_float64(model, values)
        assert type(model[0]) is WideLinear
    assert type(model(torch.randn(70, 30)).grad_fn).__name__ == "_LinearBackward"


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    "options",
    [
        *({}, {"stride": 2}, {"stride": (3, 2), "padding": (0, 2), "bias": False}, {"padding": 2}, {"padding": "same"}),
        *({"groups": 2}, {"bias": False}, {"dilation": 2}, {"padding_mode": "reflect"}),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_convolutions_give_the_output_and_gradients_of_float64(size, options, layout):
    conv = nn.Conv2d(6, 10, size, **{"padding": size // 2, **options})
    model = nn.Sequential(conv, nn.ReLU(inplace=True), PointwiseConv(10, 3))
    assert_as_in_float64(model, torch.randn(2, 6, 11, 13).contiguous(memory_format=layout))
    assert [type(model[0]), type(model[2])] == [WideConv, PointwiseConv]
    if size == 3 and not options:
        assert type(conv(torch.randn(1, 6, 8, 8)).grad_fn).__name__ == "_WinogradConvBackward"
    if "stride" in options:
        maps = torch.randn(1, 6, 8, 8).contiguous(memory_format=torch.channels_last)
        (output := conv(maps)).sum().backward()  # the pixels need no gradient
        assert type(output.grad_fn).__name__ == "_ProductConvBackward" and conv.weight.grad.any()


@pytest.mark.parametrize(
    "options",
    [{}, {"avg_down": True, "style": "caffe"}, {"norm_cfg": dict(type="BN", requires_grad=False), "frozen_stages": 1}],
)
def test_folded_norms_give_the_output_and_gradients_of_float64_and_never_run(options):
    model = ResNet(50, base_channels=4, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,), **options)
    model.train()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.running_var, norm.running_mean, norm.weight.data, norm.bias.data):
                tensor.uniform_(0.3, 1)
    pixels = in_best_layout(torch.randn(2, 3, 40, 56), model)
    assert_as_in_float64(model, pixels)
    calls = []
    model.layer2[0].norm1.register_forward_hook(lambda *_: calls.append(1))
    model(pixels)
    assert type(model.layer2[0]) is FoldedBottleneck and not calls
    model.layer2[0].downsample[-1].train()
    model(pixels)
    assert model.layer2[0].downsample[-1].num_batches_tracked == len(calls) == 1


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": torch.eye(40).bool()}])
def test_attention_gives_the_output_of_float64(options, monkeypatch):
    monkeypatch.setattr("mmground.engine.onednn_attention._IS_FASTER", True)
    inputs = torch.randn(3, 2, 40, 4, 8).transpose(2, 3)
    with onednn_attention(inputs):
        output = nn.functional.scaled_dot_product_attention(*inputs, **options)
    expected = nn.functional.scaled_dot_product_attention(*inputs.double(), **options)
    torch.testing.assert_close(output, expected.float())


def test_tracing_and_autocast_get_the_plain_layer():
    layer, values = nn.Linear(256, 256), torch.randn(2, 100, 256)
    use_cpu_layers(layer)
    graph = trace(layer, lambda x: [layer(x)], {"x": values}, ["y"], {})
    assert "MatMul" in {node.op_type for node in graph.model.graph.node}
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(values).dtype == torch.bfloat16


def test_a_detector_gets_the_layers_when_it_trains_and_keeps_its_keys(build):
    model, _ = build("resc")
    keys = list(model.state_dict())
    assert nn.Linear not in set(map(type, model.train().modules()))
    assert list(model.state_dict()) == keys


def test_only_the_inferencers_copy_is_changed(open_model):
    assert WideLinear in set(map(type, open_model.stages.model.backbone.modules()))
    assert WideLinear not in set(map(type, shallow_copy(open_model.model).modules()))
