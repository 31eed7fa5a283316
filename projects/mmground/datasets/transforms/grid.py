"""Resizing to whole patches of a vision transformer."""

from typing import Any

from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS

from mmground.utils.images import grid_size


@TRANSFORMS.register_module()
class ResizeToGrid(Resize):
    """Scale the long side to `long_side`, and the other to the multiple of `step` that best keeps the shape.

    A short side under `min_short_side` is stretched to it, so that a panorama keeps enough patches.
    """

    is_deterministic = True

    def __init__(self, long_side: int, min_short_side: int, step: int = 32) -> None:
        super().__init__(scale=(long_side, long_side), backend="pillow", interpolation="bicubic")
        self.long_side, self.min_short_side, self.step = long_side, min_short_side, step

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        results["scale"] = grid_size(width, height, self.long_side, self.min_short_side, self.step)
        for resize in (self._resize_img, self._resize_bboxes, self._record_homography_matrix):
            resize(results)
        return results
