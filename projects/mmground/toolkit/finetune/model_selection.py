"""Which images judge a fitted class, whether it is delivered, and its tiles and thresholds."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from scipy.special import expit, logit

from mmground.formats.records import Record
from mmground.scoring.average_precision import Pool
from mmground.scoring.diagnosis import Curve
from mmground.scoring.intervals import Difference
from mmground.toolkit.finetune.data import Splits
from mmground.toolkit.finetune.few_shot import box_sizes
from mmground.toolkit.inference.postprocessing.tile_merger import sides_to_try, windows
from mmground.toolkit.labeling.image_groups import image_groups
from mmground.toolkit.labeling.splitting import classes_shown
from mmground.toolkit.labeling.stratification import lot
from mmground.utils.images import image_size

FOLDS = 5
FEWEST_VAL_IMAGES = 15  # that show a class; with fewer, it is cross-validated as well
FEWEST_FOR_AN_INTERVAL = 4  # images that show a class
_NEARLY_NOTHING, _CLEAR_GAIN = 15, 15  # points of AP50
_THRESHOLD_BOXES = 5  # as which the expected threshold counts
NMS_THRESHOLDS = (0.4, 0.55, 0.7, 0.85, 1.0)
_NMS_TOLERANCE = 0.5  # points of AP50
TILES_MUST_GAIN, GOOD_ENOUGH = 2, 80  # points of AP, which tells tiles apart where AP50 no longer does
_VIEWS_A_MINUTE = 30  # that one core encodes. A fixed figure, so that every machine makes the same choice


def folds_of(records: Sequence[Record], seed: int) -> np.ndarray:
    """Each record's fold. Groups of images are dealt out in turn, those of the rarest class first."""
    shown = classes_shown(records, True)
    groups, counts = image_groups(shown, 2), Counter(name for names in shown.values() for name in names)
    rarest: dict[str, tuple[float, str]] = {}
    for path, names in shown.items():
        rarest[groups[path]] = min([rarest.get(groups[path], (math.inf, "")), *((counts[n], n) for n in names)])
    in_turn = sorted(rarest, key=lambda group: (rarest[group], lot(group, seed)))
    fold_of = {group: place % FOLDS for place, group in enumerate(in_turn)}
    return np.array([fold_of[groups[record["img_path"]]] for record in records])


def tiles_to_try(splits: Splits, minutes: float) -> list[int]:
    """The sides that validation chooses among: that of the boxes' sizes, and others whose encoding fits the time."""
    sizes = [image_size(record["img_path"]) for record in (*splits.train, *splits.val)]
    first, *others = sides = sides_to_try(box_sizes(splits.train))
    views = len(sizes) + np.cumsum([sum(len(windows(*size, side)) for size in sizes) for side in sides])
    return [first, *compress(others, views[1:] <= _VIEWS_A_MINUTE * minutes)] if len(sizes) > 1 else [first]


def strictest_nms(scores: Mapping[float, float]) -> float:
    """The lowest threshold whose AP50 is about the best. Unless objects overlap, that leaves the fewest duplicates."""
    return min(limit for limit, score in scores.items() if score >= max(scores.values()) - _NMS_TOLERANCE)


def is_delivered(score: Difference, images: int, is_silent: bool) -> bool:
    """Whether a class's AP50 rose on the images that show it; on very few, clearly or from nearly nothing.

    A start that `is_silent` has no box of it at its threshold, however well it ranks them, so a tie is enough.
    """
    if is_silent and not finds_nothing(score):
        return score.difference >= 0
    is_clear = images >= FEWEST_FOR_AN_INTERVAL or finds_nothing(score)
    return score.difference > (0 if is_clear else _CLEAR_GAIN)


def is_clear_loss(before: float, after: float) -> bool:
    """Even on a thin val. Cross-validation cannot see that the training labels are wrong, or unlike val's."""
    return after < before - _CLEAR_GAIN


def finds_nothing(score: Difference) -> bool:
    return score.baseline < _NEARLY_NOTHING


def best_threshold(pool: Pool, expected: float | None = None) -> float | None:
    """Between the last box of the best F1 and the next. With few boxes, it is drawn towards the `expected` one."""
    if (best := Curve.of(pool).best_f1()) is None:
        return expected
    lower = pool.scores[pool.scores < best["threshold"]][:1]
    value, boxes = logit(np.clip([best["threshold"], *lower], 1e-4, 1 - 1e-4)).mean(), pool.num_instances.sum()
    if expected is not None:
        value = (boxes * value + _THRESHOLD_BOXES * logit(expected)) / (boxes + _THRESHOLD_BOXES)
    return int(expit(value) * 1e4) / 1e4  # rounded down, so that a box at it stays
