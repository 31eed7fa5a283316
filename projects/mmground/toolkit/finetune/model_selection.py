"""The rules that choose which fitted classes are kept, and their tiles and thresholds."""

from collections.abc import Mapping
from itertools import compress

import numpy as np
from mmengine.config import Config
from scipy.special import expit, logit

from mmground.formats.limits import DEFAULT_THRESHOLD
from mmground.scoring.average_precision import Pool
from mmground.scoring.diagnosis import PRCurve
from mmground.scoring.intervals import Difference
from mmground.toolkit.finetune.cross_validation import FEWEST_FOR_AN_INTERVAL, METRIC, Comparison, class_metric
from mmground.toolkit.finetune.data import Splits
from mmground.toolkit.finetune.few_shot import box_sizes, expected_threshold
from mmground.toolkit.inference.postprocessing.tile_merger import sides_to_try, windows
from mmground.utils.images import image_size

_NEARLY_NOTHING, _CLEAR_GAIN = 15, 15  # points of AP50
_THRESHOLD_BOXES = 5  # the weight of the expected threshold, as a number of boxes
NMS_THRESHOLDS = (0.4, 0.55, 0.7, 0.85, 1.0)
_NMS_TOLERANCE = 0.5  # points of AP50
TILES_MUST_GAIN, GOOD_ENOUGH = 2, 80  # points of AP, which tells tiles apart where AP50 no longer does
_VIEWS_A_MINUTE = 30  # that one core encodes. A fixed figure, so that every machine makes the same choice
_NOT_KEPT = "keeps the base model's predictions"


def tiles_to_try(splits: Splits, minutes: float) -> list[int]:
    """The sides that validation chooses among: one that suits the boxes, and others that can be encoded in time."""
    sizes = [image_size(record["img_path"]) for record in (*splits.train, *splits.val)]
    first, *others = sides = sides_to_try(box_sizes(splits.train))
    views = len(sizes) + np.cumsum([sum(len(windows(*size, side)) for size in sizes) for side in sides])
    return [first, *compress(others, views[1:] <= _VIEWS_A_MINUTE * minutes)] if len(sizes) > 1 else [first]


def strictest_nms(scores: Mapping[float, float]) -> float:
    """The lowest threshold whose AP50 is about the best. Unless objects overlap, that leaves the fewest duplicates."""
    return min(limit for limit, score in scores.items() if score >= max(scores.values()) - _NMS_TOLERANCE)


def select_classes(
    comparison: Comparison, scores: Mapping[str, Difference], cfg: Config
) -> tuple[dict[str, float], dict[str, str]]:
    """Decide which classes get their heads. `scores` are with all classes tuned, and `cfg` is the base model's.

    Returns:
        The threshold of each such class, and remarks for the report by `class_metric`.
    """
    plan, thresholds, remarks = comparison.plan, {}, {}
    before, after, counts = comparison.table(()), comparison.table(plan.classes), plan.shows & plan.validates
    val_before, val_after = (each.scores_at_half((plan.rows >= plan.num_train).astype(int)) for each in (before, after))
    old_thresholds, default = cfg.get("class_thresholds") or {}, cfg.get("score_threshold", DEFAULT_THRESHOLD)
    for label, name in enumerate(plan.classes):
        score, shown = scores.get(key := class_metric(name)), plan.shows[: plan.num_train, label]
        expected = expected_threshold(int(shown.sum()))
        if not shown.any() or score is None:
            remarks[key] = f"{_NOT_KEPT}: train has no box of it"
        elif key in val_before and val_after[key] < val_before[key] - _CLEAR_GAIN:
            # Cross-validation cannot see that the training labels are wrong, so even a small val split overrules it.
            remarks[key] = f"{_NOT_KEPT}: tuned, it fell from {val_before[key]:.1f} to {val_after[key]:.1f} on val"
        elif counts[plan.num_train :, label].any() or len(set(plan.folds[shown])) > 1:
            is_silent = not (before.pools[name][0].scores >= old_thresholds.get(name, default)).any()
            if _is_better(score, counts[:, label].sum(), is_silent):
                thresholds[name] = best_threshold(after.pools[name][0], expected)
            else:
                remarks[key] = f"{_NOT_KEPT}: tuned, it scored {score.score:.1f}"
        elif max(score.baseline, scores[METRIC].baseline) < _NEARLY_NOTHING:
            thresholds[name], remarks[key] = expected, "tuned, but too few images to validate it"
        else:
            remarks[key] = f"{_NOT_KEPT}: too few images to validate it"
    return thresholds, remarks


def _is_better(score: Difference, images: int, is_silent: bool) -> bool:
    """Whether a class's AP50 rose. On very few images it must rise clearly, or from nearly nothing.

    A base model that `is_silent` gives no box of the class at its threshold, so a tie is enough.
    """
    if score.baseline < _NEARLY_NOTHING:
        return score.difference > 0
    if is_silent:
        return score.difference >= 0
    return score.difference > (0 if images >= FEWEST_FOR_AN_INTERVAL else _CLEAR_GAIN)


def best_threshold(pool: Pool, expected: float) -> float:
    """Between the last box of the best F1 and the next. With few boxes, it is drawn towards the `expected` one."""
    if (best := PRCurve.of(pool).best_f1()) is None:
        return expected
    lower = pool.scores[pool.scores < best["threshold"]][:1]
    value, boxes = logit(np.clip([best["threshold"], *lower], 1e-4, 1 - 1e-4)).mean(), pool.num_instances.sum()
    value = (boxes * value + _THRESHOLD_BOXES * logit(expected)) / (boxes + _THRESHOLD_BOXES)
    return int(expit(value) * 1e4) / 1e4  # rounded down, so that a box at it stays
