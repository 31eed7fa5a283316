"""Two cheap ways to let each cell see the whole image: in the neck, and between the rounds."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmground.models.layers import attend, split_heads
from resc.layers import COORDINATE_CHANNELS, coordinate_map
from resc.neck import ReSCNeck


class SelfAttentionLayer(nn.Module):
    """A pre-norm transformer layer over (B, L, C), without dropout."""

    def __init__(self, embed_dims: int, num_heads: int, ffn_ratio: int = 2) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Sequential(nn.LayerNorm(embed_dims), nn.Linear(embed_dims, 3 * embed_dims))
        self.out = nn.Linear(embed_dims, embed_dims)
        self.ffn = nn.Sequential(
            nn.LayerNorm(embed_dims),
            nn.Linear(embed_dims, ffn_ratio * embed_dims),
            nn.ReLU(),
            nn.Linear(ffn_ratio * embed_dims, embed_dims),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (split_heads(part, self.num_heads) for part in self.qkv(tokens).chunk(3, -1))
        tokens = tokens + self.out(attend(query, key, value))
        return tokens + self.ffn(tokens)


@MODELS.register_module()
class AttentionNeck(ReSCNeck):
    """A `ReSCNeck` with `attention_layers` of self-attention among the cells. It runs once for each image."""

    def __init__(
        self, in_channels: int, out_channels: int, attention_layers: int = 2, num_heads: int = 4, **kwargs: Any
    ) -> None:
        super().__init__(in_channels, out_channels, **kwargs)
        self.attention = nn.Sequential(*(SelfAttentionLayer(out_channels, num_heads) for _ in range(attention_layers)))
        self.position = nn.Sequential(
            nn.Conv2d(COORDINATE_CHANNELS, out_channels, 1), nn.ReLU(), nn.Conv2d(out_channels, out_channels, 1)
        )

    def project(self, maps: Sequence[Tensor]) -> Tensor:
        visual = self.merge(self.projection(maps[-1], activate=False))  # a ReLU would waste half of a narrow map
        cells = (visual + self.position(coordinate_map(visual))).permute(0, 2, 3, 1)
        return self.attention(cells.flatten(1, 2)).reshape(cells.shape).permute(0, 3, 1, 2)


@MODELS.register_module()
class StripRefine(nn.Module):
    """A cheap replacement of `ConvRefine` that sees the whole image. It maps (B, C, H, W) to the same shape.

    The means of the rows and of the columns attend to each other, and each cell gets the results of its row and its
    column added. A box's edges can be read from just these two profiles.
    """

    def __init__(self, embed_dims: int, strip_dims: int = 64, num_heads: int = 2) -> None:
        super().__init__()
        self.reduce = nn.Linear(embed_dims, strip_dims)
        self.position = nn.Sequential(
            nn.Linear(COORDINATE_CHANNELS + 1, strip_dims), nn.ReLU(), nn.Linear(strip_dims, strip_dims)
        )
        self.attention = SelfAttentionLayer(strip_dims, num_heads)
        self.expand = nn.Linear(strip_dims, embed_dims)

    def forward(self, visual: Tensor) -> Tensor:
        membership = _strip_membership(visual)
        pooling = (membership / membership.sum(1, keepdim=True)).T
        is_row = (torch.arange(membership.shape[0], device=visual.device) < visual.shape[2]).to(visual.dtype)
        places = torch.cat([coordinate_map(visual)[0].flatten(1) @ pooling, is_row[None]])
        strips = (visual.flatten(2) @ pooling).transpose(1, 2)  # (B, H + W, C)
        context = self.expand(self.attention(self.reduce(strips) + self.position(places.T))).transpose(1, 2)
        cells = visual.flatten(2).flatten(0, 1)
        return torch.addmm(cells, context.flatten(0, 1), membership).reshape(visual.shape)


def _strip_membership(visual: Tensor) -> Tensor:
    """(H + W, H * W): 1 where a row, or after those a column, holds a cell."""
    height, width = visual.shape[-2:]
    cells = torch.arange(height * width, device=visual.device)
    in_row = cells // width == cells[:height, None]
    in_column = cells % width == cells[:width, None]
    return torch.cat([in_row, in_column]).to(visual.dtype)
