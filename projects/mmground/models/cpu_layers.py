"""Layers that are faster on a CPU. Each has the weights and the results of the layer that it replaces.

Large fp32 products run on oneDNN, because PyTorch's own choice, MKL, uses only half the width of AMD's cores.
"""

from typing import Any

import torch
from mmdet.models.backbones import Darknet, ResNet
from mmdet.models.backbones.resnet import Bottleneck
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from mmground.models.layers import is_mixed_precision, zero_at_random
from mmground.utils.hardware import cpu_flags

_LEAST_ROWS, _LEAST_PRODUCTS = 32, 64 * 256 * 256  # under these, the call costs more than it gains
_LEAST_CHANNELS, _LEAST_CELLS = 128, 4096  # under these, Winograd's transforms cost more than they save
_HAS_ONEDNN = "avx2" in cpu_flags() and torch.backends.mkldnn.is_available()
_IS_AVX2_ONLY = "avx512f" not in cpu_flags()
_WINOGRAD = (  # the transforms of the data, the filter (times 24) and the output
    [
        *([4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]),
        *([0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]),
    ],
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]],
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
)


def suits_onednn(values: Tensor, weight: Tensor) -> bool:
    """Whether `onednn_linear` can multiply these, and is faster than `F.linear`."""
    if not (_HAS_ONEDNN and values.is_cpu) or torch.jit.is_tracing():
        return False
    size, (outputs, inputs, *_) = values.numel(), weight.shape
    is_large = size >= _LEAST_ROWS * inputs and size * outputs >= _LEAST_PRODUCTS
    return is_large and values.dtype == weight.dtype == torch.float32 and not is_mixed_precision(values)


def onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None, axis: int = -1) -> Tensor:
    """`F.linear` along `axis` of `values`, for a (D, C) `weight`. The result has that axis last in memory."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return (_Linear.apply if torch.is_grad_enabled() else _product)(values, weight, bias, axis)


def _product(values: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    if axis != -1:
        return _product(values.movedim(axis, -1), weight, bias, -1).movedim(-1, axis)
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
        ctx.axis = axis
        ctx.save_for_backward(values, weight)
        return _product(values, weight, bias, axis).detach()  # no view, so that an activation may work in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        inputs, outputs = (each.movedim(ctx.axis, -1).flatten(0, -2) for each in (values, gradient))
        of_values = onednn_linear(gradient, weight.T, None, ctx.axis) if needed[0] else None
        of_weight = None
        if needed[1]:  # the left side is copied, so it should be the narrower one
            is_narrowing = len(weight) <= weight.shape[1]
            of_weight = onednn_linear(outputs.T, inputs.T) if is_narrowing else onednn_linear(inputs.T, outputs.T).T
        return of_values, of_weight, outputs.sum(0) if needed[2] else None, None


class _WinogradConv(torch.autograd.Function):
    """A 3x3 convolution whose backward pass is F(4x4, 3x3) of Lavin and Gray (2016), with a quarter of the products.

    The forward pass stays direct, because the transforms' rounding would move more inputs across a ReLU's edge.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return F.conv2d(maps, weight, bias, padding=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), (_, channels, height, width) = ctx.saved_tensors, gradient.shape
        data, kernel, output = (torch.kron(each, each).float() for each in map(torch.tensor, _WINOGRAD))
        padded = F.pad(gradient.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)  # (6, 6, N, H / 4, W / 4, D)
        cells = onednn_linear(data, tiles.reshape(36, -1).T).view(36, -1, channels)
        with torch.enable_grad():  # the maps' gradient is linear in the weight, so its adjoint is the weight's
            weight = weight.detach().requires_grad_()
            filters = (kernel.flip(1) / 24**2 @ weight.reshape(-1, 9).T).view(36, channels, -1)
            products = torch.stack([onednn_linear(left, right.T) for left, right in zip(cells, filters, strict=True)])
            blocks = onednn_linear(output, products.flatten(1).T).view(4, 4, *tiles.shape[2:5], -1)
            whole = blocks.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
            of_maps = whole[:, :height, :width].permute(0, 3, 1, 2)
        (of_weight,) = torch.autograd.grad(of_maps, weight, maps)
        return of_maps.detach(), of_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None


class _ProductConv(torch.autograd.Function):
    """A convolution whose weight gradient is a matrix product for each cell of the kernel.

    With channels last and only AVX2, oneDNN's own takes up to six times as long as the forward pass.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, conv: nn.Conv2d) -> Tensor:
        ctx.geometry = conv.stride, conv.padding
        ctx.save_for_backward(maps, weight)
        return conv._conv_forward(maps, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), (stride, padding), needed = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
        of_maps, _, of_bias = torch.ops.aten.convolution_backward(
            gradient, maps, weight, [len(weight)], stride, padding, [1, 1], False, [0], 1, [needed[0], False, needed[2]]
        )
        padded = F.pad(maps, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else maps
        windows = padded.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
        outputs = gradient.movedim(1, -1).flatten(0, 2).T
        cells = [outputs @ cell.flatten(0, 2) for row in windows.permute(4, 5, 0, 2, 3, 1) for cell in row]
        return of_maps, torch.stack(cells, -1).view_as(weight), of_bias if needed[2] else None, None


def _convolve(conv: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv` with other weights. On one thread, PyTorch would give a 1x1 convolution to MKL."""
    is_dense = (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
    if is_dense and isinstance(conv.padding, tuple) and maps.dim() == 4 and suits_onednn(maps, weight):
        shape, channels = (conv.kernel_size, conv.padding, conv.stride), min(weight.shape[:2])
        has_channels_last = maps.is_contiguous(memory_format=torch.channels_last)
        if shape == ((1, 1), (0, 0), (1, 1)) and has_channels_last:
            return onednn_linear(maps, weight.flatten(1), bias, 1)
        is_large = channels >= _LEAST_CHANNELS and maps.numel() >= _LEAST_CELLS * maps.shape[1]
        if shape == ((3, 3), (1, 1), (1, 1)) and is_large and weight.requires_grad:
            return _WinogradConv.apply(maps, weight, bias)
        if _IS_AVX2_ONLY and has_channels_last and channels >= _LEAST_CHANNELS // 4 and weight.requires_grad:
            return _ProductConv.apply(maps, weight, bias, conv)
    return conv._conv_forward(maps, weight, bias)


class WideLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return (onednn_linear if suits_onednn(input, self.weight) else F.linear)(input, self.weight, self.bias)


class WideConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input, self.weight, self.bias)


class QuickDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and 0 < self.p < 1:
            return zero_at_random(input, self.p).div_(1 - self.p)
        return super().forward(input)


class FoldedBottleneck(Bottleneck):
    """In training, batch norms with fixed statistics scale the weights, and not the much larger maps."""

    def forward(self, x: Tensor) -> Tensor:
        norms = (self.norm1, self.norm2, self.norm3, *(self.downsample or ())[-1:])
        if not (x.is_cpu and torch.is_grad_enabled() and all(map(_is_fixed, norms))):
            return super().forward(x)
        maps = _folded(self.conv1, self.norm1, x).relu_()
        maps = _folded(self.conv2, self.norm2, maps).relu_()
        if self.downsample:
            *pool, conv, norm = self.downsample
            x = _folded(conv, norm, pool[0](x) if pool else x)
        return _folded(self.conv3, self.norm3, maps).add_(x).relu_()


def _is_fixed(norm: nn.Module) -> bool:
    return isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats and not norm.training


def _folded(conv: nn.Conv2d, norm: Any, maps: Tensor) -> Tensor:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return _convolve(conv, maps, conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale)


def use_cpu_layers(model: nn.Module) -> None:
    """Change the layers' classes in place. On any other device, and in a trace, they do what they did before."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = WideLinear
        elif type(layer) is nn.Conv2d:
            layer.__class__ = WideConv
        elif type(layer) is nn.Dropout:
            layer.__class__ = QuickDropout
        elif type(layer) is Bottleneck and not any((layer.with_plugins, layer.dcn, layer.with_cp, layer.conv_cfg)):
            layer.__class__ = FoldedBottleneck


def in_best_layout(pixels: Tensor, backbone: nn.Module | None) -> Tensor:
    """A training batch, with channels last where that is known to spare a CPU's copies around each convolution."""
    is_faster = pixels.is_cpu and isinstance(backbone, ResNet | Darknet)
    return pixels.contiguous(memory_format=torch.channels_last) if is_faster else pixels
