"""A random crop that loses no box, since a phrase must keep something to refer to."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class BoxKeepingCrop(BaseTransform):
    """Crop to sides between `min_size` and `max_size`, drawing again while a box would vanish.

    Boxes are clipped to the crop. After `max_tries` draws the image is left whole.
    """

    def __init__(self, min_size: int = 384, max_size: int = 1333, max_tries: int = 100) -> None:
        self.min_size = min_size
        self.max_size = max_size
        self.max_tries = max_tries

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        size = np.array(results["img"].shape[1::-1])  # width, height
        boxes = results["gt_bboxes"]
        corners = boxes if isinstance(boxes, np.ndarray) else boxes.numpy()
        for _ in range(self.max_tries):
            crop = np.random.randint(np.minimum(self.min_size, size), np.minimum(self.max_size, size) + 1)
            origin = np.random.randint(0, size - crop + 1)
            moved = (corners - np.tile(origin, 2)).clip(0, np.tile(crop, 2)).astype(np.float32)
            if (moved[:, 2:] > moved[:, :2]).all():
                (left, top), (right, bottom) = origin, origin + crop
                results["img"] = results["img"][top:bottom, left:right]
                results["img_shape"] = results["img"].shape[:2]
                results["gt_bboxes"] = moved if isinstance(boxes, np.ndarray) else type(boxes)(moved)
                break
        return results
