"""A frozen detector's best boxes for each phrase or class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.extensions.text_queries import HIDDEN, pick
from mmground.formats.limits import LEAST_CLASS_SCORE
from mmground.models import ImageFeatures
from open_vocab.class_adapter import ClassAdapter
from open_vocab.class_heads import ClassHeads, moved_boxes
from open_vocab.hypernyms import Hypernyms
from open_vocab.indexing import indices, merged, rows_or_first
from open_vocab.phrase_finder import FoundPhrases, span_masks


class Cells(NamedTuple):
    """The image stage's maps. Only a model with heads for K classes has the last two."""

    features: Tensor  # (N, C, H, W)
    keys: Tensor  # (N, D, H, W); a key's product with a phrase's vector is the cell's logit
    boxes: Tensor  # (N, 4, H, W) cx, cy, w, h as fractions
    class_logits: Tensor | None = None  # (N, K, H, W) added to their logits
    class_boxes: Tensor | None = None  # (N, 4K, H, W) their boxes


class Matched(NamedTuple):
    """The frozen detector's predictions for M phrases at the S cells of their images."""

    logits: Tensor  # (M, S) not calibrated
    boxes: Tensor  # (M, S, 4) xyxy fractions


@dataclass
class Proposals:
    """Q boxes for each of B texts. The phrases take turns, each with its best box first."""

    boxes: Tensor  # (B, Q, 4) xyxy fractions
    logits: Tensor  # (B, Q) the frozen detector's, calibrated
    best_logits: Tensor  # (B, Q) of the phrase's first box
    ranks: Tensor  # (B, Q) from 0, within the phrase
    cells: Tensor  # (B, Q) the cell that proposed the box
    ends: Tensor  # (B, Q) the phrase's last token
    order: Tensor  # (B, Q) the phrase's place among the text's sure phrases
    in_phrase: Tensor  # (B, Q, T)
    certainty: Tensor  # (B, Q) that the phrase is one, against the text's likeliest


def mutual_overlaps(boxes: Tensor) -> Tensor:
    """The (M, Q, Q) IoUs among (M, Q, 4) xyxy boxes. mmdet's, which keeps x and y together, is several times slower."""
    left, top, right, bottom = (side.contiguous() for side in boxes.unbind(2))

    def shared(low: Tensor, high: Tensor) -> Tensor:
        return (torch.min(high[:, None], high[..., None]) - torch.max(low[:, None], low[..., None])).relu()

    both, areas = shared(left, right) * shared(top, bottom), (right - left) * (bottom - top)
    return both / (areas[:, None] + areas[..., None] - both).clamp(min=1e-6)


def distinct_boxes(matched: Matched, count: int | Tensor, window: int, iou: float) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` best cells of each phrase, with their logits and boxes. Duplicates come last.

    A box is the mean of those among the `window` best that overlap it, weighted by their scores.
    """
    looked_at = count.clamp(min=window) if isinstance(count, Tensor) else max(count, window)
    values, cells = (
        part[:, :looked_at] for part in F.pad(matched.logits, (0, window), value=HIDDEN).sort(descending=True)
    )
    cells = cells * (values > HIDDEN)
    boxes = pick(matched.boxes.clamp(0, 1), indices(cells[:, :1], 0), cells)
    overlaps, places = mutual_overlaps(boxes.detach()), indices(cells[0], 0)
    may_vote = (places < window) | (places == places[:, None])
    weights = ((overlaps > 0.6) & may_vote) * (matched.logits.gather(1, cells).detach().sigmoid() + 1e-12)[:, None]
    values, order = (part[:, :count] for part in (values - 30 * (overlaps.triu(1).amax(1) > iou)).sort(descending=True))
    weights = weights.gather(1, order[..., None].expand(-1, -1, weights.shape[2]))
    return cells.gather(1, order), values, weights @ boxes / weights.sum(-1, keepdim=True).clamp(min=1e-20)


@MODELS.register_module()
class ProposalNeck(nn.Module):
    """Projects a frozen detector's features to the decoder's width, and applies any class heads.

    Args:
        in_channels, out_channels, dropout: Of the projection.
        heads: Arguments of `ClassHeads`, which need the fourth map of a `DescribedProposer`.
        adapter: Arguments of a `ClassAdapter`, whose classes come first.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dropout: float = 0.0,
        adapter: dict[str, Any] | None = None,
        heads: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.in_channels, self.heads = in_channels, ClassHeads(**heads) if heads else None
        self.adapter = ClassAdapter(in_channels, **adapter) if adapter else None
        self.num_adapted: int = adapter["num_classes"] if adapter else 0
        self.project = nn.Sequential(
            nn.Linear(in_channels, out_channels), nn.LayerNorm(out_channels), nn.Dropout(dropout)
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        features, keys, boxes = maps[:3]
        narrow = self.project(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        if not (count := int(self.heads.weight.shape[1]) if self.heads else self.num_adapted):
            return narrow, keys, boxes
        logits, moved = self.before_heads(maps, count)
        if self.heads:
            outputs = self.heads(maps)
            logits, moved = logits + outputs[..., 0], moved_boxes(moved, outputs[..., 1:])
        return narrow, keys, boxes, logits.permute(0, 3, 1, 2), moved.flatten(3).permute(0, 3, 1, 2)

    def before_heads(self, maps: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The (N, H, W, K) corrections and (N, H, W, K, 4) boxes of `count` classes, to which their heads add."""
        boxes = maps[2].float().permute(0, 2, 3, 1)[:, :, :, None].repeat(1, 1, 1, count, 1)
        logits = torch.zeros_like(boxes[..., 0])
        if not self.adapter:
            return logits, boxes
        added, moved = (part.float() for part in self.adapter(*maps[:3]))
        moved, rest = moved[:, :, :, None].repeat(1, 1, 1, self.num_adapted, 1), slice(self.num_adapted, None)
        return torch.cat([added, logits[..., rest]], 3), torch.cat([moved, boxes[:, :, :, rest]], 3)


def match(
    images: ImageFeatures,
    maps: Sequence[Tensor],
    vectors: Tensor,
    known: Tensor | None = None,
    hypernyms: Hypernyms | None = None,
) -> Matched:
    """Score M phrases as the frozen detector does: by the product of each cell's key and each phrase's vector.

    `images.index` is the image of each of the (M, D) `vectors`, and `known` the index of its class head, or -1.
    """
    assert images.index is not None
    cells, rows = Cells(*maps), images.index
    keys = cells.keys.float().flatten(2).transpose(1, 2)
    products = (vectors.float() @ keys.flatten(0, 1).T).reshape(-1, *keys.shape[:2])
    logits = products.gather(1, rows[:, None, None].expand(-1, 1, keys.shape[1]))[:, 0]
    logits = logits if hypernyms is None else hypernyms(logits, keys, rows, vectors)
    boxes = cells.boxes.float().flatten(2)[rows]
    if known is not None and cells.class_logits is not None and cells.class_boxes is not None:
        logits = logits + cells.class_logits.float().flatten(2)[rows, known.clamp(min=0)] * (known >= 0)[:, None]
        sides = 4 * known.clamp(min=0)[:, None] + torch.arange(4, device=known.device)
        moved = cells.class_boxes.float().flatten(2)[rows[:, None], sides]
        boxes = torch.where((known >= 0)[:, None, None], moved, boxes)
    if images.is_padding:
        logits = logits.masked_fill(images.is_padding[0].flatten(1)[rows], HIDDEN)
    return Matched(logits, bbox_cxcywh_to_xyxy(boxes.transpose(1, 2)))


@MODELS.register_module()
class ProposalEncoder(nn.Module):
    """Selects the frozen detector's best boxes and calibrates their scores, without any weights.

    Args:
        num_proposals: For a text. Training takes only the first `num_trained`, which is cheaper. A class gets more
            where more cells reach `LEAST_CLASS_SCORE`.
        iou: A box that overlaps a better one by more is a duplicate.
        scale, shift: Calibrate the frozen detector's logits, so that one threshold serves every kind of text.
    """

    def __init__(
        self, num_proposals: int = 100, num_trained: int = 32, iou: float = 0.7, scale: float = 1.0, shift: float = 0.0
    ) -> None:
        super().__init__()
        self.num_proposals, self.num_trained = num_proposals, num_trained
        self.iou, self.scale, self.shift = iou, scale, shift

    @property
    def count(self) -> int:
        return self.num_trained if self.training else self.num_proposals

    def calibrated(self, logits: Tensor) -> Tensor:
        return self.scale * logits + self.shift

    def best(self, matched: Matched, count: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`distinct_boxes`, with calibrated logits."""
        window = self.count + max(self.count // 2, 32)  # more than are kept, since some are duplicates
        cells, logits, boxes = distinct_boxes(matched, count, window, self.iou)
        return cells, self.calibrated(logits).clamp(min=-20), boxes

    def of_classes(self, matched: Matched, is_class: Tensor, repeat_iou: float) -> tuple[Tensor, Tensor]:
        """(M, Q, 4) boxes and (M, Q) scores. Objects may stand in a crowd, so only a close duplicate loses score."""

        def scored(matched: Matched, count: int | Tensor) -> tuple[Tensor, Tensor]:
            _, logits, boxes = self.best(matched, count)
            overlap = (mutual_overlaps(boxes).triu(1).amax(1) / repeat_iou).clamp(max=1)
            return boxes, logits.sigmoid() * (1 - 0.98 * overlap**4)

        # Few classes are crowded, and comparing all cells with each other for every class would be slow.
        is_likely = self.calibrated(matched.logits).sigmoid() >= LEAST_CLASS_SCORE
        counts = is_likely.sum(1) * is_class
        rows = rows_or_first(counts > self.count)
        crowded = Matched(matched.logits.masked_fill(~is_likely, HIDDEN)[rows], matched.boxes[rows])
        pairs = zip(scored(matched, self.count), scored(crowded, counts.max().clamp(min=self.count)), strict=True)
        boxes, scores = (merged(few, many, rows, counts > self.count) for few, many in pairs)
        return boxes, scores

    def forward(self, matched: Matched, found: FoundPhrases) -> Proposals:
        """`matched` has a row for each phrase of `found`, text by text."""
        count, is_end = self.count, found.is_end
        cells, logits, boxes = self.best(matched, count)
        # A doubtful phrase gets its turn less often. Adding the token's place settles ties alike on every runtime.
        likely = is_end / (1 + (-found.end_logits.detach().float()).exp())  # ONNX Runtime's sigmoid would reach 0
        certainty = is_end.float() if self.training else likely / likely.amax(1, keepdim=True)
        pace = torch.where(certainty > 0.5, 1.0, 3.0) + 1e6 * ~is_end
        places = indices(pace, 1) + 1
        turns = pace[..., None] * torch.arange(1, count + 1, device=pace.device) + places[..., None] / 1024
        chosen = (-turns).flatten(1).topk(count).indices
        ends, ranks = chosen // count, chosen % count
        phrases = (is_end.flatten().long().cumsum(0) - 1).reshape(is_end.shape).gather(1, ends)
        is_sure = is_end if self.training else is_end & (found.end_logits > 0)
        return Proposals(
            boxes=boxes[phrases, ranks],
            logits=logits[phrases, ranks],
            best_logits=logits[phrases, 0],
            ranks=ranks,
            cells=cells[phrases, ranks],
            ends=ends,
            order=is_sure.long().cumsum(1).gather(1, ends),
            in_phrase=span_masks(ends, found.lengths.gather(1, ends), is_end),
            certainty=certainty.gather(1, ends),
        )
