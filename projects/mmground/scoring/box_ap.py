"""COCO's box AP, for data whose phrases are class names. It equals pycocotools', and can be resampled."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mmground.scoring.average_precision import Matches, Pool, greedy_match
from mmground.scoring.boxes import box_iou, covered_share
from mmground.scoring.samples import Sample
from mmground.spans import phrase_text

THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = 100  # of one class in one image
ClassMatches = dict[str, list[Matches]]  # for each threshold; a prediction on a crowd is left out at some


def predicted_labels(sample: Sample) -> np.ndarray:
    """(N,): each prediction's class, which is the phrase that fits it best, or -1."""
    if sample.predictions.spans is not None:
        return sample.by_blocks(lambda part: np.where(part.phrase_iou.any(1), part.phrase_iou.argmax(1), -1))
    scores = sample.predictions.phrase_scores
    return sample.labels if scores is None else scores[sample.order].argmax(1)


def box_ap_result(sample: Sample) -> ClassMatches:
    """Match each class's predictions with its boxes."""
    truth, labels, result = sample.truth, predicted_labels(sample), {}
    ignored, ignored_labels = np.reshape(truth.ignored_boxes, (-1, 4)), np.array(truth.ignored_labels)
    for label in sorted({*labels.tolist(), *truth.labels.tolist()} - {-1}):
        rows, own = np.flatnonzero(labels == label)[:MAX_DETECTIONS], truth.boxes[truth.labels == label]
        is_true = greedy_match(box_iou(sample.boxes[rows], own), THRESHOLDS.tolist()) >= 0
        crowds = ignored[ignored_labels == label]
        is_kept = is_true | (covered_share(sample.boxes[rows], crowds).max(1, initial=0) < THRESHOLDS[:, None])
        result[phrase_text(truth.text, truth.phrases[label])] = [
            Matches(sample.scores[rows][kept], true[None, kept], len(own))
            for true, kept in zip(is_true, is_kept, strict=True)
        ]
    return result


class BoxAPTable:
    """`bbox/AP`, `bbox/AP50`, `bbox/AP75`, and `bbox/AP/NAME` and `bbox/AP50/NAME` for each class that has a box."""

    def __init__(self, results: Sequence[ClassMatches]) -> None:
        self.results, self.rows = results, defaultdict(list)
        for row, result in enumerate(results):
            for name in result:
                self.rows[name].append(row)
        self.pools = {
            name: [Pool([results[row][name][level] for row in rows]) for level in range(len(THRESHOLDS))]
            for name, rows in sorted(self.rows.items())
            if any(results[row][name][0].num_instances for row in rows)
        }

    def pooled(self) -> Pool:
        """The predictions of all classes at an IoU of 0.5 as one ranking, from which a threshold is chosen."""
        return Pool([levels[0] for result in self.results for levels in result.values()])

    def scores_at_half(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """Only the scores at an IoU of 0.5, in a tenth of the time."""
        scores = {
            f"bbox/AP50/{name}": 100 * value
            for name, pools in self.pools.items()
            for value in pools[0].average_precisions(None if weights is None else weights[self.rows[name]])
        }
        return {"bbox/AP50": float(np.mean(list(scores.values()))), **scores} if scores else {}

    def scores(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """In percent; empty without ground truth."""
        table = {}
        for name, pools in self.pools.items():
            own = None if weights is None else weights[self.rows[name]]
            if levels := [100 * value for pool in pools for value in pool.average_precisions(own)]:
                table[name] = levels
        if not table:
            return {}
        means = np.mean(list(table.values()), 0)
        scores = {"bbox/AP": float(means.mean()), "bbox/AP50": float(means[0]), "bbox/AP75": float(means[5])}
        scores |= {f"bbox/AP/{name}": float(np.mean(levels)) for name, levels in table.items()}
        return scores | {f"bbox/AP50/{name}": levels[0] for name, levels in table.items()}
