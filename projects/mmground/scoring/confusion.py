"""Precision, recall and the confusion of classes, at a threshold for each class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmground.scoring.average_precision import greedy_match
from mmground.scoring.box_ap import predicted_labels
from mmground.scoring.boxes import box_iou, covered_share
from mmground.scoring.samples import Sample, Truth

_IOU = 0.5


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's predictions in descending score, each with its class, beside the truth."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    truth: Truth

    @classmethod
    def of(cls, sample: Sample) -> "Detections":
        labels = predicted_labels(sample)
        return cls(sample.boxes[labels >= 0], sample.scores[labels >= 0], labels[labels >= 0], sample.truth)


def confusion_matrix(images: Iterable[Detections], thresholds: Sequence[float]) -> np.ndarray:
    """(K + 1, K + 1) counts: a row for each true class, a column for each predicted one, and last "nothing".

    Predictions first take the boxes of their own class, as for AP50, and those that are left take other classes'.
    """
    nothing, least = len(thresholds), np.array(thresholds)
    matrix = np.zeros((nothing + 1, nothing + 1), np.int64)
    for image in images:
        truth, is_kept = image.truth, image.scores >= least[image.labels]
        boxes, labels = image.boxes[is_kept], image.labels[is_kept]
        overlaps = box_iou(boxes, truth.boxes)
        taken = greedy_match(overlaps * (labels[:, None] == truth.labels), [_IOU])[0]
        is_its_crowd = labels[:, None] == np.array(truth.ignored_labels, np.int64)
        in_crowds = covered_share(boxes, np.reshape(truth.ignored_boxes, (-1, 4))) * is_its_crowd
        counts = (taken >= 0) | (in_crowds.max(1, initial=0) < _IOU)
        is_free = (counts & (taken < 0))[:, None] & ~np.isin(np.arange(len(truth.boxes)), taken)
        taken = np.maximum(taken, greedy_match(overlaps * is_free, [_IOU])[0])
        np.add.at(matrix, (np.append(truth.labels, nothing)[taken[counts]], labels[counts]), 1)
        np.add.at(matrix[:, nothing], np.delete(truth.labels, taken[taken >= 0]), 1)
    return matrix


def class_report(matrix: np.ndarray, names: Sequence[str], thresholds: Sequence[float]) -> dict[str, dict[str, Any]]:
    """Each class's counts, and its precision and recall in percent; None where there is nothing to divide by."""
    counts = (values.tolist() for values in (matrix.sum(1), matrix.sum(0), matrix.diagonal()))
    columns = zip(names, thresholds, *counts, strict=False)
    return {
        name: {
            "threshold": threshold,
            "boxes": boxes,
            "predicted": predicted,
            "correct": correct,
            "precision": 100 * correct / predicted if predicted else None,
            "recall": 100 * correct / boxes if boxes else None,
        }
        for name, threshold, boxes, predicted, correct in columns
    }
