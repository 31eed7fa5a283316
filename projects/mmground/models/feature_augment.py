"""Augmentation behind a frozen backbone, where pixels can no longer be changed."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import nn

from mmground.models.features import ImageFeatures

_SIDE_WORDS = re.compile(r"\b(left|right)", re.IGNORECASE)


@MODELS.register_module()
class MirrorFeatures(nn.Module):
    """Mirror the backbone's maps, with the boxes and masks, and drop whole channels.

    This is a regulariser, not the encoding of a mirrored photograph. It acts after the backbone, so a run trains
    alike with and without the feature cache. Padded images, and images with a caption that says "left" or "right",
    are not mirrored.
    """

    def __init__(self, prob: float = 0.5, channel_dropout: float = 0.0) -> None:
        super().__init__()
        self.prob = prob
        self.dropout = nn.Dropout2d(channel_dropout)

    def forward(self, images: ImageFeatures, samples: Sequence[DetDataSample]) -> ImageFeatures:
        """Return the augmented features. The boxes and masks of `samples`, one for each text, are mirrored in place."""
        count = len(images.maps[0])
        image_of = range(count) if images.index is None else images.index.tolist()
        mirrored = torch.rand(count) < self.prob
        if images.is_padding is not None:
            mirrored &= ~images.is_padding[0][:, 0, -1].cpu()
        for image, sample in zip(image_of, samples, strict=True):
            if _SIDE_WORDS.search(sample.text):
                mirrored[image] = False
        for flip, sample in zip(mirrored[list(image_of)].tolist(), samples, strict=True):
            if flip:
                boxes = sample.gt_instances.bboxes[:, [2, 1, 0, 3]]
                boxes[:, 0::2] = sample.img_shape[1] - boxes[:, 0::2]
                sample.gt_instances.bboxes = boxes
                if "masks" in sample.gt_instances:
                    sample.gt_instances.masks = sample.gt_instances.masks.flip()
        rows = mirrored.nonzero()[:, 0].to(images.maps[0].device)
        maps = [self.dropout(level).clone() for level in images.maps]
        for level in maps:
            level[rows] = level[rows].flip(-1)
        return replace(images, maps=tuple(maps))
