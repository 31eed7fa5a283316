"""Query pairs that start at a frozen detector's proposals, with features of their spatial relations."""

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.decoder import Placement
from dq_detr.extensions.text_queries import HIDDEN, pick
from dq_detr.memory import Memory
from dq_detr.queries import Queries, QueryStart
from mmground.models.layers import Attention, mlp
from open_vocab.candidates import Proposals
from open_vocab.indexing import indices

RELATIONS, CLUES = 6, 47


def relations(boxes: Tensor, others: Tensor) -> Tensor:
    """(B, Q, K, 6): IoU, the share of each box in the other, and which way the other's centre and size lie."""
    box, other = boxes[:, :, None], others[:, None]
    sides = (torch.minimum(box[..., 2:], other[..., 2:]) - torch.maximum(box[..., :2], other[..., :2])).clamp(min=0)
    box_size, size = ((each[..., 2:] - each[..., :2]).clamp(min=1e-3) for each in (box, other))
    shared, box_area, area = (each[..., :1] * each[..., 1:] for each in (sides, box_size, size))
    away = (other[..., :2] + other[..., 2:] - box[..., :2] - box[..., 2:]) / (box_size + size)
    overlaps = [shared / (box_area + area - shared), shared / box_area, shared / area]
    return torch.cat([*overlaps, (2 * away).tanh(), (area.log() - box_area.log()).tanh()], -1)


def rival_clues(proposals: Proposals, related: Tensor, is_same: Tensor) -> Tensor:
    """(B, Q, 15): how likely the phrase has no other object to each side, above, below, larger or smaller."""
    count = related.shape[2]
    beats = (proposals.ranks[:, None, :count] < proposals.ranks[..., None]) & is_same
    covered = (related[..., :3] * beats[..., None]).amax(2)  # by better boxes of the phrase
    is_new = (1 - covered[:, :count, 1:].amax(-1).square()).clamp(min=0)
    is_other = is_same * (1 - related[..., 1:3].amax(-1).square()).clamp(min=0) * is_new[:, None]
    ways = torch.cat([related[..., 3:], -related[..., 3:]], -1).mul(2).clamp(0, 1)  # (B, Q, K, 6)
    logits, best = proposals.logits[:, :count], proposals.best_logits[:, :count]
    chances = torch.stack([logits.sigmoid(), (logits - best + 2).sigmoid()], 1)[:, None] * is_other[:, :, None]
    return torch.cat([covered, ((1 - 0.97 * chances).log() @ ways).exp().flatten(2)], -1)


@MODELS.register_module()
class ProposalQueries(QueryStart):
    """Starts a query pair at each proposal of a `ProposalEncoder`, with the frozen detector's score.

    Pairs look only at the first `num_queries` proposals, so those that training leaves out change nothing.
    """

    def __init__(self, embed_dims: int, num_queries: int, num_members: int, num_heads: int = 4) -> None:
        super().__init__()
        self.num_queries, self.num_members = num_queries, num_members
        self.phrase = nn.Sequential(nn.Linear(2 * embed_dims, embed_dims), nn.LayerNorm(embed_dims))
        self.gates = nn.Linear(embed_dims, 2 * embed_dims)
        self.clues = mlp(CLUES, embed_dims, embed_dims)
        self.seed = nn.Sequential(nn.Linear(3 * embed_dims, embed_dims), nn.LayerNorm(embed_dims))
        self.pair_bias = mlp(RELATIONS + 4, 12, num_heads)

    def forward(self, memory: Memory, proposals: Proposals) -> Queries:
        text, count = memory.texts.features, self.num_queries
        rows = indices(proposals.ends[:, :1], 0)
        shares = F.normalize(proposals.in_phrase.to(text.dtype), p=1, dim=-1)
        phrase = self.phrase(torch.cat([pick(text, rows, proposals.ends), shares @ text], -1))
        cell = pick(memory.tokens, rows if memory.images.index is None else memory.images.index[rows], proposals.cells)

        with torch.no_grad():
            anchors = bbox_xyxy_to_cxcywh(proposals.boxes).clamp(2e-3, 1)
            related = relations(proposals.boxes, proposals.boxes[:, :count])
            step = proposals.order[:, None, :count] - proposals.order[..., None]
            is_same = proposals.ends[:, None, :count] == proposals.ends[..., None]
            groups = torch.stack([is_same, step == -1, step == 1, ~is_same], 2)  # (B, Q, 4, K)
            weights = (proposals.logits - proposals.best_logits)[:, None, None, :count].exp() * groups
            nearby = (weights / (weights.sum(-1, keepdim=True) + 1e-3)) @ related
            logits = torch.stack([proposals.logits, proposals.best_logits], -1).clamp(min=-12) / 3
            alone = [logits, 1 / (1 + proposals.ranks[..., None]), 4 * anchors[..., :2] - 2, anchors[..., 2:].log() / 2]
            alone.append((proposals.logits - proposals.best_logits).exp()[..., None])
            clues = torch.cat([*alone, 2 * rival_clues(proposals, related, is_same), 2 * nearby.flatten(2)], -1)
            likely = (proposals.logits - proposals.best_logits).clamp(min=-6)[:, None, :count, None] / 3
            pairs = torch.cat([related, groups[:, :, :3].transpose(2, 3), likely.expand_as(related[..., :1])], -1)

        cell_gate, clue_gate = self.gates(phrase).chunk(2, -1)
        seed = self.seed(torch.cat([cell * (1 + cell_gate), self.clues(clues) * (1 + clue_gate), phrase], -1))
        bias = self.pair_bias(pairs).permute(0, 3, 1, 2)
        unseen = torch.full_like(proposals.logits[:, None, None, count:], HIDDEN).expand(*bias.shape[:3], -1)
        prior = proposals.logits[..., None] + shares.clamp(min=1e-4).log()
        return Queries(
            content=seed[:, None].expand(-1, self.num_members, -1, -1),
            anchors=anchors,
            phrase_prior=prior.masked_fill(~proposals.in_phrase, HIDDEN),
            pair_bias=torch.cat([bias, unseen.to(bias.dtype)], -1),
        )


@MODELS.register_module()
class TextAttention(Attention):
    """Cross-attention to the text alone, for queries that already hold their image features."""

    def __init__(self, embed_dims: int, num_heads: int, dropout: float, is_first: bool = False) -> None:
        super().__init__(embed_dims, num_heads, dropout)

    def read(self, queries: Tensor, placement: Placement, memory: Memory) -> Tensor:
        text = memory.texts.features
        return self(queries + placement.position, text, text, placement.sees_text[:, None])
