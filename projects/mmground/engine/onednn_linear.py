"""Large linear layers on oneDNN. PyTorch's own choice for fp32, MKL, uses only half the width of AMD's cores."""

import torch
from torch import Tensor, nn

from mmground.models.layers import is_mixed_precision
from mmground.utils.hardware import cpu_flags

_LEAST_WEIGHTS, _LEAST_ROWS = 256 * 256, 64  # under these, the call costs more than it gains


class WideLinear(nn.Linear):
    def forward(self, values: Tensor) -> Tensor:
        is_plain = values.is_cpu and not (torch.jit.is_tracing() or torch.is_grad_enabled())
        is_large = is_plain and values.numel() >= _LEAST_ROWS * self.in_features
        if is_large and values.dtype == torch.float32 and not is_mixed_precision(values):
            return super().forward(values.contiguous().to_mkldnn()).to_dense()
        return super().forward(values)


def widen_linear_layers(model: nn.Module) -> None:
    """Change the layers in place, if they are on an x86 CPU. Their weights stay as they are."""
    if "avx2" in cpu_flags() and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= _LEAST_WEIGHTS:
                layer.__class__ = WideLinear
