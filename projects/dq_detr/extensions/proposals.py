"""A frozen detector's best boxes for each phrase, which become the anchors of the query pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.extensions.class_adapter import ClassAdapter
from dq_detr.extensions.phrase_finder import FoundPhrases, span_masks
from dq_detr.extensions.text_queries import HIDDEN, pick
from mmground.models import ImageFeatures, TextFeatures


@dataclass
class Proposals:
    """Q boxes for each of B texts. The phrases take turns, each with its best box first."""

    boxes: Tensor  # (B, Q, 4) xyxy fractions
    logits: Tensor  # (B, Q) the frozen detector's, calibrated
    best_logits: Tensor  # (B, Q) of the phrase's first box
    ranks: Tensor  # (B, Q) from 0, within the phrase
    cells: Tensor  # (B, Q) the cell that proposed the box
    ends: Tensor  # (B, Q) the phrase's last token
    in_phrase: Tensor  # (B, Q, T)
    certainty: Tensor  # (B, Q) that the phrase is one, against the text's likeliest

    def __getitem__(self, rows: Tensor) -> "Proposals":
        return Proposals(*(getattr(self, item.name)[rows] for item in fields(self)))


@dataclass
class ProposedTexts(TextFeatures):
    """Texts with their phrases and those phrases' proposals."""

    found: FoundPhrases = None  # type: ignore[assignment]
    proposals: Proposals = None  # type: ignore[assignment]
    cells: tuple[Tensor, Tensor] | None = None  # in place of proposals, for classes in training: see `cell_losses`


def distinct_boxes(logits: Tensor, boxes: Tensor, rows: Tensor, count: int, iou: float) -> tuple[Tensor, ...]:
    """The `count` best cells for each of M phrases, with their logits and boxes. Repeats of a better box come last.

    A box is the mean of those that overlap it, weighted by their scores. `logits` is (M, S), and `rows` says which
    of the (N, S, 4) boxes are each phrase's.
    """
    looked_at = count + max(count // 2, 32)  # more than are kept, since some repeat a better one
    values, cells = F.pad(logits, (0, looked_at), value=HIDDEN).topk(looked_at)
    cells = cells * (values > HIDDEN)
    boxes = pick(boxes, rows[:, None], cells)
    overlaps = bbox_overlaps(boxes.detach(), boxes.detach())
    values = values - 30 * (overlaps.triu(1).amax(1) > iou)
    weights = (overlaps > 0.6) * (logits.gather(1, cells).detach().sigmoid() + 1e-12)[:, None]
    values, order = values.topk(count)
    weights = weights.gather(1, order[..., None].expand(-1, -1, looked_at))
    return cells.gather(1, order), values, weights @ boxes / weights.sum(-1, keepdim=True).clamp(min=1e-20)


@MODELS.register_module()
class ProposalNeck(nn.Module):
    """Narrow a proposer's features to the decoder's width. Its keys and boxes pass as they are.

    Args:
        adapter: Arguments of a `ClassAdapter`. Its corrections become further keys, and its boxes a fourth map.
    """

    def __init__(
        self, in_channels: int, out_channels: int, dropout: float = 0.0, adapter: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.adapter = ClassAdapter(in_channels, **adapter) if adapter else None
        self.project = nn.Sequential(
            nn.Linear(in_channels, out_channels), nn.LayerNorm(out_channels), nn.Dropout(dropout)
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        features, keys, boxes = maps
        narrow = self.project(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        if self.adapter is None:
            return narrow, keys, boxes
        corrections, moved = self.adapter(features, keys, boxes)
        return narrow, torch.cat([keys, corrections], 1), boxes, moved


@MODELS.register_module()
class ProposalEncoder(nn.Module):
    """Join image and text as the frozen detector does: by the product of each cell's key and each phrase's vector.

    Args:
        num_proposals: For a text. Training takes only the first `num_trained`, which is cheaper.
        iou: A box that overlaps a better one by more is a repeat.
        scale, shift: Calibrate the frozen detector's logits, so that one threshold serves every kind of text.
        num_classes: How many the neck's adapter knows.
    """

    def __init__(
        self,
        text_dims: int,
        embed_dims: int,
        num_proposals: int = 100,
        num_trained: int = 32,
        iou: float = 0.7,
        scale: float = 1.0,
        shift: float = 0.0,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        self.embed_dims, self.num_proposals, self.num_trained = embed_dims, num_proposals, num_trained
        self.iou, self.scale, self.shift, self.num_classes = iou, scale, shift, num_classes

    def forward(self, images: ImageFeatures, texts: TextFeatures) -> tuple[ImageFeatures, ProposedTexts]:
        found = FoundPhrases.unpack(texts.features, self.embed_dims)
        proposals: Any
        with torch.autocast(texts.features.device.type, enabled=False):
            logits, boxes, rows = self.match(images, found)
            if self.training and found.is_class.all():
                proposals, cells = None, (self.scale * logits + self.shift, boxes[rows])
            else:
                proposals, cells = self.propose(logits, boxes.clamp(0, 1), rows, found), None
        images = ImageFeatures(images.maps[:1], images.is_padding and images.is_padding[:1], images.index)
        return images, ProposedTexts(
            found.tokens, texts.is_token, texts.is_word, texts.offsets, None, found, proposals, cells
        )

    def match(self, images: ImageFeatures, found: FoundPhrases) -> tuple[Tensor, Tensor, Tensor]:
        """The (M, S) logits of all M phrases, some (N, S, 4) xyxy boxes, and which of those N are each phrase's."""
        keys, *boxes = (level.float().permute(0, 2, 3, 1).flatten(1, 2) for level in images.maps[1:])
        texts, tokens = (found.lengths > 0.5).nonzero().unbind(1)
        rows, vectors = texts if images.index is None else images.index[texts], found.vectors[texts, tokens].float()
        products = (vectors @ keys.flatten(0, 1).T).reshape(-1, *keys.shape[:2])
        logits = products.gather(1, rows[:, None, None].expand(-1, 1, keys.shape[1]))[:, 0]
        if images.is_padding is not None:
            logits = logits.masked_fill(images.is_padding[1].flatten(1)[rows], HIDDEN)
        if self.num_classes:  # a known class takes the adapter's boxes
            rows = rows + keys.shape[0] * (vectors[:, -self.num_classes :].sum(1) > 0.5)
        return logits, bbox_cxcywh_to_xyxy(torch.cat(boxes)), rows

    def propose(self, logits: Tensor, boxes: Tensor, rows: Tensor, found: FoundPhrases) -> Proposals:
        count, is_end = self.num_trained if self.training else self.num_proposals, found.lengths > 0.5
        cells, logits, boxes = distinct_boxes(logits, boxes, rows, count, self.iou)
        logits = (self.scale * logits + self.shift).clamp(min=-20)

        # A doubtful phrase gets its turn less often. Adding the token's place settles ties alike on every runtime.
        likely = found.end_logits.detach().float().sigmoid() * is_end
        certainty = is_end.float() if self.training else likely / likely.amax(1, keepdim=True)
        pace = torch.where(certainty > 0.5, 1.0, 3.0) + 1e6 * ~is_end
        places = torch.ones_like(pace).cumsum(1)
        turns = pace[..., None] * torch.arange(1, count + 1, device=pace.device) + places[..., None] / 1024
        chosen = (-turns).flatten(1).topk(count).indices
        ends, ranks = chosen // count, chosen % count
        phrases = (is_end.flatten().long().cumsum(0) - 1).reshape(is_end.shape).gather(1, ends)
        return Proposals(
            boxes=boxes[phrases, ranks],
            logits=logits[phrases, ranks],
            best_logits=logits[phrases, 0],
            ranks=ranks,
            cells=cells[phrases, ranks],
            ends=ends,
            in_phrase=span_masks(ends, found.lengths.gather(1, ends), is_end),
            certainty=certainty.gather(1, ends),
        )
