"""Bipartite matching of queries with (phrase, box) pairs, and the box losses of the matches."""

from dataclasses import dataclass

import numpy as np
import torch
from mmdet.models.losses import l1_loss
from mmdet.models.losses.iou_loss import giou_loss
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mmground.errors import GroundingError
from mmground.models.features import upload
from mmground.models.samples import sample_name
from mmground.models.targets import Targets


@dataclass
class Matches:
    """K matched pairs for each of L decoder layers."""

    text: Tensor  # (K,) the row of the batch
    query: Tensor  # (L, K)
    target: Tensor  # (L, K)

    def of(self, values: Tensor) -> Tensor:
        """The (L, K, ...) rows of the matched queries in (L, B, Q, ...) values."""
        return values[torch.arange(len(values), device=values.device)[:, None], self.text, self.query]


@dataclass
class PhraseBoxMatcher:
    """One-to-one matching at the least cost. Another matcher is a subclass that overrides `costs` or the call.

    Attributes:
        sum_tokens: Reward the sum of a phrase's token probabilities, as MDETR does, and not their mean.
        drop_extra_boxes: Let a text have more boxes than there are queries; those that match best are trained on.
    """

    phrase_weight: float = 1.0
    bbox_weight: float = 5.0
    iou_weight: float = 2.0
    sum_tokens: bool = False
    drop_extra_boxes: bool = False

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

    @torch.no_grad()
    def __call__(
        self, boxes: Tensor, log_probabilities: Tensor, targets: Targets, may_overflow: bool = False
    ) -> Matches:
        """Match each of L decoder layers separately. All costs reach the host in one transfer.

        Args:
            boxes, log_probabilities, targets: As in `costs`.
            may_overflow: Give outputs that are not finite any match; the step is then skipped for their loss.

        Returns:
            A query for each true (phrase, box) pair, in each layer.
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


def box_losses(boxes: Tensor, targets: Targets, matches: Matches) -> tuple[Tensor, Tensor]:
    """The L1 and GIoU losses of (L, B, Q, 4) boxes, each as (L,) sums over the matched queries."""
    predicted, truth = matches.of(boxes), targets.boxes[matches.text, matches.target]  # (L, K, 4)
    if not len(matches.text):  # the boxes stay in the graph, so that every rank gives every parameter a gradient
        return predicted.sum((1, 2)), predicted.sum((1, 2))
    giou = giou_loss(bbox_cxcywh_to_xyxy(predicted), bbox_cxcywh_to_xyxy(truth), reduction="none")
    return l1_loss(predicted, truth, reduction="none").sum((1, 2)), giou.sum(1)


def losses_by_layer(sums: dict[str, Tensor], count: Tensor) -> dict[str, Tensor]:
    """(L,) sums as a loss for each layer, divided by `count` and named as in mmdet: `d0.loss_iou` to `loss_iou`."""
    return {
        f"d{layer}.{name}" if layer < len(values) - 1 else name: value
        for name, values in sums.items()
        for layer, value in enumerate((values / count).unbind())
    }
