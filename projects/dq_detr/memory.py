"""Feature maps as the flat sequence of tokens that attention reads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from mmground.models import ImageFeatures, TextFeatures
from mmground.models.features import flatten_maps, padding_masks


def cell_centres(is_padding: Tensor) -> Tensor:
    """(N, H * W, 2): the x and y of each cell's centre, as fractions of the unpadded image."""
    is_image = (~is_padding).float()
    steps = torch.ones_like(is_image)
    x = (steps.cumsum(2) - 0.5) / is_image[:, :1].sum(2, keepdim=True)
    y = (steps.cumsum(1) - 0.5) / is_image[:, :, :1].sum(1, keepdim=True)
    return torch.stack([x, y], -1).flatten(1, 2)


def filled_fraction(is_padding: Tensor) -> Tensor:
    """(N, 2): the part of a map's width and height that is image."""
    is_image = (~is_padding).float()
    return torch.stack([is_image[:, 0].mean(1), is_image[:, :, 0].mean(1)], -1)


def unpadded(maps: Tensor, images: ImageFeatures) -> Tensor:
    """(N, C, H, W) maps of the padded batch, each stretched so that it spans only its image."""
    if images.is_padding is None:
        return maps
    centres = cell_centres(torch.zeros_like(maps[:1, 0], dtype=torch.bool)).unflatten(1, maps.shape[2:])
    points = centres * filled_fraction(images.is_padding[0])[:, None, None]
    return F.grid_sample(maps.float(), 2 * points - 1, align_corners=False)


@dataclass
class Memory:
    """What the decoder reads: S image tokens of N images, and T text tokens of B texts."""

    images: ImageFeatures
    texts: TextFeatures
    tokens: Tensor  # (N, S, C)
    centres: Tensor  # (N, S, 2), or (1, S, 2) when nothing is padded
    is_image: Tensor  # (B, S) False on padding

    @classmethod
    def build(cls, images: ImageFeatures, texts: TextFeatures) -> "Memory":
        masks = padding_masks(images)
        centres = torch.cat([cell_centres(mask) for mask in masks], 1)
        is_image = ~torch.cat([mask.flatten(1) for mask in masks], 1)
        if images.is_padding is not None:
            is_image = images.per_text(is_image)
        return cls(images, texts, flatten_maps(images.maps), centres, is_image.expand(texts.features.shape[0], -1))

    def layout_per_text(self, values: Tensor) -> Tensor:
        """Spread something made from `centres` to (B, ...)."""
        if self.images.is_padding is not None:
            return self.images.per_text(values)
        return values.expand(self.texts.features.shape[0], *values.shape[1:])
