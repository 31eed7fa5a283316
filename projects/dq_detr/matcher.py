"""Bipartite matching of query pairs with (phrase, box) pairs."""

from dataclasses import dataclass

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dq_detr.targets import Targets
from mmground.errors import GroundingError
from mmground.models.features import upload
from mmground.models.samples import sample_name


@dataclass
class Matches:
    """K matched pairs for each of L decoder layers."""

    text: Tensor  # (K,) the row of the batch
    query: Tensor  # (L, K)
    target: Tensor  # (L, K)


@TASK_UTILS.register_module("DualQueryMatcher")
@dataclass
class Matcher:
    """One-to-one matching at the least cost. Another matcher is a subclass that overrides `costs` or the call.

    `sum_tokens`, beyond the paper, rewards the phrase's whole probability instead of its mean over tokens.
    `drop_extra_boxes` lets a text have more boxes than there are queries; those that match best are trained on.
    """

    phrase_weight: float = 1.0
    bbox_weight: float = 5.0
    iou_weight: float = 2.0
    sum_tokens: bool = False
    drop_extra_boxes: bool = False

    @torch.no_grad()
    def costs(self, boxes: Tensor, log_probabilities: Tensor, targets: Targets) -> Tensor:
        """(L, B, Q, G) costs of (L, B, Q, 4) boxes with their (L, B, Q, T + 1) phrases."""
        tokens = targets.tokens.float()
        if not self.sum_tokens:
            tokens = tokens / tokens.sum(-1, keepdim=True).clamp(min=1)
        phrase = log_probabilities[..., :-1].exp() @ tokens.transpose(1, 2)
        distance = (boxes[..., None, :] - targets.boxes[:, None]).abs().sum(-1)
        truth = bbox_cxcywh_to_xyxy(targets.boxes).expand(len(boxes), -1, -1, -1)
        giou = bbox_overlaps(bbox_cxcywh_to_xyxy(boxes), truth, "giou")
        return self.bbox_weight * distance - self.iou_weight * giou - self.phrase_weight * phrase

    def __call__(
        self, boxes: Tensor, log_probabilities: Tensor, targets: Targets, may_overflow: bool = False
    ) -> Matches:
        """Match every layer anew. All costs reach the host in one transfer.

        With `may_overflow`, outputs that are not finite get any match: their loss then has the step skipped.
        """
        costs = self.costs(boxes, log_probabilities, targets).cpu().numpy()
        is_finite = np.isfinite(costs).all((0, 2, 3))
        if may_overflow and not is_finite.all() and targets.boxes.isfinite().all():
            costs = np.zeros_like(costs)
        elif not is_finite.all():
            row = int(is_finite.argmin())
            cause = "its true boxes hold" if not targets.boxes[row].isfinite().all() else "the model's output holds"
            raise GroundingError(f"{sample_name(targets.samples[row])}: {cause} NaN or infinity before the matcher")
        num_queries = costs.shape[2]
        if (most := max(targets.sizes)) > num_queries and not self.drop_extra_boxes:
            raise GroundingError(
                f"{sample_name(targets.samples[targets.sizes.index(most)])}: it has {most} boxes, and the model has "
                f"{num_queries} queries; raise num_queries, or set the matcher's drop_extra_boxes=True"
            )
        pairs = [
            np.concatenate([linear_sum_assignment(layer[row, :, :size]) for row, size in enumerate(targets.sizes)], 1)
            for layer in costs
        ]
        query, target = upload(np.stack(pairs, 1), boxes.device)
        text = np.repeat(np.arange(len(targets.sizes)), np.minimum(targets.sizes, num_queries))
        return Matches(upload(text, boxes.device), query, target)


def denoising_matches(targets: Targets, num_groups: int, num_layers: int) -> Matches:
    """Each noised box answers for the target that it came from."""
    first = targets.boxes.shape[1] * torch.arange(num_groups, device=targets.slots.device)
    query, target = (first[:, None] + targets.slots).flatten(), targets.slots.repeat(num_groups)
    return Matches(targets.rows.repeat(num_groups), query.expand(num_layers, -1), target.expand(num_layers, -1))
