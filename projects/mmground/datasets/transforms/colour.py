"""Colour augmentation that keeps the hue, which a caption may name."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
@dataclass(eq=False)
class RandomSaturationValue(BaseTransform):
    """Scale an 8-bit `img`'s HSV saturation and value, by factors from 1 ± `saturation` and 1 ± `value`."""

    saturation: float = 0.5
    value: float = 0.5

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        factors = 1 + np.random.uniform(-1, 1, 3) * (0, self.saturation, self.value)
        table = (np.arange(256)[None, :, None] * factors).round().clip(0, 255).astype(np.uint8)
        hsv = cv2.LUT(cv2.cvtColor(results["img"], cv2.COLOR_BGR2HSV), table)
        results["img"] = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)
        return results
