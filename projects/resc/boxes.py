"""What the channels of a head map mean: targets, losses and decoding.

A map of shape (B, 5A, H, W) holds A slots for each cell; channel 5a + (0..4) is slot a's four box terms and its
confidence. Boxes here are xyxy fractions of the network's input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.models.task_modules import YOLOBBoxCoder
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps, bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models.features import upload


@dataclass
class BoxLosses:
    """The losses of B queries, and where the confidence was asked to be."""

    confidence: Tensor  # (B,)
    box: Tensor  # (B,)
    slot_target: Tensor  # (B, slots), each row a distribution


def flatten_slots(maps: Sequence[Tensor]) -> Tensor:
    """(B, slots, 5) in float32, ordered by level, row, column and anchor."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, 5) for level in maps], 1).float()


def cell_centres(level: Tensor) -> Tensor:
    """(H * W, 2): x and y of each cell's centre, in cells."""
    rows, columns = (torch.arange(count, device=level.device) + 0.5 for count in level.shape[-2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1).flatten(0, 1)


def shape_iou(sizes: Tensor, anchors: Tensor) -> Tensor:
    """(N, A): the IoU of boxes of the given widths and heights when their centres coincide."""
    shared = torch.minimum(sizes[:, None], anchors).prod(-1)
    return shared / (sizes.prod(-1)[:, None] + anchors.prod(-1) - shared)


@TASK_UTILS.register_module()
class AnchorBoxes:
    """The paper's boxes: YOLO's offsets from anchors, with one positive slot for a query.

    Args:
        anchors: (width, height) in channel order. Several maps share them out evenly, finest map first.
        reference_size: The side of the image that the anchors are given for.
        box_weight: The weight of the four squared errors.
    """

    def __init__(self, anchors: Sequence[Sequence[float]], reference_size: float = 416, box_weight: float = 5) -> None:
        if not anchors or any(len(anchor) != 2 or min(anchor) <= 0 for anchor in anchors):
            raise GroundingError(f"AnchorBoxes: anchors are pairs of a positive width and height, not {anchors}")
        self.anchors = torch.tensor(anchors, dtype=torch.float32) / reference_size
        self.num_slots = len(anchors)
        self.box_weight = box_weight
        self.coder = YOLOBBoxCoder()

    def priors(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Each slot's anchor as an xyxy box in cells, and its map's (W, H, W, H); both (slots, 4)."""
        boxes, grids = [], []
        for level, anchors in zip(maps, upload(self.anchors, maps[0].device).chunk(len(maps)), strict=True):
            centres = cell_centres(level)[:, None]
            grid = centres[-1] + 0.5  # from tensors, so that an export takes any size
            half = anchors * grid / 2
            boxes.append(torch.cat([centres - half, centres + half], -1).flatten(0, 1))
            grids.append(grid.repeat(1, 2).expand_as(boxes[-1]))
        return torch.cat(boxes), torch.cat(grids)

    def targets(self, maps: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The positive slot (B,) of each box, and the (B, 4) terms wanted there.

        It is the anchor of the most similar shape, in the cell that holds the box's centre.
        """
        centres, sizes = bbox_xyxy_to_cxcywh(boxes).chunk(2, -1)
        best = shape_iou(sizes, upload(self.anchors, boxes.device)).argmax(1)
        per_cell = self.num_slots // len(maps)
        level, anchor = best // per_cell, best % per_cell
        shapes = upload(torch.tensor([(each.shape[3], each.shape[2]) for each in maps]), boxes.device)
        grid, cells_before = shapes[level], F.pad(shapes.prod(1).cumsum(0), (1, 0))[level]
        column, row = (centres * grid).long().clamp(min=0).minimum(grid - 1).unbind(1)
        slots = (cells_before + row * grid[:, 0] + column) * per_cell + anchor
        priors, grids = self.priors(maps)
        return slots, self.coder.encode(priors[slots], boxes * grids[slots], 1)

    def loss(self, maps: Sequence[Tensor], boxes: Tensor) -> BoxLosses:
        """Cross-entropy over all slots, and squared errors at the positive one."""
        slots, wanted = self.targets(maps, boxes)
        raw = flatten_slots(maps)
        terms = _squash_offsets(raw[torch.arange(len(raw), device=raw.device), slots])
        return BoxLosses(
            F.cross_entropy(raw[..., 4], slots, reduction="none"),
            self.box_weight * (terms - wanted).square().sum(-1),
            F.one_hot(slots, raw.shape[1]).float(),
        )

    def decode(self, maps: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """The boxes (B, count, 4) and probabilities (B, count) of the most confident slots."""
        raw = flatten_slots(maps)
        scores, slots = _most_confident(raw, count)
        terms = _squash_offsets(_pick(raw, slots))
        priors, grids = self.priors(maps)
        return self.coder.decode(priors[slots], terms, 1) / grids[slots], scores


def _most_confident(raw: Tensor, count: int) -> tuple[Tensor, Tensor]:
    confidence = raw[..., 4].softmax(-1)
    return confidence.topk(confidence[:, :count].shape[1])  # unlike `min`, a slice follows the size in an export


def _pick(raw: Tensor, slots: Tensor) -> Tensor:
    return raw.gather(1, slots[..., None].expand(-1, -1, 5))


def _squash_offsets(raw: Tensor) -> Tensor:
    return torch.cat([raw[..., :2].sigmoid(), raw[..., 2:4]], -1)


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
        votes, cells = _most_confident(raw, self.voters)
        boxes = _edge_boxes(_pick(raw, cells), _points(maps)[cells]).clamp(0, 1)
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
