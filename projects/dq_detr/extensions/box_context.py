"""Two ways to tie a query to its anchor box: one to attend, and one to refine."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.decoder import LogitRefinement, Placement
from dq_detr.memory import Memory, filled_fraction
from dq_detr.queries import Queries
from mmground.models.features import padding_masks
from mmground.models.layers import Attention


def gaussian_bias(anchors: Tensor, centres: Tensor, num_heads: int) -> Tensor:
    """(B, heads, Q, S) attention logits that fall off around (B, Q, 4) anchors, from tight heads to wide ones."""
    scale = 1 / (anchors[..., 2:] + 0.05).square()
    middle = anchors[..., :2]
    # The squared distance, multiplied out, is one matrix product.
    terms = torch.cat([scale, -2 * scale * middle, (scale * middle.square()).sum(-1, keepdim=True)], -1)
    powers = torch.cat([centres.square(), centres, torch.ones_like(centres[..., :1])], -1)
    tightness = 12 * 0.25 ** torch.arange(num_heads, device=anchors.device, dtype=torch.float32)
    with torch.autocast(anchors.device.type, enabled=False):
        distance = terms.float() @ powers.float().transpose(1, 2)
    return (distance[:, None] * -tightness[:, None, None]).clamp(min=-30)  # lower values only give slow denormals


@MODELS.register_module()
class GaussianAttention(Attention):
    """A cheaper replacement of `AnchorAttention`: content only, with a Gaussian bias around the anchor."""

    def __init__(self, embed_dims: int, num_heads: int, dropout: float, is_first: bool = False) -> None:
        super().__init__(embed_dims, num_heads, dropout)

    def read(self, queries: Tensor, placement: Placement, memory: Memory) -> Tensor:
        text = memory.texts.features
        key = torch.cat([memory.images.per_text(self.k_proj(memory.tokens)), self.k_proj(text)], 1)
        value = torch.cat([memory.images.per_text(self.v_proj(memory.tokens)), self.v_proj(text)], 1)
        query = self.heads(self.q_proj(queries + placement.position))
        near = gaussian_bias(placement.anchors.detach(), memory.layout_per_text(memory.centres), self.num_heads)
        if memory.images.is_padding is not None:
            near = near.masked_fill(~memory.is_image[:, None, None], -torch.inf)
        words = torch.where(placement.sees_text, 0.0, -torch.inf)[:, None].expand(-1, self.num_heads, -1, -1)
        return self.attend(query, self.heads(key), self.heads(value), torch.cat([near, words], -1).to(query.dtype))


@MODELS.register_module()
class BoxSampler(LogitRefinement):
    """A box refinement that samples image features around each anchor, and moves a box relative to its size.

    Args:
        channels, points: The width of a sample, and the samples along each side of the grid.
        reach: How far the grid extends from the anchor's centre, as a share of its size.
    """

    def __init__(self, embed_dims: int, channels: int = 24, points: int = 5, reach: float = 0.65) -> None:
        super().__init__(embed_dims)
        self.reduce = nn.Linear(embed_dims, channels)
        self.gate = nn.Linear(embed_dims, 2 * channels)
        self.mix = nn.Linear(channels * points**2, embed_dims)
        self.geometry = nn.Linear(6, embed_dims)
        steps = torch.linspace(-reach, reach, points)
        self.grid: Tensor
        self.register_buffer("grid", torch.cartesian_prod(steps, steps), persistent=False)

    def look(self, content: Tensor, anchors: Tensor, queries: Queries, memory: Memory) -> Tensor:
        if queries.text_anchors is None:
            return content + self(content.mean(1), anchors, memory)[:, None]
        return torch.stack([content[:, 0] + self(content[:, 0], anchors, memory), content[:, 1]], 1)

    def move(self, anchors: Tensor, change: Tensor) -> Tensor:
        size = anchors[..., 2:]
        return torch.cat([anchors[..., :2] + 0.2 * change[..., :2] * size, size * (0.3 * change[..., 2:]).exp()], -1)

    def forward(self, query: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        """A (B, Q, C) update for (B, Q, C) queries."""
        images = memory.images
        level = images.per_text(self.reduce(images.maps[0].permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        points = anchors[:, :, None, :2] + self.grid * anchors[:, :, None, 2:]  # (B, Q, P, 2)
        points = points * memory.layout_per_text(filled_fraction(padding_masks(images)[0]))[:, None, None]
        if images.is_padding is not None:
            level = level * ~images.per_text(images.is_padding[0])[:, None]
        sampled = F.grid_sample(level.float(), 2 * points - 1, align_corners=False).permute(0, 2, 3, 1)
        scale, shift = self.gate(query)[:, :, None].chunk(2, -1)
        shape = torch.cat([4 * anchors - 2, anchors[..., 2:].log()], -1)
        return self.mix((sampled * (1 + scale) + shift).relu().flatten(2)) + self.geometry(shape)
