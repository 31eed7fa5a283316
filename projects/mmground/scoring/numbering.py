"""Noticing COCO results whose classes are numbered in another way than the data's, or whose boxes are corners.

Both are valid files that would score near 0. The data's own boxes tell them from those of a weak model.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mmground.errors import GroundingError
from mmground.formats.predictions import Predictions
from mmground.formats.records import Records
from mmground.scoring.boxes import box_iou
from mmground.scoring.samples import Truth

_BEST_BOXES, _IOU = 100, 0.5
_CLEAR = 4  # another reading must fit so many times as often


def checked_results(
    lines: Iterable[tuple[str, Predictions]], records: Records, path: Path
) -> Iterator[tuple[str, Predictions]]:
    """The lines, one for each record in order; after the last, an error if another reading clearly fits better."""
    pairs: list[tuple[int, int]] = []  # the class of a true box, and of the best prediction on it
    found, found_as_corners, may_be_corners = 0, 0, True
    for (where, predictions), record in zip(lines, records, strict=True):
        yield where, predictions
        truth, best = Truth.from_record(record), np.argsort(-predictions.scores, kind="stable")[:_BEST_BOXES]
        if not len(best):
            continue
        boxes = predictions.boxes[best]
        is_on = box_iou(boxes, truth.boxes) >= _IOU
        is_found = is_on.any(0)
        found += int(is_found.sum())
        if predictions.labels is not None:
            given = predictions.labels[best][is_on.argmax(0)]
            pairs += zip(truth.labels[is_found].tolist(), given[is_found].tolist(), strict=True)
        corners = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        if may_be_corners := may_be_corners and bool((corners[:, 2:] >= corners[:, :2]).all()):
            found_as_corners += int((box_iou(corners, truth.boxes) >= _IOU).any(0).sum())
    if may_be_corners and found_as_corners > 2 * found:
        raise GroundingError(f'{path}: its boxes fit the data as [x1, y1, x2, y2]; a "bbox" is [x, y, width, height]')
    right = sum(true == given for true, given in pairs)
    for shift, neighbour in ((-1, "before"), (1, "after")):
        shifted = [true for true, given in pairs if given == true + shift]
        if len(set(shifted)) > 1 and len(shifted) > max(_CLEAR * right, len(pairs) / 2):
            raise GroundingError(
                f"{path}: {len(shifted):,} of the {len(pairs):,} objects that it finds have the class {neighbour} "
                'their own; "category_id" must be the "id" of the data\'s category'
            )
