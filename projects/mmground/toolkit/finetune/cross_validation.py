"""Scoring each fitted class against the base model, on images that its head was not fitted on."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from mmground.errors import counted
from mmground.formats.predictions import Predictions
from mmground.formats.records import Record
from mmground.models.learning import Example
from mmground.scoring.box_ap import BoxAPTable, box_ap_result
from mmground.scoring.intervals import Difference, paired_comparison
from mmground.scoring.samples import Sample, Truth
from mmground.toolkit.finetune.data import Splits
from mmground.toolkit.labeling.image_groups import image_groups
from mmground.toolkit.labeling.splitting import classes_shown
from mmground.toolkit.labeling.stratification import hash_fraction
from mmground.toolkit.model_zoo.folders import History
from mmground.utils.images import image_digest

METRIC, RESAMPLES = "bbox/AP50", 400
FOLDS = 5
FEWEST_VAL_IMAGES = 15  # that show a class; with fewer, it is cross-validated as well
FEWEST_FOR_AN_INTERVAL = 4  # images that show a class


def folds_of(records: Sequence[Record], seed: int) -> np.ndarray:
    """Each record's fold. Groups of images are dealt out in turn, those of the rarest class first."""
    shown = classes_shown(records, True)
    groups, counts = image_groups(shown, 2), Counter(name for names in shown.values() for name in names)
    rarest: dict[str, tuple[float, str]] = {}
    for path, names in shown.items():
        rarest[groups[path]] = min([rarest.get(groups[path], (math.inf, "")), *((counts[n], n) for n in names)])
    in_turn = sorted(rarest, key=lambda group: (rarest[group], hash_fraction(group, seed)))
    fold_of = {group: place % FOLDS for place, group in enumerate(in_turn)}
    return np.array([fold_of[groups[record["img_path"]]] for record in records])


class ValidationPlan:
    """Which of N images fit, and which validate, each of K classes. The training images come first.

    Attributes:
        shows: (N, K) the image has a box of the class.
        validates: (N, K) the image counts in the class's score.
        rows: The images that validate any class.
        is_crossed: (K,) cross-validated, since val has too few images of it.
        is_biased: (K,) validated on images that the base model was trained on, since there are no others.
    """

    def __init__(self, splits: Splits, examples: Sequence[Example], history: History, seed: int) -> None:
        self.classes, self.records, self.num_train = splits.classes, [*splits.train, *splits.val], len(splits.train)
        self.folds = folds_of(splits.train, seed)
        self.shows = shows = np.stack([np.isin(range(len(self.classes)), each.labels.numpy()) for each in examples])
        self.in_train = shows[: self.num_train].any(0)
        marks = np.array([History.mark(image_digest(record["img_path"])) for record in self.records])
        is_new = np.stack([~np.isin(marks, list(history.images_of(name))) for name in self.classes], 1)
        self.is_biased = np.asarray(shows.any(0) & ~(shows & is_new).any(0))
        self.validates = np.stack([each.is_labelled.numpy() for each in examples]) & (is_new | self.is_biased)
        self.is_crossed = ((shows & self.validates)[self.num_train :].sum(0) < FEWEST_VAL_IMAGES) & self.in_train
        self.validates[: self.num_train] &= self.is_crossed
        self.rows = np.flatnonzero(self.validates.any(1))

    def fits(self) -> tuple[Tensor, Tensor]:
        """The `subsets` and `wanted` of `ClassLearner.fit`: all of train, and then train without each fold."""
        subsets = self.folds != np.arange(-1, self.folds.max() + 1)[:, None]
        wanted = np.array([self.in_train, *[self.is_crossed] * (len(subsets) - 1)])
        return torch.from_numpy(subsets), torch.from_numpy(wanted)

    def fit_without(self, row: int) -> int:
        """Which of those fits has not seen an image."""
        return 1 + self.folds[row] if row < self.num_train else 0

    def describe(self) -> str:
        """The plan in sentences, for the report."""
        crossed, biased = (", ".join(compress(self.classes, mask)) for mask in (self.is_crossed, self.is_biased))
        by_folds = f"by {self.folds.max() + 1}-fold cross-validation over {counted(self.num_train, 'training image')}"
        text = f"Validated {by_folds}."
        if num_val := len(self.records) - self.num_train:
            also = f", and for {crossed} also {by_folds}" if crossed else ""
            text = f"Validated on {counted(num_val, 'val image')}{also}."
        if not self.validates[0 if self.is_crossed.all() else self.num_train :].all():
            text += " An image counts only for classes that it is labelled for and that the base model did not learn"
            text += " from it."
        if biased:
            text += f" The base model was trained on every image of {biased}, so Before is too high there."
        return text


class Comparison:
    """The predictions of the base model and of the held-out heads, for each of the plan's `rows`."""

    def __init__(self, plan: ValidationPlan, before: list[Predictions], after: list[Predictions]) -> None:
        self.plan, self.records = plan, [plan.records[row] for row in plan.rows]
        self.pairs = list(zip(before, after, strict=True))
        with_truth = zip(map(Truth.from_record, self.records), self.pairs, strict=True)
        self._matches = [[box_ap_result(Sample(truth, found)) for found in pair] for truth, pair in with_truth]

    def table(self, tuned: Collection[str]) -> BoxAPTable:
        """The matches of a model in which only these classes are tuned."""
        results = []
        for pair, validates in zip(self._matches, self.plan.validates[self.plan.rows], strict=True):
            chosen = {name: pair[name in tuned] for name in compress(self.plan.classes, validates)}
            results.append({name: matches[name] for name, matches in chosen.items() if name in matches})
        return BoxAPTable(results)

    def differences(self, tuned: Collection[str]) -> dict[str, Difference]:
        """That model's scores against the base model's. AP50 gets an interval, which resamples a video as one."""
        before, after = self.table(()), self.table(tuned)
        groups = image_groups((record["img_path"] for record in self.records), 2 * FOLDS)
        numbers = np.unique([groups[record["img_path"]] for record in self.records], return_inverse=True)[1]
        old, counts = before.scores(), self.plan.shows & self.plan.validates
        scores = {key: Difference(new, old[key], new - old[key], None, None) for key, new in after.scores().items()}
        images = dict(zip(map(class_metric, self.plan.classes), counts.sum(0), strict=True))
        images[METRIC] = counts.any(1).sum()
        paired = paired_comparison(after.scores_at_half, before.scores_at_half, numbers, RESAMPLES)
        return scores | {key: score for key, score in paired.items() if images[key] >= FEWEST_FOR_AN_INTERVAL}

    def predictions(self, first: int, tuned: Sequence[int]) -> Iterator[Predictions]:
        """Those of a model in which only these labels are tuned, for the plan's images from row `first` on."""
        for record, (before, after) in compress(zip(self.records, self.pairs, strict=True), self.plan.rows >= first):
            is_replaced, is_tuned = (np.isin(np.asarray(each.labels), tuned) for each in (before, after))
            yield before.take(~is_replaced).joined(after.take(is_tuned)).with_spans(record["tokens_positive"])


def class_metric(name: str) -> str:
    return f"{METRIC}/{name}"
