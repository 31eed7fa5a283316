"""A fine-tune on classes, for a model that has a `ClassLearner`. Each class is judged, and delivered, by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from torch import Tensor
from tqdm import tqdm

from mmground.apis.finetuning import judging
from mmground.apis.finetuning.data import Splits
from mmground.apis.finetuning.outcome import Outcome, Tuned
from mmground.apis.teaching import can_start_afresh, expected_threshold, stored_examples, with_lesson
from mmground.bundled.folders import History
from mmground.decoding.answers import kept_class_boxes
from mmground.formats.image_groups import image_groups
from mmground.formats.predictions import Predictions, write_predictions
from mmground.formats.records import Record
from mmground.images import image_digest, image_size
from mmground.models.learning import ClassLearner
from mmground.scoring.box_ap import BoxAPTable, ClassMatches, box_ap_result
from mmground.scoring.diagnosis import Curve
from mmground.scoring.intervals import Difference, paired_comparison
from mmground.scoring.samples import Sample, Truth

_RESAMPLES = 400
_KEPT = "keeps the start's answers"


@dataclass
class _Trial:
    """The answers of the start and of a lesson that did not see the image, for each image that judges some class."""

    records: list[Record]
    before: list[Predictions]
    after: list[Predictions]
    judges: np.ndarray  # (images, K)
    classes: Sequence[str]

    def matches(self, answers: list[Predictions]) -> list[ClassMatches]:
        label_of = {name: label for label, name in enumerate(self.classes)}
        samples = (Sample(Truth.from_record(r), found) for r, found in zip(self.records, answers, strict=True))
        pairs = zip(map(box_ap_result, samples), self.judges, strict=True)
        return [{name: own for name, own in result.items() if judges[label_of[name]]} for result, judges in pairs]

    def compared(self, after: BoxAPTable, before: BoxAPTable) -> dict[str, Difference]:
        """Every score of the tables, those at an IoU of 0.5 with an interval. Frames of a video are drawn together."""
        groups = image_groups((record["img_path"] for record in self.records), 2 * judging.FOLDS)
        numbers = np.unique([groups[record["img_path"]] for record in self.records], return_inverse=True)[1]
        old = before.scores()
        scores = {key: Difference(new, old[key], new - old[key], None, None) for key, new in after.scores().items()}
        return scores | paired_comparison(after.scores_at_half, before.scores_at_half, numbers, _RESAMPLES)

    def write(self, folder: Path, rows: Sequence[int], delivered: Sequence[int]) -> None:
        def line(row: int, labels: Sequence[int]) -> Predictions:
            pair = (self.before[row], self.after[row])
            own = [(each, np.isin(each.labels, labels) == is_new) for is_new, each in enumerate(pair)]  # type: ignore[arg-type]
            parts = (
                np.concatenate([vars(each)[key][kept] for each, kept in own]) for key in ("boxes", "scores", "labels")
            )
            boxes, scores, found = parts
            spans = [self.records[row]["tokens_positive"][label] for label in found]
            return Predictions(pair[0].id, boxes, scores, spans, uses_given_phrases=True)

        for name, labels in (("before", []), ("after", delivered)):
            write_predictions(folder / f"{name}.jsonl", (line(row, labels) for row in rows))


@torch.no_grad()
def fit_classes(
    model: Any, cfg: Config, learner: ClassLearner, splits: Splits, history: History, seed: int, folder: Path
) -> Tuned:
    """Teach `model` the classes that come out better, and write the predictions that judged them into `folder`."""
    names, records, count = splits.classes, [*splits.train, *splits.val], len(splits.train)
    with stored_examples(learner, model, cfg, records) as examples:
        shows = np.stack([np.isin(np.arange(len(names)), each.labels) for each in examples])
        judges, is_crossed, is_biased = _judges(records, count, shows, names, history)
        folds, afresh = judging.folds_of(splits.train, seed), can_start_afresh(history, names, splits.train)
        subsets = folds != np.arange(-1, folds.max() + 1)[:, None]  # all of train, and then without each fold
        wanted = shows[:count].any(0) & np.array([np.ones_like(is_crossed), *[is_crossed] * (len(subsets) - 1)])
        rows = np.flatnonzero(judges.any(1))
        with tqdm(total=len(rows), desc="Fitting", unit="image") as bar:
            lessons = learner.fit(examples[:count], torch.from_numpy(subsets), torch.from_numpy(wanted), afresh, True)
            bar.set_description("Judging")
            answers = []
            for row in rows:
                maps, lesson = examples[row].maps(), lessons[1 + folds[row] if row < count else 0]
                answers.append([answer_of(learner, maps, records[row], own) for own in (None, lesson)])
                bar.update()
    trial = _Trial([records[row] for row in rows], *map(list, zip(*answers, strict=True)), judges[rows], names)  # type: ignore[call-arg, arg-type]
    old, new = trial.matches(trial.before), trial.matches(trial.after)
    before, tried = BoxAPTable(old), BoxAPTable(new)
    trials, delivered, remarks, thresholds = trial.compared(tried, before), {}, {}, {}
    judged = shows & judges
    for label, name in enumerate(names):
        score, images = trials.get(key := f"bbox/AP50/{name}"), int(shows[:count, label].sum())
        is_judged = judged[count:, label].any() or len(set(folds[shows[:count, label]])) > 1
        if not images or score is None:
            remarks[key] = f"{_KEPT}: train has no box of it"
        elif not is_judged and not (judging.finds_nothing(score) and judging.finds_nothing(trials["bbox/AP50"])):
            remarks[key] = f"{_KEPT}: too few images to judge it"
        elif is_judged and not judging.is_delivered(score, judged[:, label].sum()):
            remarks[key] = f"{_KEPT}: tuned, it scored {score.score:.1f}"
        else:
            delivered[label], expected = name, expected_threshold(images)
            thresholds[name] = judging.best_threshold(tried.pools[name][0], expected) if is_judged else expected
            remarks |= {} if is_judged else {key: "tuned, but too few images to judge it"}
    mixed = (
        {n: own for n, own in was.items() if n not in thresholds}
        | {n: own for n, own in now.items() if n in thresholds}
        for was, now in zip(old, new, strict=True)
    )
    after = BoxAPTable(list(mixed))
    scores = trial.compared(after, before)
    supports = {f"bbox/AP50/{n}": judged[:, label].sum() for label, n in enumerate(names)}
    for key, images in {**supports, "bbox/AP50": judged.any(1).sum()}.items():
        if key in scores and images < judging.FEWEST_FOR_AN_INTERVAL:
            scores[key] = replace(scores[key], interval=None)
    trial.write(folder, np.flatnonzero(rows >= count * bool(splits.val)).tolist(), list(delivered))

    if delivered:
        cfg.model = learner.adopt(lessons[0], delivered, cfg.model.to_dict())
    cfg.class_thresholds = {**cfg.get("class_thresholds", {}), **thresholds}
    cfg.history = with_lesson(history, splits.train, delivered.values()).model_dump()
    method = _method(splits, is_crossed & shows[:count].any(0), is_biased, folds)
    outcome = Outcome(
        "bbox/AP50", scores, cfg.get("score_threshold"), method, keeps_start=not delivered, remarks=remarks
    )
    curves = {"Before": Curve.of(before.pooled()), "After": Curve.of(after.pooled())}
    log = [
        f"tuned {key}: {each.baseline:.2f} to {each.score:.2f}, interval {each.interval}"
        for key, each in trials.items()
    ]
    return Tuned(model, cfg, outcome, curves, log)


def _judges(
    records: Sequence[Record], count: int, shows: np.ndarray, names: Sequence[str], history: History
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(images, K): which images judge each class, of which the first `count` are train.

    Also (K,): the classes that are cross-validated, and those judged by images that the start was trained on, for
    want of others.
    """
    marks = np.array([History.mark(image_digest(record["img_path"])) for record in records])
    is_labelled = np.array([[name in record["labelled"] for name in names] for record in records])
    is_new = np.stack([~np.isin(marks, list(history.images_of(name))) for name in names], 1)
    is_biased = shows.any(0) & ~(shows & is_new).any(0)
    judges = is_labelled & (is_new | is_biased)
    is_crossed = (shows & judges)[count:].sum(0) < judging.FEWEST_VAL_IMAGES
    judges[:count] &= is_crossed & shows[:count].any(0)
    return judges, is_crossed, is_biased


def answer_of(learner: ClassLearner, maps: Sequence[Tensor], record: Record, lesson: Any = None) -> Predictions:
    """What the model would answer for a record's image."""
    boxes, scores = (part.cpu().numpy() for part in learner.detect(maps, lesson))
    labels, queries = kept_class_boxes(scores)
    boxes = boxes[labels, queries].clip(0, 1) * np.tile(image_size(record["img_path"]), 2)
    return Predictions(record["img_id"], boxes, scores[labels, queries].astype(float), labels=labels)


def _method(splits: Splits, is_crossed: np.ndarray, is_biased: np.ndarray, folds: np.ndarray) -> str:
    def listed(is_meant: np.ndarray) -> str:
        return ", ".join(name for name, own in zip(splits.classes, is_meant, strict=True) if own)

    val, crossed = f"the {len(splits.val):,} val images", f"{folds.max() + 1}-fold cross-validation"
    crossed += f" over the {len(splits.train):,} training images"
    if not splits.val:
        method = f"Judged by {crossed}."
    else:
        method = f"Judged on {val}" + f", and for {listed(is_crossed)} also by {crossed}" * bool(is_crossed.any()) + "."
    method += " A class is judged only by images that were labelled for it, and that had not taught it to the start."
    return method + f" There were none for {listed(is_biased)}, so Before is too high there." * bool(is_biased.any())
