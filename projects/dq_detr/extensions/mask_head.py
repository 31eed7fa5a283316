"""Referring segmentation: a mask for each query, as in MaskFormer."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dq_detr.head import DualQueryHead
from dq_detr.memory import Memory, unpadded
from mmground.errors import GroundingError
from mmground.models.layers import mlp
from mmground.models.matching import Matches
from mmground.models.samples import sample_name
from mmground.models.targets import Targets


def mask_targets(targets: Targets, size: torch.Size) -> Tensor:
    """(B, G, *size): the share of each cell that each true mask covers, on a grid over the unpadded image."""
    result = targets.boxes.new_zeros((*targets.is_real.shape, *size))
    for row, sample in enumerate(targets.samples):
        if not targets.sizes[row]:
            continue
        if "masks" not in sample.gt_instances:
            raise GroundingError(
                f"{sample_name(sample)}: it has no masks; set `masks=True` in the data set, and `with_mask=True` in "
                "LoadAnnotations"
            )
        height, width = sample.img_shape[:2]
        masks = sample.gt_instances.masks.to_tensor(result.dtype, result.device)
        result[row, : len(masks)] = F.adaptive_avg_pool2d(masks[:, :height, :width], (size[0], size[1]))
    return result


@MODELS.register_module()
class RefMaskHead(DualQueryHead):
    """A `DualQueryHead` that also predicts masks: the product of each image query with an embedding of the pixels.

    Args:
        mask_dims: The width of that embedding.
        upscale: How many times finer the masks are than the finest feature map.
        mask_weight, dice_weight: Of the masks' cross-entropy and Dice loss.
        kwargs: As in `DualQueryHead`.
    """

    query_output_names = ("query_masks",)

    def __init__(
        self, mask_dims: int = 16, upscale: int = 4, mask_weight: float = 2.0, dice_weight: float = 2.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        width, self.mask_weight, self.dice_weight = self.embed_dims, mask_weight, dice_weight
        layers = nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, mask_dims * upscale**2, 1)
        self.pixel_embedding = nn.Sequential(*layers, nn.PixelShuffle(upscale))
        self.mask_embedding = mlp(width, width, mask_dims)

    def query_outputs(self, features: Tensor, memory: Memory) -> tuple[Tensor]:
        """(B, Q, h, w) mask logits over the unpadded image."""
        pixels = memory.images.per_text(unpadded(self.pixel_embedding(memory.images.maps[0]), memory.images))
        return (torch.einsum("bqc,bchw->bqhw", self.mask_embedding(features[:, 0]), pixels),)

    def query_losses(self, features: Tensor, memory: Memory, targets: Targets, matches: Matches) -> dict[str, Tensor]:
        """The losses of the last layer's matched masks."""
        logits = self.query_outputs(features[-1], memory)[0][matches.text, matches.query[-1]].float()  # (K, h, w)
        truth = mask_targets(targets, logits.shape[1:])[matches.text, matches.target[-1]]
        entropy = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean((1, 2))
        dice = 1 - (2 * (logits.sigmoid() * truth).sum((1, 2)) + 1) / ((logits.sigmoid() + truth).sum((1, 2)) + 1)
        return {"loss_mask": self.mask_weight * entropy.sum(), "loss_dice": self.dice_weight * dice.sum()}
