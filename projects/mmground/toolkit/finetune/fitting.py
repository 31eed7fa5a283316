"""A fine-tune on classes, for a model that has a `ClassLearner`. Each class is judged, and delivered, by itself."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import Tensor
from tqdm import tqdm

from mmground.decoding.predictions import kept_class_boxes
from mmground.errors import GroundingError
from mmground.formats.predictions import Predictions, write_predictions
from mmground.formats.records import Record
from mmground.models.learning import ClassLearner, Example
from mmground.scoring.box_ap import BoxAPTable, ClassMatches, box_ap_result
from mmground.scoring.diagnosis import Curve
from mmground.scoring.intervals import Difference, paired_comparison
from mmground.scoring.samples import Sample, Truth
from mmground.spans import phrase_text
from mmground.toolkit.finetune import model_selection as judging
from mmground.toolkit.finetune.data import Splits
from mmground.toolkit.finetune.few_shot import Views, can_start_afresh, expected_threshold, stored_examples, with_lesson
from mmground.toolkit.finetune.outcome import Outcome, Tuned
from mmground.toolkit.inference.postprocessing.merging import Columns, objects, with_nms
from mmground.toolkit.inference.postprocessing.tile_merger import TileMerger, Window
from mmground.toolkit.labeling.image_groups import image_groups
from mmground.toolkit.model_zoo.folders import History
from mmground.utils.images import image_digest
from mmground.visualization.panels import DEFAULT_THRESHOLD

_METRIC, _RESAMPLES = "bbox/AP50", 400
_KEPT = "keeps the start's answers"


@dataclass
class _Plan:
    """Which of N images, the training ones first, fit and judge each of K classes."""

    shows: np.ndarray  # (N, K) the image has a box of the class
    judges: np.ndarray  # (N, K)
    folds: np.ndarray  # of each training image
    is_crossed: np.ndarray  # (K,) cross-validated
    is_biased: np.ndarray  # (K,) judged by images that the start was trained on, for want of others

    @classmethod
    def of(cls, splits: Splits, examples: Sequence[Example], history: History, seed: int) -> "_Plan":
        names, records, count = splits.classes, [*splits.train, *splits.val], len(splits.train)
        shows = np.stack([np.isin(np.arange(len(names)), each.labels.numpy()) for each in examples])
        marks = np.array([History.mark(image_digest(record["img_path"])) for record in records])
        is_new = np.stack([~np.isin(marks, list(history.images_of(name))) for name in names], 1)
        is_biased = np.asarray(shows.any(0) & ~(shows & is_new).any(0))
        judges = np.stack([each.is_labelled.numpy() for each in examples]) & (is_new | is_biased)
        is_crossed = ((shows & judges)[count:].sum(0) < judging.FEWEST_VAL_IMAGES) & shows[:count].any(0)
        judges[:count] &= is_crossed
        return cls(shows, judges, judging.folds_of(splits.train, seed), is_crossed, is_biased)

    def fits(self) -> tuple[Tensor, Tensor]:
        """The `subsets` and the `wanted` classes of a learner: all of train, and then without each fold."""
        subsets = self.folds != np.arange(-1, self.folds.max() + 1)[:, None]
        wanted = np.array([self.shows[: len(self.folds)].any(0), *[self.is_crossed] * (len(subsets) - 1)])
        return torch.from_numpy(subsets), torch.from_numpy(wanted)

    def fit_without(self, row: int) -> int:
        """Which of those fits has not seen an image."""
        return 1 + self.folds[row] if row < len(self.folds) else 0

    def method(self, splits: Splits) -> str:
        def listed(is_meant: np.ndarray) -> str:
            return ", ".join(name for name, own in zip(splits.classes, is_meant, strict=True) if own)

        crossed = f"{self.folds.max() + 1}-fold cross-validation over the {len(splits.train):,} training images"
        also = f", and for {listed(self.is_crossed)} also by {crossed}" * bool(self.is_crossed.any())
        method = f"Judged on the {len(splits.val):,} val images{also}." if splits.val else f"Judged by {crossed}."
        if not self.judges[0 if self.is_crossed.all() else len(self.folds) :].all():
            method += " An image judges only the classes that it was labelled for, and had not taught the start."
        seen = f" The start was trained on every image of {listed(self.is_biased)}, so Before is too high there."
        return method + seen * bool(self.is_biased.any())


@dataclass
class _Trial:
    """The answers of the start and of a lesson that did not see the image, for each image that judges some class."""

    records: list[Record]
    before: list[Predictions]
    after: list[Predictions]
    judges: np.ndarray  # (images, K)
    shows: np.ndarray  # (images, K)
    classes: Sequence[str]

    @cached_property
    def _matches(self) -> list[list[ClassMatches]]:
        pairs = zip(map(Truth.from_record, self.records), self.before, self.after, strict=True)
        return [[box_ap_result(Sample(truth, found)) for found in pair] for truth, *pair in pairs]

    def table(self, tuned: Collection[str]) -> BoxAPTable:
        """Of a model in which only these classes are tuned."""
        results = []
        for pair, judges in zip(self._matches, self.judges, strict=True):
            judged = {name: pair[name in tuned] for name in compress(self.classes, judges)}
            results.append({name: own[name] for name, own in judged.items() if name in own})
        return BoxAPTable(results)

    def compared(self, after: BoxAPTable, before: BoxAPTable) -> dict[str, Difference]:
        """Every score, with an interval for AP50 where enough images have boxes. A video is drawn whole."""
        groups = image_groups((record["img_path"] for record in self.records), 2 * judging.FOLDS)
        numbers = np.unique([groups[record["img_path"]] for record in self.records], return_inverse=True)[1]
        old, judged = before.scores(), self.shows & self.judges
        scores = {key: Difference(new, old[key], new - old[key], None, None) for key, new in after.scores().items()}
        images = {_METRIC: judged.any(1).sum()} | dict(zip(map(_key, self.classes), judged.sum(0), strict=True))
        paired = paired_comparison(after.scores_at_half, before.scores_at_half, numbers, _RESAMPLES)
        return scores | {key: own for key, own in paired.items() if images[key] >= judging.FEWEST_FOR_AN_INTERVAL}

    def lines(self, rows: Iterable[int], tuned: Collection[int]) -> Iterator[Predictions]:
        """The predictions of a model in which only these classes are tuned."""
        for row in rows:
            record, pair = self.records[row], (self.before[row], self.after[row])
            columns = [(each.boxes, each.scores, np.asarray(each.labels)) for each in pair]
            boxes, scores, labels = map(np.concatenate, zip(*columns, strict=True))
            kept = np.isin(labels, list(tuned)) == (np.arange(len(labels)) >= len(pair[0].scores))
            spans = [record["tokens_positive"][label] for label in labels[kept]]
            yield Predictions(record["img_id"], boxes[kept], scores[kept], spans, uses_given_phrases=True)


def _key(name: str) -> str:
    return f"{_METRIC}/{name}"


@dataclass
class _Fit:
    """The classes as fitted in tiles of one side, with the NMS threshold that validation chose for each."""

    tile: int
    plan: _Plan
    trial: _Trial
    lesson: Any  # from all of train
    nms: dict[str, float]

    @cached_property
    def score(self) -> float:
        """The mean AP, where each class takes the better of the start and the lesson."""
        before, after = (self.trial.table(tuned).scores() for tuned in ((), self.trial.classes))
        return float(np.mean([max(before[key], after[key]) for key in after if key.startswith("bbox/AP/")] or 0))


def _fit(model: Any, cfg: Config, learner: ClassLearner, splits: Splits, history: History, seed: int) -> _Fit:
    names, records, count = splits.classes, [*splits.train, *splits.val], len(splits.train)
    with stored_examples(learner, model, cfg, records) as views:
        plan = _Plan.of(splits, [next(iter(each.values())) for each in views], history, seed)
        if not plan.shows[:count].any():
            raise GroundingError("no box of the train split has an area inside its image")
        rows, before, after = np.flatnonzero(plan.judges.any(1)), [], []
        with tqdm(total=len(rows), desc="Fitting", unit="image") as bar:
            examples, (subsets, wanted) = [view for each in views[:count] for view in each.values()], plan.fits()
            subsets = subsets.repeat_interleave(torch.tensor(list(map(len, views[:count]))), 1)
            lessons = learner.fit(examples, subsets, wanted, can_start_afresh(history, names, splits.train), True)
            bar.set_description("Judging")
            for row in rows.tolist():
                before.append(answer_of(learner, views[row], records[row]))
                after.append(answer_of(learner, views[row], records[row], lessons[plan.fit_without(row)]))
                bar.update()
    judged = [records[row] for row in rows]
    start = [predictions_of(*pair, cfg.get("nms_thresholds", {})) for pair in zip(before, judged, strict=True)]

    def trial(nms: Mapping[str, float]) -> _Trial:
        found = [predictions_of(*pair, nms) for pair in zip(after, judged, strict=True)]
        return _Trial(judged, start, found, plan.judges[rows], plan.shows[rows], names)

    tried = {each: trial(dict.fromkeys(names, each)).table(names).scores_at_half() for each in judging.NMS_THRESHOLDS}
    nms = {name: judging.strictest_nms({each: tried[each].get(_key(name), 0) for each in tried}) for name in names}
    return _Fit(cfg.tile, plan, trial(nms), lessons[0], nms)


@torch.no_grad()
def fit_classes(
    model: Any,
    cfg: Config,
    learner: ClassLearner,
    splits: Splits,
    history: History,
    seed: int,
    folder: Path,
    tiles: Sequence[int] = (0,),
) -> Tuned:
    """Teach `model` the classes that come out better, and write the predictions that judged them into `folder`.

    Validation chooses among the sides in `tiles`. A later one must be clearly better.
    """
    fits = list[_Fit]()
    for tile in tiles:
        cfg.tile = tile
        fits.append(_fit(model, cfg, learner, splits, history, seed))
        if fits[-1].score >= judging.GOOD_ENOUGH:
            break
    fit = reduce(lambda best, other: other if other.score > best.score + judging.TILES_MUST_GAIN else best, fits)
    names, count, plan, trial, cfg.tile = splits.classes, len(splits.train), fit.plan, fit.trial, fit.tile
    rows = np.flatnonzero(plan.judges.any(1))
    before, tried = trial.table(()), trial.table(names)
    trials = trial.compared(tried, before)
    on_val = [table.scores_at_half((rows >= count).astype(int)) for table in (before, tried)]
    named, least = cfg.get("class_thresholds") or {}, cfg.get("score_threshold", DEFAULT_THRESHOLD)
    silent = {name for name, pools in before.pools.items() if not (pools[0].scores >= named.get(name, least)).any()}
    thresholds, remarks = _verdicts(names, plan, trials, tried, on_val, silent)
    after, labels = trial.table(thresholds), [names.index(name) for name in thresholds]
    for name, own in (("before", []), ("after", labels)):
        write_predictions(folder / f"{name}.jsonl", trial.lines(np.flatnonzero(rows >= count * bool(splits.val)), own))

    if labels:
        cfg.model = learner.adopt(fit.lesson, labels, cfg.model.to_dict())
    cfg.class_thresholds = {**cfg.get("class_thresholds", {}), **thresholds}
    cfg.nms_thresholds = {**cfg.get("nms_thresholds", {}), **{name: fit.nms[name] for name in thresholds}}
    cfg.history = with_lesson(history, splits.train, thresholds).model_dump()
    outcome = Outcome(_METRIC, trial.compared(after, before), cfg.get("score_threshold"), plan.method(splits))
    if len(fits) > 1:
        scores = (f"{each.score:.1f} with {f'tiles of {each.tile}' if each.tile else 'no tiles'}" for each in fits)
        outcome.method += f" AP was {', '.join(scores)}."
    if tile := fit.tile:
        outcome.method += f" Before and after, classes are asked in tiles of {tile} pixels, which the folder remembers."
    outcome.keeps_start, outcome.remarks = not labels, remarks
    curves = {"Before": Curve.of(before.pooled()), "After": Curve.of(after.pooled())}
    log = [f"With every class tuned, {key}: {own.baseline:.2f} to {own.score:.2f}" for key, own in trials.items()]
    log += [f"The NMS threshold of {name} is {fit.nms[name]}" for name in thresholds]
    return Tuned(model, cfg, outcome, curves, log)


def _verdicts(
    names: Sequence[str],
    plan: _Plan,
    trials: Mapping[str, Difference],
    tried: BoxAPTable,
    on_val: list[dict[str, float]],
    silent: Collection[str],
) -> tuple[dict[str, Any], dict[str, str]]:
    """The threshold of each class that is delivered, and what the card says of the others.

    `on_val` has the scores of the val images alone, before and after. The start gives the `silent` classes no box.
    """
    count, judged = len(plan.folds), plan.shows & plan.judges
    thresholds, remarks = dict[str, Any](), {}
    for label, name in enumerate(names):
        score, shown = trials.get(key := _key(name)), plan.shows[:count, label]
        expected = expected_threshold(int(shown.sum()))
        if not shown.any() or score is None:
            remarks[key] = f"{_KEPT}: train has no box of it"
        elif key in on_val[0] and judging.is_clear_loss(on_val[0][key], on_val[1][key]):
            remarks[key] = f"{_KEPT}: tuned, it fell from {on_val[0][key]:.1f} to {on_val[1][key]:.1f} on val"
        elif judged[count:, label].any() or len(set(plan.folds[shown])) > 1:
            if judging.is_delivered(score, judged[:, label].sum(), name in silent):
                thresholds[name] = judging.best_threshold(tried.pools[name][0], expected)
            else:
                remarks[key] = f"{_KEPT}: tuned, it scored {score.score:.1f}"
        elif judging.finds_nothing(score) and judging.finds_nothing(trials[_METRIC]):
            thresholds[name], remarks[key] = expected, "tuned, but too few images to judge it"
        else:
            remarks[key] = f"{_KEPT}: too few images to judge it"
    return thresholds, remarks


def answer_of(learner: ClassLearner, views: Views, record: Record, lesson: Any = None) -> Columns:
    """What the model would find in a record's image, before NMS."""

    def found(view: Window) -> Columns:
        boxes, scores = (part.cpu().numpy() for part in learner.detect(views[view].maps(), lesson))
        labels, queries = kept_class_boxes(scores)
        boxes = boxes[labels, queries].clip(0, 1) * np.tile(np.subtract(view[2:], view[:2]), 2)
        spans = objects(record["tokens_positive"][label] for label in labels)
        return {"bboxes": boxes, "scores": scores[labels, queries].astype(float), "labels": labels, "spans": spans}

    whole, *tiles = views
    merger = TileMerger(found(whole), *whole[2:])
    for tile in tiles:
        merger.add(tile, found(tile))
    return merger.merged()


def predictions_of(columns: Columns, record: Record, nms: Mapping[str, float]) -> Predictions:
    """An `answer_of` after the NMS of the classes that have a threshold."""
    columns = with_nms(columns, lambda spans: nms.get(phrase_text(record["text"], spans), 1))
    return Predictions(record["img_id"], columns["bboxes"], columns["scores"], labels=columns["labels"])
