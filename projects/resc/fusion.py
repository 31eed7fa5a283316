"""How a sub-query changes the visual feature (section 3.2), and the layer f2 between two rounds.

A fusion module has two steps. `prepare(visual)` does not see the text, so the first round runs it once for each
image. `forward(visual, prepared, sub_query)` takes (B, C, H, W) maps and a sub-query of shape (B, 1, 1, C), or
(B, H, W, C) when each cell has its own.
"""

from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from resc.layers import COORDINATE_CHANNELS, conv_block, conv_with_coordinates, modulated_norm


@MODELS.register_module()
class SubQueryModulation(nn.Module):
    """Modulate the visual feature by a sub-query: `v + ReLU(f1(v) * gamma + beta)` of Eq. 3.

    Args:
        with_coordinates: f1 also reads the cell's position, as in the authors' code.
    """

    def __init__(self, embed_dims: int, with_coordinates: bool = True) -> None:
        super().__init__()
        self.with_coordinates = with_coordinates
        self.conv = nn.Conv2d(embed_dims + COORDINATE_CHANNELS * with_coordinates, embed_dims, 1)
        self.scale_and_shift = nn.Linear(embed_dims, 2 * embed_dims)
        nn.init.kaiming_uniform_(self.conv.weight)
        nn.init.kaiming_uniform_(self.scale_and_shift.weight)

    def prepare(self, visual: Tensor) -> Tensor:
        """The convolution of f1; its instance norm is one step with the modulation."""
        convolve = conv_with_coordinates if self.with_coordinates else F.conv2d
        return convolve(visual, self.conv.weight, self.conv.bias)

    def forward(self, visual: Tensor, prepared: Tensor, sub_query: Tensor) -> Tensor:
        gamma, beta = self.scale_and_shift(sub_query).tanh().permute(0, 3, 1, 2).chunk(2, 1)
        return visual + modulated_norm(prepared, gamma, beta).relu()


@MODELS.register_module()
class ConcatConvFusion(nn.Module):
    """The "Concat-Conv" fusion of section 4.5: a 1x1 convolution of [visual; sub-query; coordinates], norm and ReLU.

    The 3x3 convolution that follows it in the paper is the rounds' f2.
    """

    def __init__(self, embed_dims: int, residual: bool = True, norm: str | None = "BN") -> None:
        super().__init__()
        self.embed_dims = embed_dims
        self.residual = residual
        block = conv_block(2 * embed_dims + COORDINATE_CHANNELS, embed_dims, norm=norm)
        self.weight = block.conv.weight
        self.bias = block.conv.bias
        self.norm = block.norm or nn.Identity()

    def prepare(self, visual: Tensor) -> Tensor:
        return conv_with_coordinates(visual, self.weight, self.bias)

    def forward(self, visual: Tensor, prepared: Tensor, sub_query: Tensor) -> Tensor:
        text = F.linear(sub_query, self.weight[:, self.embed_dims : 2 * self.embed_dims, 0, 0])
        fused = self.norm(prepared + text.permute(0, 3, 1, 2)).relu()
        return visual + fused if self.residual else fused


@MODELS.register_module()
class ConvRefine(nn.Sequential):
    """The paper's f2: a 3x3 convolution, batch norm and ReLU."""

    def __init__(self, embed_dims: int, norm: str | None = "BN") -> None:
        super().__init__(conv_block(embed_dims, embed_dims, 3, norm))
