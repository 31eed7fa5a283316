"""Greedy matching, and average precision over a pool of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmground.scoring.boxes import ratio

RECALL_LEVELS = np.linspace(0, 1, 101)  # the very floats of pycocotools


@dataclass(frozen=True, eq=False)
class SampleMatches:
    """One sample's predictions in descending score, and at which of T thresholds each is a true positive."""

    scores: np.ndarray  # (N,)
    is_true: np.ndarray  # (T, N)
    num_instances: int


def greedy_match(quality: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """(T, N): the instance that each prediction takes at each threshold, or -1.

    Row by row, a prediction takes the free instance of the highest (N, M) quality, the lowest index on a tie, if that
    reaches the threshold.
    """
    taken = np.full((len(thresholds), len(quality)), -1)
    rows, columns = np.nonzero(quality >= min(thresholds))
    values = quality[rows, columns]
    order = np.lexsort((-values, rows))
    candidates = list(zip(rows[order].tolist(), columns[order].tolist(), values[order].tolist(), strict=True))
    for level, threshold in enumerate(thresholds):
        used: set[int] = set()
        last_row = -1
        for row, column, value in candidates:
            if value >= threshold and row != last_row and column not in used:
                taken[level, row] = column
                used.add(column)
                last_row = row
    return taken


def interpolated_ap(true: np.ndarray, kept: np.ndarray, num_instances: float) -> float:
    """COCO's AP, from the running counts of true and of all predictions at each true positive."""
    best = np.maximum.accumulate(np.append(ratio(true, kept), 0)[::-1])[::-1]
    return float(best[np.searchsorted(true / num_instances, RECALL_LEVELS)].mean())


class Pool:
    """The predictions of all samples as one ranking. Equal scores keep the order of the samples given."""

    def __init__(self, samples: Sequence[SampleMatches]) -> None:
        scores = np.concatenate([sample.scores for sample in samples])
        self.order = np.argsort(-scores, kind="stable")
        self.scores = scores[self.order]
        counts = [len(sample.scores) for sample in samples]
        self.owners = np.repeat(np.arange(len(samples), dtype=np.int32), counts)[self.order]
        is_true = np.concatenate([sample.is_true for sample in samples], axis=1)
        self.true_ranks = [np.flatnonzero(row[self.order]) for row in is_true]
        self.num_instances = np.array([sample.num_instances for sample in samples])

    def average_precisions(self, weights: np.ndarray | None = None) -> list[float]:
        """The AP at each threshold, with each sample counted `weights` times. Empty without ground truth."""
        weights = np.ones(len(self.num_instances), np.int64) if weights is None else weights
        total = float(weights @ self.num_instances)
        if total == 0:
            return []
        each = weights[self.owners]
        kept = each.cumsum()
        return [interpolated_ap(each[ranks].cumsum(), kept[ranks], total) for ranks in self.true_ranks]
