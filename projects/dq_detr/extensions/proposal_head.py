"""Dual queries that correct a frozen detector's scores and boxes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps, bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from dq_detr.extensions.class_adapter import cell_losses
from dq_detr.extensions.phrase_finder import FoundPhrases
from dq_detr.extensions.proposals import Proposals, ProposedTexts
from dq_detr.extensions.text_queries import HIDDEN
from dq_detr.head import DualQueryHead
from dq_detr.memory import Memory
from dq_detr.targets import Targets, build_targets, sample_token_masks
from mmground.models import ImageFeatures

INCOMPLETE = "incomplete"  # the type of a phrase that may have more boxes than its labels give


@MODELS.register_module()
class ProposalHead(DualQueryHead):
    """A `DualQueryHead` over a `ProposalEncoder`. Its corrections start at zero, and a class's text gets none.

    Each pair already has a phrase, so there is no matching: a pair's score learns whether its box is one of that
    phrase's, and repeats are scored down afterwards. Where a phrase is of the type "incomplete", the pairs away from
    its boxes learn the frozen detector's own score, which keeps that detector's vocabulary and its sense of absence.

    Args:
        repeat_iou: A box loses score as it overlaps a better one of the same words, and from this IoU on keeps a
            fiftieth. A class loses less on the way there, since its things may well stand in a crowd.
        rank_weight: Of the loss that asks for a phrase's best box to be a right one.
        kwargs: As in `DualQueryHead`; `criterion` gives the weights of the other losses.
    """

    def __init__(self, repeat_iou: float = 0.6, rank_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.repeat_iou, self.rank_weight, self.max_boxes = repeat_iou, rank_weight, None
        with torch.no_grad():  # every token's key starts as the no-phrase one, so that they cancel
            self.phrase.token_proj.weight *= 0.02
            self.phrase.token_proj.bias.copy_(self.phrase.no_phrase)

    def forward(self, images: ImageFeatures, texts: Any) -> tuple[Tensor, Tensor]:
        proposals: Proposals = texts.proposals
        boxes, scores = proposals.boxes, proposals.logits.sigmoid()
        shares = F.normalize(proposals.in_phrase.float(), p=1, dim=-1)
        is_text, first = texts.found.is_class[:, 0] < 0.5, torch.ones_like(scores[:, 0]).cumsum(0) == 1
        rows = (is_text | first).nonzero()[:, 0]  # never none, which an exported graph could not take
        moved, probabilities = super().forward(*_rows_of(images, texts, rows))
        words, is_text = probabilities[..., :-1], is_text[:, None, None]
        boxes = torch.where(is_text, boxes.index_put((rows,), bbox_cxcywh_to_xyxy(moved).clamp(0, 1)), boxes)
        words = torch.where(is_text, shares.index_put((rows,), words), shares * scores[..., None])

        merit = (words.sum(-1) * proposals.certainty).double() * (1 - 1e-9 * proposals.ranks.double())
        beats = (merit[:, None] > merit[..., None]) & (shares @ shares.transpose(1, 2) > 0)
        repeats = ((bbox_overlaps(boxes, boxes) * beats).amax(-1) / self.repeat_iou).clamp(max=1)
        words = words * (proposals.certainty * (1 - 0.98 * torch.where(is_text[:, 0], repeats, repeats**4)))[..., None]
        return bbox_xyxy_to_cxcywh(boxes), torch.cat([words, 1 - words.sum(-1, keepdim=True).clamp(max=1)], -1)

    def loss(self, images: ImageFeatures, texts: Any, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        memory, targets = Memory.build(images, texts), build_targets(batch_data_samples, texts)
        if texts.cells is not None:
            with torch.autocast(targets.boxes.device.type, enabled=False):
                return cell_losses(texts.cells[0], texts.cells[1], memory.layout_per_text(memory.centres), targets)
        boxes, phrases = (torch.stack(layers) for layers in self.run_decoder(self.start(memory), memory))
        is_incomplete = _incomplete_ends(batch_data_samples, texts).gather(1, texts.proposals.ends)
        with torch.autocast(boxes.device.type, enabled=False):
            sums = self.corrections_loss(bbox_cxcywh_to_xyxy(boxes), phrases, texts.proposals, targets, is_incomplete)
        count = (texts.found.lengths > 0).sum()
        return {name: value / count for name, value in sums.items()} | self.start.loss(memory, None, targets)

    def corrections_loss(
        self, boxes: Tensor, phrases: Tensor, proposals: Proposals, targets: Targets, is_incomplete: Tensor
    ) -> dict[str, Tensor]:
        """The losses of (L, B, Q, 4) xyxy boxes and their phrase log-probabilities, summed over the layers."""
        truth, places = bbox_cxcywh_to_xyxy(targets.boxes), torch.arange(targets.tokens.shape[2], device=boxes.device)
        is_own = (proposals.ends[..., None] == (targets.tokens * places).amax(-1)[:, None]) & targets.is_real[:, None]
        start_iou, nearest = (bbox_overlaps(proposals.boxes, truth) * is_own).max(-1)  # (B, Q)
        iou = (bbox_overlaps(boxes.detach(), truth.expand(len(boxes), -1, -1, -1)) * is_own).amax(-1)  # (L, B, Q)
        is_right = ((iou - 0.3) / 0.4).clamp(0, 1)
        own_score, is_free = proposals.logits.detach().sigmoid(), is_incomplete & (start_iou < 0.1)
        log_score = phrases[..., :-1].logsumexp(-1)
        logits = log_score - phrases[..., -1]
        score = F.binary_cross_entropy_with_logits(logits, torch.where(is_free, own_score, is_right), reduction="sum")
        shares = F.normalize(proposals.in_phrase.float(), p=1, dim=-1)
        spread = (shares * (shares.clamp(min=1e-9).log() - phrases[..., :-1] + log_score[..., None])).sum(-1).mean(-1)

        # Each phrase, kept at its first pair, wants its softmax to fall on right boxes.
        is_same = proposals.ends[..., None] == proposals.ends[:, None]
        rivals = logits[:, :, None].masked_fill(~is_same | is_free[:, None], HIDDEN).softmax(-1)  # (L, B, Q, Q)
        best = (is_right[:, :, None] * is_same).amax(-1)
        hit = (rivals * is_right[:, :, None]).sum(-1) / best.clamp(min=0.1)
        rank = -(hit.clamp(min=1e-6).log() * best * (proposals.ranks == 0)).sum()

        # A box near a true one moves to it. A free one stays where it is, as firmly as the detector believes in it.
        weights = (start_iou - 0.3).clamp(min=0).square() + is_free * own_score / 4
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


def _rows_of(images: ImageFeatures, texts: ProposedTexts, rows: Tensor) -> tuple[ImageFeatures, ProposedTexts]:
    found = FoundPhrases(*(part[rows] for part in vars(texts.found).values()))
    masks: Any = {"is_token": texts.is_token[rows], "is_word": texts.is_word[rows]}
    texts = replace(texts, features=found.tokens, found=found, proposals=texts.proposals[rows], **masks)
    return replace(images, index=rows if images.index is None else images.index[rows]), texts


def _incomplete_ends(samples: Sequence[DetDataSample], texts: ProposedTexts) -> Tensor:
    """(B, T): True on the last token of each phrase of that type."""
    marks = np.zeros(texts.is_token.shape, bool)
    for row, sample in enumerate(samples):
        if wanted := [label for label, types in enumerate(sample.get("phrase_types") or ()) if INCOMPLETE in types]:
            for mask in sample_token_masks(sample, texts.offsets[row].numpy())[wanted]:
                marks[row, np.flatnonzero(mask)[-1]] = True
    return torch.from_numpy(marks).to(texts.features.device)
