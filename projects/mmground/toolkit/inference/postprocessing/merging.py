"""NMS: among the tiles or prompts that are merged into one result, and among the boxes of a tuned class."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from mmground.formats.predictions import Predictions
from mmground.formats.records import rows_by_key
from mmground.scoring.boxes import box_iou, covered_share
from mmground.spans import Phrase

_DUPLICATE_SHARE = 0.01  # of its score, a duplicate keeps so much. A box under it makes no other a duplicate


def phrase_ends(predictions: Predictions) -> list[int]:
    """Where each prediction's phrase ends. Phrases that end alike are one: a tile may say "dogs" for "two dogs"."""
    return [max((end for _, end in spans), default=0) for spans in predictions.spans or ()]


def rows_of_phrases(predictions: Predictions) -> Iterable[np.ndarray]:
    return map(np.array, rows_by_key(phrase_ends(predictions)).values())


def nms_across(predictions: Predictions, sources: np.ndarray, iou: float) -> Predictions:
    """Remove each box that a better one of the same phrase overlaps. The predictions are best first.

    `sources` numbers the tile or prompt that gave each box. Boxes of one source never remove each other, since the
    model chose to give both.
    """
    is_kept = np.ones(len(sources), bool)
    for rows in rows_of_phrases(predictions):
        boxes, origins = predictions.boxes[rows], sources[rows]
        for place, row in enumerate(rows[:-1] if len(set(origins)) > 1 else (), 1):
            if is_kept[row]:
                is_apart = box_iou(boxes[place - 1 : place], boxes[place:])[0] < iou
                is_kept[rows[place:]] &= is_apart | (origins[place:] == origins[place - 1])
    return predictions.take(is_kept)


def rescored(predictions: Predictions, factors: np.ndarray) -> Predictions:
    """With each box's scores multiplied by its factor, and best first again."""
    phrase_scores = None if predictions.phrase_scores is None else predictions.phrase_scores * factors[:, None]
    return replace(predictions, scores=predictions.scores * factors, phrase_scores=phrase_scores).best_first()


def with_nms(predictions: Predictions, limit_of: Callable[[Phrase], float]) -> Predictions:
    """Greedy NMS among each phrase's boxes, which are best first. A limit of 1 leaves a phrase alone.

    The overlap is the intersection over the smaller box (IoS), since most duplicates are parts of their object.
    A duplicate is scored down and not removed, so that a threshold of 0 still gives every box.
    """
    is_duplicate, spans = np.zeros(len(predictions.scores), bool), predictions.spans or ()
    for rows in rows_of_phrases(predictions):
        limit, boxes = limit_of(spans[rows[0]]), predictions.boxes[rows]
        for place, row in enumerate(rows[predictions.scores[rows] >= _DUPLICATE_SHARE] if limit < 1 else (), 1):
            if not is_duplicate[row]:
                best, others = boxes[place - 1 : place], boxes[place:]
                overlaps = np.maximum(covered_share(best, others)[0], covered_share(others, best)[:, 0])
                is_duplicate[rows[place:]] |= overlaps >= limit
    return rescored(predictions, np.where(is_duplicate, _DUPLICATE_SHARE, 1))
