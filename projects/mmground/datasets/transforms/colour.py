"""Colour augmentation that keeps the hue, which a caption may name."""

from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RandomSaturationValue(BaseTransform):
    """Multiply an 8-bit image's HSV saturation and value by factors from 1 ± `saturation` and 1 ± `value`."""

    def __init__(self, saturation: float = 0.5, value: float = 0.5) -> None:
        self.saturation = saturation
        self.value = value

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        factors = 1 + np.random.uniform(-1, 1, 3) * (0, self.saturation, self.value)
        table = (np.arange(256)[None, :, None] * factors).round().clip(0, 255).astype(np.uint8)
        hsv = cv2.LUT(cv2.cvtColor(results["img"], cv2.COLOR_BGR2HSV), table)
        results["img"] = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
        return results
