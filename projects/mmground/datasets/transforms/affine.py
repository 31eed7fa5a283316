"""The random warp of YOLOv3 and ReSC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type

from mmground.datasets.transforms.letterbox import MEAN_COLOUR

_ATTEMPTS = 20


def warp_boxes(boxes: np.ndarray, matrix: np.ndarray, degrees: float) -> np.ndarray:
    """The hull of each (N, 4) box's warped corners, shrunk a little, since a turned object seldom fills its hull."""
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) @ matrix[:2, :2].T + matrix[:2, 2]
    low, high = corners.min(1), corners.max(1)
    angle = np.radians(degrees)
    half = (high - low) / 2 * np.sqrt(max(abs(np.sin(angle)), abs(np.cos(angle))))
    return np.concatenate([(low + high) / 2 - half, (low + high) / 2 + half], 1)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


@TRANSFORMS.register_module()
@dataclass(eq=False)
class BoxKeepingAffine(BaseTransform):
    """Rotate and scale about the centre, shift, then shear. The caption's objects stay in view.

    A warp that would push a box out is drawn again; if none of 20 fits, the sample is left as it is.

    Args:
        rotate, shear: The largest angles, in degrees.
        scale: The range of the factor.
        shift: The largest shift, as a share of the side.
        min_visible: The share of each box's area that must stay inside the image.
        fill: The colour of what comes into view, in BGR.
    """

    rotate: float = 5
    scale: Sequence[float] = (0.9, 1.1)
    shift: float = 0.1
    shear: float = 2
    min_visible: float = 0.25
    fill: Sequence[int] = MEAN_COLOUR

    def _draw(self, width: int, height: int) -> tuple[np.ndarray, float]:
        degrees = np.random.uniform(-self.rotate, self.rotate)
        matrix, shear = np.eye(3), np.eye(3)
        matrix[:2] = cv2.getRotationMatrix2D(
            (width / 2, height / 2), degrees, np.random.uniform(self.scale[0], self.scale[1])
        )
        matrix[:2, 2] += np.random.uniform(-self.shift, self.shift, 2) * (width, height)
        shear[0, 1], shear[1, 0] = np.tan(np.radians(np.random.uniform(-self.shear, self.shear, 2)))
        return shear @ matrix, degrees

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        has_boxes = results.get("gt_bboxes") is not None
        boxes = results["gt_bboxes"].numpy() if has_boxes else np.zeros((0, 4))
        for _ in range(_ATTEMPTS):
            matrix, degrees = self._draw(width, height)
            warped = warp_boxes(boxes, matrix, degrees)
            visible = warped.clip(0, (width, height, width, height))
            if (_areas(visible) >= self.min_visible * _areas(warped)).all():
                break
        else:
            return results
        matrix[:2, 2] += matrix[:2, :2].sum(1) / 2 - 0.5  # OpenCV counts from a pixel's centre, boxes from its corner
        results["img"] = cv2.warpAffine(results["img"], matrix[:2], (width, height), borderValue=tuple(self.fill))
        if has_boxes:
            results["gt_bboxes"] = HorizontalBoxes(visible.astype(np.float32))
        return results
