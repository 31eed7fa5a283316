"""Boxes on another scale or in another order than xyxy pixels: converting them, and noticing when that is needed."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from mmground.errors import GroundingError, ImageError
from mmground.formats import fields
from mmground.formats.predictions import BOX_KEYS, Predictions
from mmground.formats.records import Record
from mmground.scoring.boxes import box_iou
from mmground.utils.images import image_size

SCALES = ("pixels", "1", "1000")
ORDERS = {"xyxy": [0, 1, 2, 3], "yxyx": [1, 0, 3, 2]}
_READINGS = list(product(SCALES, ORDERS))
_CHECKED_LINES, _LEAST_HITS, _MARGIN = 500, 5, 1.1


def _converted(boxes: np.ndarray, scale: Any, order: str, size: Any) -> np.ndarray:
    """`scale` is a name, or the (width, height) of the resized image that the model saw."""
    if scale == "pixels":
        return boxes[..., ORDERS[order]]
    return boxes[..., ORDERS[order]] * np.tile(size, 2) / np.resize(np.array(scale, float), 4)


def _checked_scale(scale: Any) -> Any:
    if isinstance(scale, list) and len(scale) == 2 and None not in scale:
        return [fields.as_size(side, 'a side in "box_scale"') for side in scale]
    if fields.id_key(scale) not in SCALES:
        raise fields.wrong("the box scale", '"pixels", 1, 1000 or [width, height]', scale)
    return fields.id_key(scale)


def are_outside(boxes: np.ndarray, sizes: Any) -> bool:
    """Whether most of (N, 4) boxes end well beyond their images' (width, height), which is NaN where it is unknown."""
    return 2 * (boxes[:, 2:] > _MARGIN * np.array(sizes)).any(1).sum() > len(boxes)


@dataclass(eq=False)
class BoxFormat:
    """The scale and order of one file's boxes. None means that the user did not say, and a line may state its own."""

    scale: str | int | None = None
    order: str | None = None
    _seen: list[tuple[str, np.ndarray, tuple[float, float], np.ndarray]] = field(default_factory=list)
    _header_size: Any = field(default_factory=lambda: lru_cache(maxsize=None)(image_size))

    def in_pixels(self, where: str, predictions: Predictions, record: Record) -> Predictions:
        """A line with xyxy boxes in the image's pixels. The first lines' best boxes are kept for `check`."""
        stated, boxes = predictions.stated, predictions.boxes
        if "labels" in stated and not stated.get("box_scale", self.scale):
            raise GroundingError(
                'a raw response needs --box-scale pixels|1|1000, or "box_scale" in its line; Gemini\'s also needs '
                "--box-order yxyx"
            )
        scale = _checked_scale(stated.get("box_scale", self.scale or "pixels"))
        if str(order := stated.get("box_order", self.order or "xyxy")) not in ORDERS:
            raise fields.wrong("the box order", '"xyxy" or "yxyx"', order)
        is_kept = len(boxes) and len(self._seen) < _CHECKED_LINES and stated.keys().isdisjoint(BOX_KEYS)
        if is_kept and (truth := np.array([item["bbox"] for item in record["instances"]])).max(initial=0) > 2:
            self._seen.append((where, boxes[predictions.scores.argmax()], self._size(record, False), truth))
        if not len(boxes) or (scale, order) == ("pixels", "xyxy"):
            return predictions
        return replace(predictions, boxes=_converted(boxes, scale, order, self._size(record, scale != "pixels")))

    def _size(self, record: Record, is_needed: bool) -> tuple[float, float]:
        if record["width"] and record["height"]:
            return record["width"], record["height"]
        try:
            return self._header_size(record["img_path"])
        except ImageError as error:
            if is_needed:
                raise GroundingError(f'{error}; --box-scale needs the image, or its "width" and "height"') from None
            return np.nan, np.nan

    def check(self) -> str | None:
        """Refuse boxes that need an option which was not given. Returns a doubt about one that was."""
        if not self._seen:
            return None
        places, best, sizes, truths = zip(*self._seen, strict=True)
        boxes, used = np.array(best), (fields.id_key(self.scale or "pixels"), self.order or "xyxy")
        readings = np.stack([_converted(boxes, *reading, sizes) for reading in _READINGS], 1)  # (N, 6, 4)
        is_hit = [(box_iou(row, truth) >= 0.5).any(1) for row, truth in zip(readings, truths, strict=True)]
        hits = dict(zip(_READINGS, np.sum(is_hit, 0).tolist(), strict=True))
        scale, order = max(hits, key=hits.__getitem__)
        if (most := hits[scale, order]) > 2 * hits.get(used, len(boxes)) and most >= max(_LEAST_HITS, len(boxes) / 4):
            doubt = (
                f"{most:,} of {len(boxes):,} boxes fit the data with --box-scale {scale} --box-order "
                f"{order}, and {hits[used]:,} as they were read"
            )
            if (self.scale and scale != used[0]) or (self.order and order != used[1]):
                return doubt
            raise GroundingError(f"{places[0]} and on: {doubt}; give those options")
        sides = np.abs(boxes).max(1)
        if self.scale is None and 2 * ((sides > 0) & (sides <= 1.5)).sum() > len(boxes):
            raise GroundingError(f"{places[0]}: the predictions are on a scale of 0 to 1; give --box-scale 1")
        if self.scale is None and are_outside(boxes[:, ORDERS[used[1]]], sizes):
            raise GroundingError(
                f"{places[0]} and on: most boxes reach far outside their images; for a grid from 0 to 1000 give "
                "--box-scale 1000, or else --box-scale pixels"
            )
        return None
