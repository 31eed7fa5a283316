"""Transforms that move the pixels, the boxes and the masks together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type
from mmdet.structures.mask import BitmapMasks

from mmground.utils.images import grid_size

MEAN_COLOUR = (104, 116, 124)  # ImageNet's, in BGR
_WARP_ATTEMPTS = 20


def _warp_pixels(pixels: np.ndarray, matrix: np.ndarray, size: tuple[int, int], **options: Any) -> np.ndarray:
    """`cv2.warpAffine` for a matrix that counts from a pixel's corner, as boxes do. OpenCV counts from its centre."""
    linear, shift = matrix[:2, :2], matrix[:2, 2]
    return cv2.warpAffine(pixels, np.column_stack([linear, shift + linear.sum(1) / 2 - 0.5]), size, **options)


def _warp_masks(results: dict[str, Any], matrix: np.ndarray) -> None:
    """Move `gt_masks` onto the new `img`. Polygons become bitmaps."""
    if results.get("gt_masks") is not None:
        height, width = results["img"].shape[:2]
        masks = results["gt_masks"].to_ndarray().astype(np.uint8)
        warped = [_warp_pixels(mask, matrix, (width, height), flags=cv2.INTER_NEAREST) for mask in masks]
        results["gt_masks"] = BitmapMasks(warped, height, width)


@TRANSFORMS.register_module()
class Letterbox(BaseTransform):
    """Scale the long side to `size` and centre the image on a square. An odd pixel of padding goes right or below.

    It changes `img`, `img_shape`, `gt_bboxes` and `gt_masks`. `scale_factor` and `pad_offset` record the way back.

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
        _warp_masks(results, np.array([[scale[0], 0, left], [0, scale[1], top]]))
        return results


@TRANSFORMS.register_module()
class ResizeToGrid(Resize):
    """Resize to whole patches of a vision transformer: `long_side` by the best multiple of `step`.

    A short side under `min_short_side` is stretched to it, so that a panorama keeps enough patches.
    It reads and changes the same keys as mmdet's `Resize`.
    """

    is_deterministic = True

    def __init__(self, long_side: int, min_short_side: int, step: int = 32) -> None:
        super().__init__(scale=(long_side, long_side), backend="pillow", interpolation="bicubic")
        self.long_side, self.min_short_side, self.step = long_side, min_short_side, step

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        results["scale"] = grid_size(width, height, self.long_side, self.min_short_side, self.step)
        for resize in (self._resize_img, self._resize_bboxes, self._resize_masks, self._record_homography_matrix):
            resize(results)
        return results


@TRANSFORMS.register_module()
@dataclass(eq=False)
class BoxKeepingCrop(BaseTransform):
    """A random crop that loses no box. It changes `img`, `img_shape`, `gt_masks` and `gt_bboxes`, which it clips.

    Args:
        min_size, max_size: The range of the crop's sides.
        max_tries: After so many crops that would lose a box, the image is left whole.
    """

    min_size: int = 384
    max_size: int = 1333
    max_tries: int = 100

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
                _warp_masks(results, np.array([[1, 0, -left], [0, 1, -top]]))
                break
        return results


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
    """Rotate, scale, shift and shear at random, keeping every box in view.

    It changes `img`, `gt_bboxes` and `gt_masks`. A warp that would push a box out is drawn again; if none of 20 fits,
    the sample is left as it is.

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
        degrees, (low, high) = np.random.uniform(-self.rotate, self.rotate), self.scale
        matrix, shear = np.eye(3), np.eye(3)
        matrix[:2] = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, np.random.uniform(low, high))
        matrix[:2, 2] += np.random.uniform(-self.shift, self.shift, 2) * (width, height)
        shear[0, 1], shear[1, 0] = np.tan(np.radians(np.random.uniform(-self.shear, self.shear, 2)))
        return shear @ matrix, degrees

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results["img"].shape[:2]
        has_boxes = results.get("gt_bboxes") is not None
        boxes = results["gt_bboxes"].numpy() if has_boxes else np.zeros((0, 4))
        for _ in range(_WARP_ATTEMPTS):
            matrix, degrees = self._draw(width, height)
            warped = warp_boxes(boxes, matrix, degrees)
            visible = warped.clip(0, (width, height, width, height))
            if (_areas(visible) >= self.min_visible * _areas(warped)).all():
                break
        else:
            return results
        results["img"] = _warp_pixels(results["img"], matrix, (width, height), borderValue=tuple(self.fill))
        _warp_masks(results, matrix)
        if has_boxes:
            results["gt_bboxes"] = HorizontalBoxes(visible.astype(np.float32))
        return results
