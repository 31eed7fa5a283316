"""Appearance descriptors of each cell and its box, which tell apart objects that a detector has no word for."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.nn import functional as F

DESCRIBER = dict(type="HFBackbone", name="facebook/dinov2-small", frozen=True)
_SPREAD = 1.19  # CLIP's standard deviation of colours over ImageNet's; their means agree
_PLAIN = 9  # channels of shape and colour
_CELL = 1 / 24  # of the image's side


@MODELS.register_module()
class DescribedProposer(nn.Module):
    """Adds a second encoder's features of each cell and its box to a frozen detector's three maps.

    The second encoder sees the image at 14/32 of its size, so that DINOv2 has a patch for each cell of OWL-ViT B/32.

    Args:
        proposer: An `OwlProposer`.
        describer: An `HFBackbone`.
    """

    def __init__(self, proposer: dict[str, Any] | nn.Module, describer: dict[str, Any]) -> None:
        super().__init__()
        self.proposer = proposer if isinstance(proposer, nn.Module) else MODELS.build(proposer)
        self.describer = MODELS.build(describer)

    @property
    def look_channels(self) -> int:
        return 3 * self.describer.model.config.hidden_size + _PLAIN

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features, keys, boxes = self.proposer(pixels)
        small = F.avg_pool2d(F.interpolate(pixels, scale_factor=0.875, mode="bilinear"), 2)
        patches = self.describer(_SPREAD * small)[0]
        with torch.autocast(pixels.device.type, enabled=False):
            return features, keys, boxes, _looks(patches.float(), F.avg_pool2d(small, 7).float(), boxes.float())


def _looks(patches: Tensor, colours: Tensor, boxes: Tensor) -> Tensor:
    """(N, 3C + 9, H, W): the patches' mean in each box, its contrast with the surroundings, and their mean in the cell.

    Then the box's shape, and the colour of its middle, to which both encoders are nearly blind.
    """
    ones = torch.ones_like(boxes[:, 0])
    cell = torch.stack([1 / ones.sum(2, keepdim=True) * ones, 1 / ones.sum(1, keepdim=True) * ones], -1)
    centres = (torch.stack([ones.cumsum(2), ones.cumsum(1)], -1) - 0.5) * cell
    middle, size = boxes[:, :2].permute(0, 2, 3, 1), boxes[:, 2:].permute(0, 2, 3, 1).clamp(min=1e-3)
    inside, around, in_cell = (
        F.normalize(box_means(patches, torch.cat(box, -1)), dim=-1)
        for box in ((middle, size), (middle, 1.5 * size + _CELL), (centres, cell))
    )
    sides = size.log() + 2
    off_centre = 2 * ((middle - centres) / (size + _CELL)).abs().clamp(max=2)
    shape = [sides, sides.mean(-1, keepdim=True).square() / 2, (sides[..., :1] - sides[..., 1:]).abs(), off_centre]
    plain = [0.25 * torch.cat(shape, -1), 0.2 * box_means(colours, torch.cat([middle, 0.7 * size], -1))]
    return torch.cat([inside, inside - around, 0.5 * in_cell, *plain], -1).permute(0, 3, 1, 2)


def box_means(patches: Tensor, boxes: Tensor) -> Tensor:
    """(N, H, W, C): the mean of (N, C, h, w) `patches` in each of (N, H, W, 4) boxes of cx, cy, w, h as fractions."""
    corners = bbox_cxcywh_to_xyxy(boxes).flatten(1, 2)

    def covered(ones: Tensor, axis: int) -> Tensor:
        ends, step = ones.cumsum(0) / ones.sum(), 1 / ones.sum()
        low, high = corners[..., axis, None], corners[..., axis + 2, None]
        return (torch.minimum(high, ends) - torch.maximum(low, ends - step)).clamp(min=0)

    across, down = covered(torch.ones_like(patches[0, 0, 0]), 0), covered(torch.ones_like(patches[0, 0, :, 0]), 1)
    weights = (down[..., None] * across[:, :, None]).flatten(2)
    means = weights @ patches.flatten(2).transpose(1, 2) / weights.sum(2, keepdim=True).clamp(min=1e-9)
    return means.reshape(*boxes.shape[:3], -1)


def describe_cells(maps: Sequence[Tensor]) -> Tensor:
    """(N, H, W, D) descriptors from a `DescribedProposer`'s maps. Each part's weight says how far it is trusted."""
    features, keys, _, looks = (level.float().permute(0, 2, 3, 1) for level in maps)
    embedding, shift = keys[..., :-1], keys[..., -1:]
    parts = [0.7 * F.normalize(features, dim=-1), F.normalize(embedding, dim=-1), looks, 0.1 * shift]
    return torch.cat(parts, -1)


def appearances(maps: Sequence[Tensor]) -> Tensor:
    """(N, H, W, D) unit vectors, whose products say how alike two cells' boxes look."""
    features, keys, _, looks = (level.float().permute(0, 2, 3, 1) for level in maps)
    parts = (features, keys[..., :-1], looks[..., : (looks.shape[-1] - _PLAIN) // 3])
    return torch.cat([F.normalize(part, dim=-1) for part in parts], -1) / 3**0.5
