"""COCO's AP, for data whose phrases are class names. It equals pycocotools', and can be resampled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mmground.scoring.average_precision import Pool, greedy_match
from mmground.scoring.boxes import box_iou, covered_share
from mmground.scoring.rankings import IGNORED, TRUE, Outcomes, Rankings
from mmground.scoring.samples import Sample
from mmground.spans import phrase_text

THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = 100  # of one class in one image
ClassMatches = dict[str, Outcomes]


def predicted_labels(sample: Sample) -> np.ndarray:
    """(N,): each prediction's class, which is the phrase that fits it best, or -1."""
    if sample.predictions.spans is None:
        scores = sample.predictions.phrase_scores
        return sample.labels if scores is None else scores[sample.order].argmax(1)
    exact = {words: label for label, words in reversed(list(enumerate(sample.truth.phrase_words))) if words}
    if None not in (labels := list(map(exact.get, sample.predicted_words))):
        return np.array(labels, np.int64)
    return sample.by_blocks(lambda part: np.where(part.phrase_iou.any(1), part.phrase_iou.argmax(1), -1))


def outcomes_of(scores: np.ndarray, iou: np.ndarray, in_crowds: np.ndarray) -> Outcomes:
    """From each prediction's IoU with the instances, and its share in each crowd, where a false one is ignored."""
    states = np.zeros((len(THRESHOLDS), len(scores)), np.int8)
    states[in_crowds.max(1, initial=0) >= THRESHOLDS[:, None]] = IGNORED
    states[greedy_match(iou, THRESHOLDS.tolist()) >= 0] = TRUE
    return Outcomes(scores, states, iou.shape[1])


def match_class(sample: Sample, rows: np.ndarray, label: int) -> Outcomes:
    """Match some of a sample's predictions with one label's boxes."""
    truth, scores = sample.truth, sample.scores[rows]
    if label not in truth.marked:
        return Outcomes(scores, np.zeros((len(THRESHOLDS), len(rows)), np.int8), 0)
    boxes = sample.boxes[rows]
    crowds = np.reshape(truth.ignored_boxes, (-1, 4))[np.array(truth.ignored_labels) == label]
    return outcomes_of(scores, box_iou(boxes, truth.boxes[truth.labels == label]), covered_share(boxes, crowds))


def match_classes(sample: Sample) -> dict[int, Outcomes]:
    """Match the best predictions of each label that has a prediction or a box."""
    labels = predicted_labels(sample)
    return {
        label: match_class(sample, np.flatnonzero(labels == label)[:MAX_DETECTIONS], label)
        for label in sorted({*labels.tolist(), *sample.truth.labels.tolist()} - {-1})
    }


def box_ap_result(sample: Sample) -> ClassMatches:
    """`match_classes`, keyed by class name."""
    truth = sample.truth
    return {phrase_text(truth.text, truth.phrases[label]): item for label, item in match_classes(sample).items()}


def by_class(results: Iterable[Iterable[tuple[Any, Outcomes]]]) -> dict[Any, list[tuple[int, Outcomes]]]:
    """Regroup each sample's (class, outcomes) pairs: for each class that has a box, its (sample number, outcomes)."""
    groups = defaultdict(list)
    for row, result in enumerate(results):
        for key, outcomes in result:
            groups[key].append((row, outcomes))
    return {key: groups[key] for key in sorted(groups) if any(outcomes.num_instances for _, outcomes in groups[key])}


def summary(name: str, levels: Sequence[np.ndarray]) -> dict[str, float]:
    """NAME, NAME50 and NAME75, from each class's AP at every threshold. Empty without a class."""
    if not len(levels):
        return {}
    means = np.mean(levels, 0)
    return {name: float(means.mean()), f"{name}50": float(means[0]), f"{name}75": float(means[5])}


class BoxAPTable:
    """`bbox/AP`, `bbox/AP50`, `bbox/AP75`, and `bbox/AP/NAME` and `bbox/AP50/NAME` for each class that has a box.

    Args:
        kind: What stands in place of "bbox", such as "segm".
    """

    def __init__(self, results: Sequence[ClassMatches], kind: str = "bbox") -> None:
        self.results, self.classes, self.name = results, by_class(result.items() for result in results), f"{kind}/AP"

    @cached_property
    def pools(self) -> dict[str, list[Pool]]:
        """Each class's ranking at each threshold."""
        return {
            name: [Pool([outcomes.at(level) for _, outcomes in group]) for level in range(len(THRESHOLDS))]
            for name, group in self.classes.items()
        }

    @cached_property
    def _at_all(self) -> Rankings:
        return Rankings(self.classes, len(self.results))

    @cached_property
    def _at_half(self) -> Rankings:
        return Rankings(self.classes, len(self.results), levels=1)

    def pooled(self) -> Pool:
        """The predictions of all classes at an IoU of 0.5 as one ranking, from which a threshold is chosen."""
        return Pool([outcomes.at(0) for result in self.results for outcomes in result.values()])

    def scores_at_half(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """Only the scores at an IoU of 0.5, in a tenth of the time."""
        scores = {f"{self.name}50/{name}": float(aps[0]) for name, aps in self._at_half.table(weights).items()}
        return {f"{self.name}50": float(np.mean(list(scores.values()))), **scores} if scores else {}

    def scores(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """In percent; empty without ground truth."""
        if not (table := self._at_all.table(weights)):
            return {}
        levels = np.array(list(table.values()))
        scores = summary(self.name, list(levels))
        for prefix, column in ((self.name, levels.mean(1)), (f"{self.name}50", levels[:, 0])):
            scores.update(zip((f"{prefix}/{name}" for name in table), column.tolist(), strict=True))
        return scores
