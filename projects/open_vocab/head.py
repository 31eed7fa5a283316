"""Dual queries that correct a frozen detector's scores and boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from torch import Tensor
from torch.nn import functional as F

from dq_detr.decoder import DualQueryDecoder
from dq_detr.extensions.text_queries import HIDDEN
from dq_detr.losses import Criterion
from dq_detr.memory import Memory
from mmground.errors import GroundingError
from mmground.models import TextFeatures
from mmground.models.extraction import sample_token_masks
from mmground.models.targets import Targets, build_targets
from open_vocab.candidates import Proposals, mutual_overlaps

INCOMPLETE = "incomplete"  # the type of a phrase that may have more boxes than its labels give


@MODELS.register_module()
class ProposalHead(DualQueryDecoder):
    """DQ-DETR's decoder, which corrects a frozen detector's `Proposals`. Its corrections start at zero.

    Each pair already has a phrase, so there is no matching: a pair's score learns whether its box is one of that
    phrase's, and duplicates are scored down afterwards. Where a phrase is of the type "incomplete", the pairs away from
    its boxes learn the frozen detector's own score, which keeps that detector's vocabulary and its sense of absence.

    Args:
        repeat_iou: A box loses score as it overlaps a better one of the same words, and from this IoU on keeps a
            fiftieth. A class loses less on the way there, since its objects may stand in a crowd.
        rank_weight: Of the loss that asks for a phrase's best box to be a right one.
        criterion: The `phrase_weight`, `bbox_weight` and `iou_weight` of the other losses.
        kwargs: As in `DualQueryDecoder`.
    """

    def __init__(
        self, repeat_iou: float = 0.6, rank_weight: float = 1.0, criterion: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if unread := set(criterion or {}) - {"phrase_weight", "bbox_weight", "iou_weight"}:
            raise GroundingError(f"ProposalHead: criterion takes phrase_weight, bbox_weight, iou_weight, not {unread}")
        self.repeat_iou, self.rank_weight, self.criterion = repeat_iou, rank_weight, Criterion(**criterion or {})
        with torch.no_grad():  # every token's key starts as the no-phrase one, so that they cancel
            self.phrase.token_proj.weight *= 0.02
            self.phrase.token_proj.bias.copy_(self.phrase.no_phrase)

    def forward(self, memory: Memory, proposals: Proposals) -> tuple[Tensor, Tensor]:
        """(B, Q, 4) xyxy boxes, and their (B, Q, T) scores shared among their words."""
        moved, phrases, _ = self.run_decoder(self.start(memory, proposals), memory, every_layer=False)
        boxes, words = bbox_cxcywh_to_xyxy(moved[-1]).clamp(0, 1), phrases[-1][..., :-1].exp()
        merit, ranks = (words.sum(-1) * proposals.certainty)[:, None], proposals.ranks[:, None]
        beats = (merit > merit.transpose(1, 2)) | ((merit == merit.transpose(1, 2)) & (ranks < ranks.transpose(1, 2)))
        shares_words = proposals.in_phrase.float() @ proposals.in_phrase.float().transpose(1, 2) > 0
        overlap = ((mutual_overlaps(boxes) * (beats & shares_words)).amax(-1) / self.repeat_iou).clamp(max=1)
        return boxes, words * (proposals.certainty * (1 - 0.98 * overlap))[..., None]

    def loss(self, memory: Memory, proposals: Proposals, samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """The losses, summed over the batch."""
        targets = build_targets(samples, memory.texts)
        boxes, phrases = map(torch.stack, self.run_decoder(self.start(memory, proposals), memory)[:2])
        is_incomplete = _incomplete_ends(samples, memory.texts).gather(1, proposals.ends)
        with torch.autocast(boxes.device.type, enabled=False):
            return self.corrections_loss(bbox_cxcywh_to_xyxy(boxes), phrases, proposals, targets, is_incomplete)

    def corrections_loss(
        self, boxes: Tensor, phrases: Tensor, proposals: Proposals, targets: Targets, is_incomplete: Tensor
    ) -> dict[str, Tensor]:
        """The losses of (L, B, Q, 4) xyxy boxes and their phrase log-probabilities, summed over the layers."""
        truth, places = bbox_cxcywh_to_xyxy(targets.boxes), torch.arange(targets.tokens.shape[2], device=boxes.device)
        is_gt = (proposals.ends[..., None] == (targets.tokens * places).amax(-1)[:, None]) & targets.is_real[:, None]
        start_iou, nearest = (bbox_overlaps(proposals.boxes, truth) * is_gt).max(-1)  # (B, Q)
        iou = (bbox_overlaps(boxes.detach(), truth.expand(len(boxes), -1, -1, -1)) * is_gt).amax(-1)  # (L, B, Q)
        is_right = ((iou - 0.3) / 0.4).clamp(0, 1)
        old_score, is_free = proposals.logits.detach().sigmoid(), is_incomplete & (start_iou < 0.1)
        log_score = phrases[..., :-1].logsumexp(-1)
        logits = log_score - phrases[..., -1]
        score = F.binary_cross_entropy_with_logits(logits, torch.where(is_free, old_score, is_right), reduction="sum")
        shares = F.normalize(proposals.in_phrase.float(), p=1, dim=-1)
        spread = (shares * (shares.clamp(min=1e-9).log() - phrases[..., :-1] + log_score[..., None])).sum(-1).mean(-1)

        # Each phrase, kept at its first pair, wants its softmax to fall on right boxes.
        is_same = proposals.ends[..., None] == proposals.ends[:, None]
        rivals = logits[:, :, None].masked_fill(~is_same | is_free[:, None], HIDDEN).softmax(-1)  # (L, B, Q, Q)
        best = (is_right[:, :, None] * is_same).amax(-1)
        hit = (rivals * is_right[:, :, None]).sum(-1) / best.clamp(min=0.1)
        rank = -(hit.clamp(min=1e-6).log() * best * (proposals.ranks == 0)).sum()

        # A box near a true one moves to it. A free one stays where it is, as firmly as the detector believes in it.
        weights = (start_iou - 0.3).clamp(min=0).square() + is_free * old_score / 4
        weights = weights / (is_same * weights[:, None]).sum(-1).clamp(min=0.25)
        wanted = truth.gather(1, nearest[..., None].expand(-1, -1, 4))
        wanted = torch.where(is_free[..., None], proposals.boxes.detach(), wanted).expand_as(boxes)
        giou = 1 - bbox_overlaps(boxes, wanted, "giou", is_aligned=True)
        return {
            "loss_phrase": self.criterion.phrase_weight * (score + spread.sum()),
            "loss_rank": self.rank_weight * rank,
            "loss_bbox": self.criterion.bbox_weight * (weights * (boxes - wanted).abs().sum(-1)).sum(),
            "loss_iou": self.criterion.iou_weight * (weights * giou).sum(),
        }


def _incomplete_ends(samples: Sequence[DetDataSample], texts: TextFeatures) -> Tensor:
    """(B, T): True on the last token of each phrase of that type."""
    marks = np.zeros(texts.is_token.shape, bool)
    for row, sample in enumerate(samples):
        if wanted := [label for label, types in enumerate(sample.get("phrase_types") or ()) if INCOMPLETE in types]:
            for mask in sample_token_masks(sample, texts.offsets[row].numpy())[wanted]:
                marks[row, np.flatnonzero(mask)[-1]] = True
    return torch.from_numpy(marks).to(texts.features.device)
