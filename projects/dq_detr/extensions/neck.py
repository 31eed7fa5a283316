"""A neck that does, once for an image, the work that a small model cannot afford for every caption."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from dq_detr.memory import cell_centres
from mmground.models.layers import Attention, mlp, sine_code


class ContextBlock(nn.Module):
    """A depthwise convolution, optionally self-attention, and a feed-forward network, on (N, H, W, C)."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.local = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.attention = Attention(width, num_heads, 0.0) if num_heads else None
        self.attention_norm = nn.LayerNorm(width) if num_heads else nn.Identity()
        self.ffn = nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width))

    def forward(self, cells: Tensor) -> Tensor:
        cells = cells + self.local(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        tokens = cells.flatten(1, 2)
        if self.attention is not None:
            normed = self.attention_norm(tokens)
            tokens = tokens + self.attention(normed, normed, normed)
        return (tokens + self.ffn(tokens)).reshape(cells.shape)


@MODELS.register_module()
class ContextNeck(nn.Module):
    """A neck that adds positions and image-wide context to the backbone's last map. It takes no padded images.

    Args:
        num_heads: One entry for each block: its attention heads, or 0 for a block without attention.
    """

    def __init__(self, in_channels: int, out_channels: int, num_heads: Sequence[int] = (4, 0)) -> None:
        super().__init__()
        self.project = nn.Linear(in_channels, out_channels)
        self.position = nn.Linear(66, out_channels)
        self.blocks = nn.Sequential(*(ContextBlock(out_channels, heads) for heads in num_heads))
        self.norm = nn.LayerNorm(out_channels)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor]:
        """Return one (N, out_channels, H, W) map, from the last of the backbone's `maps`."""
        cells = self.project(maps[-1].permute(0, 2, 3, 1))
        centres = cell_centres(torch.zeros_like(cells[:1, :, :, 0], dtype=torch.bool))
        position = self.position(torch.cat([sine_code(3 * centres, 32, 20), 8 * centres - 4], -1))
        cells = self.blocks(cells + position.reshape(cells[:1].shape))
        return (self.norm(cells).permute(0, 3, 1, 2),)
