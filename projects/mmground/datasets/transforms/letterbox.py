"""Fitting an image into a square without changing its shape."""

from collections.abc import Sequence
from typing import Any

import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import autocast_box_type

MEAN_COLOUR = (104, 116, 124)  # ImageNet's, in BGR


@TRANSFORMS.register_module()
class Letterbox(BaseTransform):
    """Scale the long side to `size` and centre the image on a square. An odd pixel of padding goes right or below.

    Boxes move exactly as the pixels do. `scale_factor` and `pad_offset` record the way back.

    Args:
        fill: The colour of the padding, in BGR.
        interpolation: As in `mmcv.imresize`.
    """

    def __init__(self, size: int, fill: Sequence[int] = MEAN_COLOUR, interpolation: str = "area") -> None:
        self.size = size
        self.fill = tuple(fill)
        self.interpolation = interpolation

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results["img"]
        height, width = image.shape[:2]
        new_width, new_height = (max(1, round(side * self.size / max(height, width))) for side in (width, height))
        left, top = (self.size - new_width) // 2, (self.size - new_height) // 2
        canvas = np.empty((self.size, self.size, 3), image.dtype)
        canvas[:] = self.fill
        canvas[top : top + new_height, left : left + new_width] = mmcv.imresize(
            image, (new_width, new_height), interpolation=self.interpolation, backend="cv2"
        )
        scale = (new_width / width, new_height / height)
        if results.get("gt_bboxes") is not None:
            results["gt_bboxes"].rescale_(scale)
            results["gt_bboxes"].translate_((left, top))
        earlier_scale, earlier_offset = results.get("scale_factor", (1, 1)), results.get("pad_offset", (0, 0))
        results.update(
            img=canvas,
            img_shape=(self.size, self.size),
            scale_factor=(earlier_scale[0] * scale[0], earlier_scale[1] * scale[1]),
            pad_offset=(earlier_offset[0] * scale[0] + left, earlier_offset[1] * scale[1] + top),
        )
        return results
