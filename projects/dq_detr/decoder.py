"""The decoder layer of the paper's Figure 4, and the paper's ways to attend and to refine a box."""

from dataclasses import dataclass
from typing import Any

import torch
from mmdet.models.layers import inverse_sigmoid
from mmdet.registry import MODELS
from torch import Tensor, nn

from dq_detr.memory import Memory
from dq_detr.queries import Queries
from mmground.models.layers import AddNorm, Attention, FeedForward, mlp, projection, sine_code


@dataclass
class Placement:
    """The positional parts of L queries: the members of all pairs, as one sequence."""

    anchors: Tensor  # (B, L, 4)
    position: Tensor  # (B, L, C) an MLP of the anchors' sine code
    sees_text: Tensor  # (B, L, T) the text mask: True where a token is visible
    may_attend: Tensor | None  # (B, 1, L, L) the self-attention's mask


def named_part(given: dict[str, Any] | None, papers: str, switch: bool | None, other: str) -> dict[str, Any]:
    """The config of a part. A switch overrules it, so that a config can turn off what it inherits."""
    if switch is not None:
        return {"type": other if switch else papers}
    return given or {"type": papers}


def visible_keys(memory: Memory, sees_text: Tensor) -> Tensor:
    """(B, 1, L, S + T). The text mask hides text keys only, so that no row is ever empty."""
    return torch.cat([memory.is_image[:, None].expand(-1, sees_text.shape[1], -1), sees_text], -1)[:, None]


@MODELS.register_module()
class AnchorAttention(Attention):
    """DAB-DETR's cross-attention: each head compares content with content and position with position.

    Another way to attend takes the same arguments and gives `read`, from (B, L, C) queries to their update.
    """

    def __init__(self, embed_dims: int, num_heads: int, dropout: float, is_first: bool) -> None:
        super().__init__(embed_dims, num_heads, dropout)
        self.q_sine_proj = projection(embed_dims, embed_dims)
        self.k_position_proj = projection(embed_dims, embed_dims, bias=False)
        self.reference_size = mlp(embed_dims, embed_dims, 2)
        # The first layer's content says nothing about the image yet: it adds the position, and cannot scale it.
        self.q_position_proj = projection(embed_dims, embed_dims) if is_first else None
        self.position_scale = None if is_first else mlp(embed_dims, embed_dims, embed_dims)

    def read(self, queries: Tensor, placement: Placement, memory: Memory) -> Tensor:
        half = queries.shape[-1] // 2
        modulation = self.reference_size(queries).sigmoid() / placement.anchors[..., 2:].clamp(min=1e-3)
        sine = sine_code(placement.anchors[..., :2], half) * modulation[..., None].expand(-1, -1, -1, half).flatten(2)
        content, image_key = self.q_proj(queries), self.k_proj(memory.tokens)
        key_position = self.k_position_proj(sine_code(memory.centres, half))
        if self.q_position_proj is not None:
            content, image_key = content + self.q_position_proj(placement.position), image_key + key_position
        if self.position_scale is not None:
            sine = sine * self.position_scale(queries)

        text = memory.texts.features
        text_key = self.k_proj(text)
        key = torch.cat([memory.images.per_text(image_key), text_key], 1)
        key_position = torch.cat([memory.layout_per_text(key_position), torch.zeros_like(text_key)], 1)
        value = torch.cat([memory.images.per_text(self.v_proj(memory.tokens)), self.v_proj(text)], 1)
        return self.attend(
            torch.cat([self.heads(content), self.heads(self.q_sine_proj(sine))], -1),
            torch.cat([self.heads(key), self.heads(key_position)], -1),
            self.heads(value),
            visible_keys(memory, placement.sees_text),
        )


@MODELS.register_module()
class LogitRefinement(nn.Module):
    """DAB-DETR's update of an anchor, in logit space. Each layer has its own; another way to refine is a subclass."""

    def __init__(self, embed_dims: int) -> None:
        super().__init__()

    def look(self, content: Tensor, anchors: Tensor, queries: Queries, memory: Memory) -> Tensor:
        """The (B, M, Q, C) content with whatever it should know of its anchors before the layer."""
        return content

    def move(self, anchors: Tensor, change: Tensor) -> Tensor:
        """The boxes that the box network's (B, Q, 4) output stands for."""
        return (inverse_sigmoid(anchors) + change).sigmoid()


class DecoderLayer(nn.Module):
    """Self-attention, mask-guided cross-attention and a feed-forward network, shared by both kinds of query."""

    def __init__(
        self,
        embed_dims: int,
        num_heads: int,
        feedforward_dims: int,
        dropout: float,
        is_first: bool,
        gaussian: bool = False,
        attention: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.self_attention = Attention(embed_dims, num_heads, dropout)
        sizes = {"embed_dims": embed_dims, "num_heads": num_heads, "dropout": dropout, "is_first": is_first}
        self.cross_attention = MODELS.build(
            sizes | named_part(attention, "AnchorAttention", gaussian or None, "GaussianAttention")
        )
        self.add_self = AddNorm(embed_dims, dropout)
        self.add_cross = AddNorm(embed_dims, dropout)
        self.ffn = FeedForward(embed_dims, feedforward_dims, dropout)

    def forward(self, queries: Tensor, placement: Placement, memory: Memory) -> Tensor:
        placed = queries + placement.position
        queries = self.add_self(queries, self.self_attention(placed, placed, queries, placement.may_attend))
        queries = self.add_cross(queries, self.cross_attention.read(queries, placement, memory))
        return self.ffn(queries)
