"""One class for each object. Each class is run by itself, so "cup" and "mug" both find the same cup."""

from dataclasses import replace

import numpy as np

from mmground.scoring.boxes import box_iou
from mmground.toolkit.inference.results import Result

SAME_OBJECT_IOU = 0.8


def with_best_class(result: Result, ranks: np.ndarray | None = None) -> Result:
    """The result without the boxes whose object has a better one of another class. Its `left_out` names that class.

    Two boxes are one object from an IoU of `SAME_OBJECT_IOU`, which an object within another, such as a tie on a
    person, does not reach. Boxes of one class never remove each other: that is the model's choice.
    The better box is the one with the higher score, or the higher of the (N,) `ranks` where those are given.
    """
    found, names = result.predictions, result.predictions.phrases(result.request.text)
    labels = np.unique(names, return_inverse=True)[1]
    taker, left_out = np.full(len(names), -1), dict[str, str]()
    for row in np.argsort(-(found.scores if ranks is None else ranks), kind="stable"):
        if taker[row] < 0:
            is_same = box_iou(found.boxes[row, None], found.boxes)[0] >= SAME_OBJECT_IOU
            taker[is_same & (labels != labels[row]) & (taker < 0)] = row
        else:
            left_out.setdefault(names[row], f'"{names[taker[row]]}" took that box')
    return replace(result.keeping(found.take(taker < 0)), left_out={**result.left_out, **left_out})
