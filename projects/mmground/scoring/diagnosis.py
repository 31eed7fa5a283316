"""Why CMAP50 was lost, and where to put a score threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmground.scoring.average_precision import Pool, SampleMatches, interpolated_ap
from mmground.scoring.cmap import THRESHOLDS
from mmground.scoring.samples import SAME_PHRASE, Sample
from mmground.scoring.word_sets import word_iou

KINDS = ("correct", "duplicate", "wrong_phrase", "poor_box", "background")  # the first that fits is taken
GOOD_BOX = 0.5
NEAR_BOX = 0.1


@dataclass(frozen=True, eq=False)
class Diagnosis:
    kinds: np.ndarray  # (N,) indices into KINDS
    alarm_scores: np.ndarray  # for each phrase without a box, the best score that names it, or -inf


def diagnose(sample: Sample, matches: SampleMatches) -> Diagnosis:
    best, truth = sample.best(len(matches.scores)), sample.truth
    overlap, names_it = best.box_iou, best.phrase_iou[:, truth.labels] >= SAME_PHRASE
    fits = [
        matches.is_true[0],
        (best.squared_dual_iou >= THRESHOLDS[0] ** 2).any(1),
        (overlap >= GOOD_BOX).any(1),
        (names_it & (overlap >= NEAR_BOX)).any(1),
        np.ones(len(overlap), bool),
    ]
    return Diagnosis(np.argmax(fits, axis=0).astype(np.uint8), _alarm_scores(sample))


def _alarm_scores(sample: Sample) -> np.ndarray:
    truth = sample.truth
    names_it = sample.names_phrase.take([label for label in range(len(truth.phrases)) if label not in truth.marked], 1)
    if truth.unboxed_phrases:
        others = truth.caption.word_sets(truth.unboxed_phrases)
        names_it = np.hstack([names_it, word_iou(sample.predicted_words, others) >= SAME_PHRASE])
    if not names_it.size:
        return np.full(names_it.shape[1], -np.inf)
    return np.where(names_it.any(0), sample.scores[names_it.argmax(0)], -np.inf)


@dataclass(frozen=True, eq=False)
class PRCurve:
    """Precision and recall at dual IoU 0.5 when predictions from each true positive's score up are kept."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def of(cls, pool: Pool) -> "PRCurve":
        ranks = pool.true_ranks[0]
        thresholds = np.unique(pool.scores[ranks])[::-1]
        kept = np.searchsorted(-pool.scores, -thresholds, "right")
        true = np.searchsorted(ranks, kept)
        return cls(thresholds, true / kept, true / max(pool.num_instances.sum(), 1))

    def best_f1(self) -> dict[str, float] | None:
        """The threshold, and percentages; None when no prediction is right."""
        if not len(self.thresholds):
            return None
        f1 = 2 * self.precision * self.recall / (self.precision + self.recall)
        best = f1.argmax()
        values = {"f1": f1, "precision": self.precision, "recall": self.recall}
        return {"threshold": float(self.thresholds[best])} | {key: 100 * float(v[best]) for key, v in values.items()}


def error_report(pool: Pool, diagnoses: Sequence[Diagnosis], threshold: float | None = None) -> dict[str, Any]:
    """Counts of each error, over all predictions and from `threshold` up (by default, that of the best F1).

    `gain` is how far CMAP50 would rise if that kind of prediction, or the missed instances, were not there.
    """
    best = PRCurve.of(pool).best_f1()
    threshold = best["threshold"] if threshold is None and best else threshold
    kinds = np.concatenate([diagnosis.kinds for diagnosis in diagnoses])[pool.order]
    kept = kinds if threshold is None else kinds[pool.scores >= threshold]
    ranks, total = pool.true_ranks[0], int(pool.num_instances.sum())
    true = np.arange(1, len(ranks) + 1)
    now = interpolated_ap(true, ranks + 1, total)
    errors = {}
    for index, name in enumerate(KINDS[1:], 1):
        wrong = np.flatnonzero(kinds == index)
        without = interpolated_ap(true, ranks + 1 - np.searchsorted(wrong, ranks), total)
        errors[name] = {"count": len(wrong), "at_threshold": int((kept == index).sum()), "gain": 100 * (without - now)}
    errors["missed"] = {
        "count": total - len(ranks),
        "at_threshold": total - int((kept == 0).sum()),
        "gain": 100 * (interpolated_ap(true, ranks + 1, max(len(ranks), 1)) - now),
    }
    alarms = np.concatenate([diagnosis.alarm_scores for diagnosis in diagnoses])
    raised = int((np.isfinite(alarms) if threshold is None else alarms >= threshold).sum())
    rate = 100 * raised / len(alarms) if len(alarms) else None
    return {
        "best_f1": best,
        "threshold": threshold,
        "errors": errors,
        "false_alarms": {"phrases_without_a_box": len(alarms), "count": raised, "rate": rate},
    }
