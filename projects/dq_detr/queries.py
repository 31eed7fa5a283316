"""The decoder's queries, and the paper's way to start them."""

from dataclasses import dataclass
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from dq_detr.memory import Memory
from mmground.models.targets import Targets


@dataclass
class Queries:
    """Q pairs for each of B texts. A pair has M members: the image query, then the text query if M is 2."""

    content: Tensor  # (B, M, Q, C)
    anchors: Tensor  # (B, Q, 4) cx, cy, w, h as fractions of the image
    text_anchors: Tensor | None = None  # (B, Q, 4) the text queries' positions, when a pair does not share one
    may_attend: Tensor | None = None  # (B, Q, Q) True where the row's pair sees the column's; None when all do
    phrase_prior: Tensor | None = None  # (B, Q, T) added to the phrase logits
    pair_bias: Tensor | None = None  # (B, heads, Q, Q) added to the self-attention's logits, in place of `may_attend`


class QueryStart(nn.Module):
    """How queries start. A subclass takes the arguments of `LearnedQueries`, and gives `forward` as that does."""

    any_size = False

    def read(self, memory: Memory) -> Any:
        """Return what both `forward` and `loss` need; they get it as `reading`."""

    def loss(self, memory: Memory, reading: Any, targets: Targets) -> dict[str, Tensor]:
        """Return this part's own losses by name, as scalars."""
        return {}


@MODELS.register_module()
class LearnedQueries(QueryStart):
    """The paper's learned queries: content vectors and anchor boxes, the same for every input.

    Args:
        num_queries, num_members: Q pairs of M members.
        any_size: Draw the anchors as DN-DETR does; see `random_anchors`.
    """

    def __init__(self, embed_dims: int, num_queries: int, num_members: int, any_size: bool = False) -> None:
        super().__init__()
        self.any_size = any_size
        self.content = nn.Parameter(0.02 * torch.randn(num_members, num_queries, embed_dims))
        self.anchor_logits = nn.Parameter(random_anchors(num_queries, any_size))

    def forward(self, memory: Memory, reading: None = None) -> Queries:
        """Return the first layer's queries for each of the B texts in `memory`."""
        batch = memory.texts.features.shape[0]
        return Queries(self.content.expand(batch, -1, -1, -1), self.anchor_logits.sigmoid().expand(batch, -1, -1))


def random_anchors(count: int, any_size: bool) -> Tensor:
    """(count, 4) logits of boxes spread over the image, with sides of any size, or from a tenth to a half of it."""
    if any_size:
        return torch.rand(count, 4).logit(1e-3)
    return torch.cat([torch.empty(count, 2).uniform_(0.05, 0.95), torch.empty(count, 2).uniform_(0.1, 0.5)], 1).logit()
