"""Several views of one question, such as its tiles or its prompts, merged into one answer."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from mmground.formats.limits import MAX_PREDICTIONS
from mmground.formats.predictions import to_array
from mmground.formats.records import rows_by_key
from mmground.scoring.boxes import box_iou, covered_share
from mmground.spans import Phrase, phrase_text
from mmground.visualization.detections import predicted_spans

Columns: TypeAlias = dict[str, np.ndarray]  # the fields of `pred_instances`, and any that a step adds
_NUMBERS = ("bboxes", "scores", "labels", "phrase_scores")
_DUPLICATE_SHARE = 0.01  # of its score, a duplicate keeps so much. A box under it makes no other a duplicate


def columns_of(sample: Any) -> Columns:
    instances = sample.pred_instances
    columns = {name: to_array(getattr(instances, name)) for name in _NUMBERS if name in instances}
    columns["bboxes"] = columns["bboxes"].reshape(-1, 4)
    columns["spans"] = objects(predicted_spans(sample))
    return columns | ({"label_names": objects(instances.label_names)} if "label_names" in instances else {})


def best_scores(sample: Any) -> dict[str, float]:
    """Of each phrase that has a box, before any step left boxes out."""
    if (earlier := sample.get("best_scores")) is not None:
        return earlier
    pairs = sorted(zip(sample.pred_instances.scores.tolist(), map(list, predicted_spans(sample)), strict=True))
    return {phrase_text(sample.text, spans): score for score, spans in pairs}


def objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, object)


def set_columns(sample: Any, columns: Columns) -> None:
    """Make these the sample's `pred_instances`, of the same kind and on the same device as those that it has."""
    old, new = sample.pred_instances, {}
    for name in _NUMBERS:
        if name in old and name in columns:
            like = getattr(old, name)
            new[name] = (
                like.new_tensor(columns[name]) if hasattr(like, "new_tensor") else columns[name].astype(like.dtype)
            )
    sample.pred_instances = type(old)(
        **new, **{n: columns[n].tolist() for n in ("spans", "label_names") if n in columns}
    )


def keep_rows(sample: Any, rows: np.ndarray) -> None:
    """Leave only these of the sample's `pred_instances`, with all of their fields."""
    old = sample.pred_instances
    fields = {name: [v[row] for row in rows] if isinstance(v, list) else v[rows] for name, v in old.items()}
    sample.pred_instances = type(old)(**fields)


def chosen(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def joined(*parts: Columns) -> Columns:
    """The best `MAX_PREDICTIONS` of all, best first."""
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return chosen(columns, np.argsort(-columns["scores"], kind="stable")[:MAX_PREDICTIONS])


def phrase_ends(spans: Iterable[Phrase]) -> list[int]:
    """Phrases that end alike are one, since one view may say "two dogs" and another "dogs"."""
    return [max((end for _, end in own), default=0) for own in spans]


def same_words(columns: Columns) -> Iterable[np.ndarray]:
    """The rows of each phrase."""
    return map(np.array, rows_by_key(phrase_ends(columns["spans"])).values())


def nms(columns: Columns, iou: float) -> Columns:
    """Of boxes that are best first, without those on which a better one of the same phrase lies from another `view`.

    Boxes of one view never remove each other: that is the model's own choice.
    """
    is_kept = np.ones(len(columns["scores"]), bool)
    for rows in same_words(columns):
        boxes, views = columns["bboxes"][rows], columns["view"][rows]
        for place, row in enumerate(rows[:-1] if len(set(views)) > 1 else (), 1):
            if is_kept[row]:
                is_apart = box_iou(boxes[place - 1 : place], boxes[place:])[0] < iou
                is_kept[rows[place:]] &= is_apart | (views[place:] == views[place - 1])
    return chosen(columns, is_kept)


def rescored(columns: Columns, factors: np.ndarray) -> Columns:
    """With each box's scores multiplied by its factor, and best first again."""
    scaled = {name: (columns[name].T * factors).T for name in ("scores", "phrase_scores") if name in columns}
    return joined(columns | scaled)


def with_nms(columns: Columns, limit_of: Callable[[Phrase], float]) -> Columns:
    """Greedy NMS among each phrase's boxes, which are best first. A limit of 1 leaves a phrase alone.

    The overlap is the intersection over the smaller box (IoS), since most duplicates are parts of their object.
    A duplicate is scored down and not removed, so that a threshold of 0 still gives every box.
    """
    is_duplicate = np.zeros(len(columns["scores"]), bool)
    for rows in same_words(columns):
        limit, boxes = limit_of(columns["spans"][rows[0]]), columns["bboxes"][rows]
        for place, row in enumerate(rows[columns["scores"][rows] >= _DUPLICATE_SHARE] if limit < 1 else (), 1):
            if not is_duplicate[row]:
                best, others = boxes[place - 1 : place], boxes[place:]
                overlaps = np.maximum(covered_share(best, others)[0], covered_share(others, best)[:, 0])
                is_duplicate[rows[place:]] |= overlaps >= limit
    return rescored(columns, np.where(is_duplicate, _DUPLICATE_SHARE, 1))
