"""Queries started from the text, which lets a small model learn in a few epochs."""

from dataclasses import dataclass

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.memory import Memory
from dq_detr.queries import Queries, QueryStart
from mmground.models.layers import mlp
from mmground.models.targets import Targets

HIDDEN = -1e4  # a logit that a softmax ignores and half precision can hold


@dataclass
class PhraseHeatMaps:
    """The phrases among T tokens, and a heat map over S image cells for each."""

    end_logits: Tensor  # (B, T) the token ends a phrase that has a box
    link_logits: Tensor  # (B, T) the token is in one phrase with the token before it
    phrase_logits: Tensor  # (B, T, T) log-probabilities over the tokens of each token's phrase
    phrases: Tensor  # (B, T, C) the feature of the phrase that ends at each token
    heat: Tensor  # (B, T, S) log-probabilities of where that phrase's boxes are centred


def pick(values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`values[rows, columns]` of a (B, L, C) tensor, by the operation with the cheapest backward pass."""
    flat = rows * values.shape[1] + columns
    return values.flatten(0, 1).index_select(0, flat.flatten()).reshape(*flat.shape, values.shape[2])


@MODELS.register_module()
class TextQueries(QueryStart):
    """Start the queries at the peaks of a heat map for each phrase, in place of `LearnedQueries`.

    The phrases are predicted from the text alone and never read from the labels, so CMAP stays fair.

    Args:
        cells_per_box: How many cells near a true box's centre learn to propose it.
    """

    def __init__(self, embed_dims: int, num_queries: int, num_members: int, cells_per_box: int = 4) -> None:
        super().__init__()
        self.num_queries = num_queries
        self.num_members = num_members
        self.cells_per_box = cells_per_box
        self.boundaries = mlp(embed_dims, embed_dims, 2)
        self.phrase = nn.Sequential(mlp(2 * embed_dims, embed_dims, embed_dims), nn.LayerNorm(embed_dims))
        self.heat_query = nn.Linear(embed_dims, embed_dims)
        self.gate = nn.Linear(embed_dims, embed_dims)
        self.seed = nn.Sequential(nn.Linear(2 * embed_dims, embed_dims), nn.LayerNorm(embed_dims))
        self.box = mlp(embed_dims, embed_dims, 4, start_small=True)
        self.confidence = nn.Linear(3, embed_dims)

    def read(self, memory: Memory) -> PhraseHeatMaps:
        text, is_word = memory.texts.features, memory.texts.is_word
        end_logits, link_logits = self.boundaries(text).float().unbind(-1)
        # Two tokens are in one phrase when every link between them holds.
        distance = F.softplus(-link_logits).cumsum(1)
        phrase_logits = -(distance[:, :, None] - distance[:, None]).abs()
        phrase_logits = phrase_logits.masked_fill(~is_word[:, None], HIDDEN).log_softmax(-1)
        phrases = self.phrase(torch.cat([text, phrase_logits.detach().exp() @ text], -1))
        heat = self.heat_query(phrases) @ memory.images.per_text(memory.tokens).transpose(1, 2)
        heat = (heat.float() * text.shape[-1] ** -0.5).masked_fill(~memory.is_image[:, None], HIDDEN).log_softmax(-1)
        return PhraseHeatMaps(end_logits, link_logits, phrase_logits, phrases, heat)

    def propose(
        self, memory: Memory, reading: PhraseHeatMaps, rows: Tensor, tokens: Tensor, cells: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The feature and the box of each (text, token, cell)."""
        image = pick(memory.tokens, rows if memory.images.index is None else memory.images.index[rows], cells)
        phrase = pick(reading.phrases, rows, tokens)
        seed = self.seed(torch.cat([image * (1 + self.gate(phrase)), phrase.expand_as(image)], -1))
        shift, size = self.box(seed).float().chunk(2, -1)
        size = (size - 0.5).sigmoid()
        centre = pick(memory.layout_per_text(memory.centres), rows, cells) + 0.25 * shift * size.detach()
        return seed, torch.cat([centre, size], -1)

    def forward(self, memory: Memory, reading: PhraseHeatMaps) -> Queries:
        heat = reading.heat.detach()
        grid = heat.reshape(heat.shape[0], heat.shape[1], *memory.images.maps[0].shape[-2:])
        grid = grid.contiguous(memory_format=torch.channels_last)  # pooling is several times faster so
        is_peak = (F.max_pool2d(grid, 3, 1, 1) == grid).flatten(2)
        # Measuring from each token's best cell gives every likely phrase a query, however diffuse its heat map.
        relative = heat - heat.amax(-1, keepdim=True)
        is_end = F.logsigmoid(reading.end_logits.detach()).masked_fill(~memory.texts.is_word, HIDDEN)
        merit = is_end[..., None] + relative - 4.0 * (~is_peak).float()
        best = merit.flatten(1).topk(self.num_queries).indices
        tokens, cells = best // heat.shape[2], best % heat.shape[2]

        rows = torch.arange(heat.shape[0], device=heat.device)[:, None]
        seed, anchors = self.propose(memory, reading, rows, tokens, cells)
        evidence = [is_end.gather(1, tokens), heat.flatten(1).gather(1, best), merit.flatten(1).gather(1, best)]
        content = seed + self.confidence(torch.stack(evidence, -1).clamp(min=-12) / 3)
        return Queries(
            content=content[:, None].expand(-1, self.num_members, -1, -1),
            anchors=anchors.detach().clamp(0.01, 1),
            phrase_prior=pick(reading.phrase_logits, rows, tokens),
        )

    def loss(self, memory: Memory, reading: PhraseHeatMaps, targets: Targets) -> dict[str, Tensor]:
        in_phrase, is_real = targets.tokens, targets.is_real  # (B, G, T), (B, G)
        length = in_phrase.shape[-1]
        last = (in_phrase * torch.arange(length, device=in_phrase.device)).argmax(-1)  # (B, G)
        ends_at = F.one_hot(last, length) * is_real[..., None]  # (B, G, T)
        is_linked = F.pad((in_phrase[..., 1:] & in_phrase[..., :-1]).any(1), (1, 0))
        boundaries = F.binary_cross_entropy_with_logits(
            torch.stack([reading.end_logits, reading.link_logits]),
            torch.stack([ends_at.sum(1) > 0, is_linked]).float(),
            weight=memory.texts.is_token.float(),
            reduction="sum",
        )

        # A Gaussian about the centre of each of the K real boxes. The boxes of one phrase share one unit of loss.
        rows, slots = targets.rows, targets.slots
        truth, last = targets.boxes[rows, slots][:, None], last[rows, slots]  # (K, 1, 4), (K,)
        offset = (memory.layout_per_text(memory.centres)[rows] - truth[..., :2]) / (0.1 * truth[..., 2:] + 0.015)
        wanted = (-0.5 * offset.square().sum(-1)).masked_fill(~memory.is_image[rows], HIDDEN).softmax(-1)  # (K, S)
        share = 1 / ends_at.sum(1)[rows, last]
        heat = -((wanted * pick(reading.heat, rows, last)).sum(-1) * share).sum()

        cells = torch.multinomial(wanted, self.cells_per_box, replacement=True)
        boxes = self.propose(memory, reading, rows[:, None], last[:, None], cells)[1]
        corners = bbox_cxcywh_to_xyxy(boxes), bbox_cxcywh_to_xyxy(truth.expand_as(boxes))
        error = 2 * (1 - bbox_overlaps(*corners, "giou", is_aligned=True)) + 3 * (boxes - truth).abs().sum(-1)
        box = (error.mean(-1) * share.sqrt()).sum()
        parts = {"boundary": boundaries, "heat": 2 * heat, "box": box}
        return {f"start.loss_{name}": value / targets.count for name, value in parts.items()}
