"""What the channels of a head map mean: targets, losses and decoding.

A map of shape (B, 5A, H, W) holds A slots for each cell; channel 5a + (0..4) is slot a's four box terms and its
confidence. Boxes here are xyxy fractions of the network's input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.models.task_modules import YOLOBBoxCoder
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor
from torch.nn import functional as F

from mmground.errors import GroundingError
from mmground.models.features import upload


@dataclass
class BoxLosses:
    """The losses of B texts, and the target of their confidence."""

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
    """The paper's boxes: YOLO's offsets from anchors, with one positive slot for a text.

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
        """Return cross-entropy over all slots and squared errors at the positive one, for (B, 4) true `boxes`."""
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
        scores, slots = most_confident(raw, count)
        terms = _squash_offsets(pick_slots(raw, slots))
        priors, grids = self.priors(maps)
        return self.coder.decode(priors[slots], terms, 1) / grids[slots], scores


def most_confident(raw: Tensor, count: int) -> tuple[Tensor, Tensor]:
    confidence = raw[..., 4].softmax(-1)
    return confidence.topk(confidence[:, :count].shape[1])  # unlike `min`, a slice follows the size in an export


def pick_slots(raw: Tensor, slots: Tensor) -> Tensor:
    return raw.gather(1, slots[..., None].expand(-1, -1, 5))


def _squash_offsets(raw: Tensor) -> Tensor:
    return torch.cat([raw[..., :2].sigmoid(), raw[..., 2:4]], -1)
