"""Boxes without anchors, which a small model learns in fewer steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps, bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from resc.boxes import BoxLosses, cell_centres, flatten_slots, most_confident, pick_slots


@TASK_UTILS.register_module()
@dataclass(eq=False)
class DenseBoxes:
    """Every cell inside a box learns that box, and the cells vote. Not in the paper; it trains in fewer steps.

    A cell has one slot, whose terms are its distances to the four edges. The confidence is drawn to cells that are
    near the centre and whose box is good.

    Args:
        l1_weight, giou_weight: The weights of the box losses.
        spread: The width of the Gaussian that favours the centre, as a share of the box's size.
        iou_power: How sharply the confidence target prefers cells with a high IoU.
        voters: How many of the most confident cells vote.
    """

    num_slots = 1
    l1_weight: float = 5
    giou_weight: float = 3
    spread: float = 0.3
    iou_power: float = 2
    voters: int = 96

    def loss(self, maps: Sequence[Tensor], boxes: Tensor) -> BoxLosses:
        raw, points = flatten_slots(maps), _points(maps)
        centres, sizes = bbox_xyxy_to_cxcywh(boxes)[:, None].chunk(2, -1)
        distance = (points - centres).abs() / sizes.clamp(min=1e-4)  # (B, cells, 2), 0.5 at the edge
        squared = distance.square().sum(-1)
        is_positive = (distance.amax(-1) <= 0.5).scatter(1, squared.argmin(1, keepdim=True), True)
        rows, cells = is_positive.nonzero(as_tuple=True)
        prior = (-squared / (2 * self.spread**2)).masked_fill(~is_positive, -torch.inf).softmax(-1)[rows, cells]

        predicted, wanted = _edge_boxes(raw[rows, cells], points[cells]), boxes[rows]
        errors = self.l1_weight * (predicted - wanted).abs().sum(-1)
        errors = errors + self.giou_weight * (1 - bbox_overlaps(predicted, wanted, "giou", is_aligned=True))
        quality = bbox_overlaps(predicted.detach(), wanted, is_aligned=True).clamp(min=0.01) ** self.iou_power
        target = F.normalize(torch.zeros_like(squared).index_put((rows, cells), prior * quality), p=1, dim=1)
        weights = (prior + target[rows, cells]) / 2
        box = errors.new_zeros(len(raw)).index_add(0, rows, weights * errors)
        return BoxLosses(F.cross_entropy(raw[..., 4], target, reduction="none"), box, target)

    def decode(self, maps: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The boxes (B, count, 4) with the most votes, and the share of the votes (B, count) that each has."""
        raw = flatten_slots(maps)
        votes, cells = most_confident(raw, self.voters)
        boxes = _edge_boxes(pick_slots(raw, cells), _points(maps)[cells]).clamp(0, 1)
        return vote(boxes, votes, count)


def vote(boxes: Tensor, votes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pick `count` of the (B, V, 4) boxes in turn, each the mean of the group that holds the most unspent votes.

    A box backs another by a smooth step around an IoU of 0.5, so that rounding seldom changes the winner.
    """
    agreement = torch.sigmoid((bbox_overlaps(boxes, boxes) - 0.6) * 10)
    rows = torch.arange(boxes.shape[0], device=boxes.device)
    winners, shares = [], []
    for _ in range(count):
        backing = agreement * votes[:, None]
        group = backing[rows, backing.sum(-1).argmax(-1)]
        shares.append(group.sum(-1))
        winners.append((F.normalize(group, p=1, dim=1, eps=1e-30)[..., None] * boxes).sum(1))
        votes = votes - group
    return torch.stack(winners, 1), torch.stack(shares, 1)


def _points(maps: Sequence[Tensor]) -> Tensor:
    centres = [cell_centres(level) for level in maps]
    return torch.cat([xy / (xy[-1] + 0.5) for xy in centres])


def _edge_boxes(raw: Tensor, points: Tensor) -> Tensor:
    """Zero terms give a box of 0.4 of the image. A distance may be negative, for boxes smaller than a cell."""
    distances = 0.2 + 0.1 * raw[..., :4]
    first, second = points - distances[..., :2], points + distances[..., 2:]
    return torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
