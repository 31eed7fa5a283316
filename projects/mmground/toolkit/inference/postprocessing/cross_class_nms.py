"""One class for each object. Each class is asked by itself, so "cup" and "mug" both find the same cup."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmground.scoring.boxes import box_iou

SAME_OBJECT_IOU = 0.8


def with_best_class(predictions: Sequence[Mapping[str, Any]]) -> tuple[list[Mapping[str, Any]], dict[str, str]]:
    """The predictions, best first, without those whose object has a better one of another class.

    Two boxes are one object from an IoU of `SAME_OBJECT_IOU`, which a thing within another, such as a tie on a person,
    does not reach. Boxes of one class never remove each other: that is the model's own choice.

    Returns:
        Those that stay, and for each class that lost a box, words that name the class which took its best one.
    """
    ranked = sorted(predictions, key=lambda item: -item["score"])
    boxes = np.array([item["box"] for item in ranked], np.float64).reshape(-1, 4)
    labels = np.unique([item["label"] for item in ranked], return_inverse=True)[1]
    taker, kept, left_out = np.full(len(ranked), -1), [], dict[str, str]()
    for row, item in enumerate(ranked):
        if taker[row] < 0:
            is_same = box_iou(boxes[row, None], boxes)[0] >= SAME_OBJECT_IOU
            taker[is_same & (labels != labels[row]) & (taker < 0)] = row
            kept.append(item)
        else:
            left_out.setdefault(item["label"], f'"{ranked[taker[row]]["label"]}" took that box')
    return kept, left_out
