"""From a network's named outputs for the rows of one sample to its predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmground.decoding.prompts import Prompt, Reading
from mmground.decoding.wording import score_factors
from mmground.formats.limits import LEAST_CLASS_SCORE, MAX_PREDICTIONS
from mmground.spans import Phrase, given_phrases, masks_to_spans, shift_spans

Outputs = Mapping[str, np.ndarray]
_FEWEST_CLASS_BOXES = 100  # as many as COCO's AP counts


@dataclass
class Answer:
    """N predictions, best first."""

    boxes: np.ndarray  # (N, 4) xyxy fractions of the network's input
    scores: np.ndarray  # (N,)
    spans: list[Any]  # in the sample's text
    labels: np.ndarray  # (N,) the best given phrase, else 0
    phrase_scores: np.ndarray | None  # (N, P), where phrases that are no classes were given
    rows: np.ndarray  # (N,) the row that gave each
    uses_given_phrases: bool


def phrase_token_masks(phrases: Sequence[Phrase], offsets: np.ndarray) -> np.ndarray:
    """(P, T): True where a span of phrase p overlaps token t. `offsets` is one text's (T, 2)."""
    masks = np.zeros((len(phrases), len(offsets)), dtype=bool)
    for row, spans in zip(masks, phrases, strict=True):
        for start, end in spans:
            row |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
    return masks


def decode(outputs: Outputs, offsets: np.ndarray, rows: Sequence[Prompt], sample: Any, reading: Reading) -> Answer:
    """Decode the outputs of a sample's R rows, whose tokens lie at the (R, T, 2) `offsets`.

    Every network gives (R, Q, 4) `boxes` and (R, Q) `scores`. One that finds phrases also gives `in_phrase` and
    `token_probabilities`, both (R, Q, T).
    """
    if reading.follows_wording and not rows[0].is_class:
        parts = (outputs["boxes"], outputs["scores"], outputs["in_phrase"], offsets, [row.text for row in rows])
        factors = np.stack(list(map(score_factors, *parts)))
        words = outputs["token_probabilities"] * factors[..., None]
        outputs = {**outputs, "scores": outputs["scores"] * factors, "token_probabilities": words}
    return (_of_classes if rows[0].is_class else _of_texts)(outputs, offsets, rows, sample, reading)


def _best_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, axis=-1, kind="stable")


def _of_texts(outputs: Outputs, offsets: np.ndarray, rows: Sequence[Prompt], sample: Any, reading: Reading) -> Answer:
    """Given phrases change a phrase finder's `phrase_scores` and `labels`, and nothing else."""
    phrases, kept = given_phrases(sample), _best_first(outputs["scores"])[:, : reading.max_boxes]
    spans: list[Any] = []
    shares = np.zeros((*kept.shape, len(phrases)), np.float32)
    for number, (row, queries) in enumerate(zip(rows, kept, strict=True)):
        if reading.finds_phrases:
            found = masks_to_spans(outputs["in_phrase"][number, queries], offsets[number], row.text)
            spans += [shift_spans(each, row.start) for each in found]
            probabilities = outputs["token_probabilities"][number, queries]
            masks = phrase_token_masks(list(row.phrases.values()), offsets[number])
            shares[number][:, list(row.phrases)] = (probabilities[:, None] * masks).max(-1)
        elif phrases:
            spans += [phrases[number]] * len(queries)
            shares[number, :, number] = outputs["scores"][number, queries]
        else:
            spans += [[(row.start, row.start + len(row.text))]] * len(queries)
    order = _best_first(np.take_along_axis(outputs["scores"], kept, 1).ravel())[:MAX_PREDICTIONS]
    owners, places = np.divmod(order, kept.shape[1])
    phrase_scores = shares[owners, places] if phrases else None
    is_asked = bool(phrases) and not reading.finds_phrases
    return Answer(
        boxes=outputs["boxes"][owners, kept[owners, places]],
        scores=outputs["scores"][owners, kept[owners, places]],
        spans=[[[int(start), int(end)] for start, end in spans[index]] for index in order],
        labels=np.zeros_like(owners) if phrase_scores is None else owners if is_asked else phrase_scores.argmax(1),
        phrase_scores=phrase_scores,
        rows=owners,
        uses_given_phrases=is_asked,
    )


def _of_classes(outputs: Outputs, offsets: np.ndarray, rows: Sequence[Prompt], sample: Any, reading: Reading) -> Answer:
    scores = outputs["scores"]  # (classes, Q)
    if reading.class_score:
        pool = np.sum if reading.class_score == "sum" else np.max
        scores = np.stack(
            [
                pool(probabilities[:, mask], 1, initial=0)
                for row, probabilities, own in zip(rows, outputs["token_probabilities"], offsets, strict=True)
                for mask in phrase_token_masks(list(row.phrases.values()), own)
            ]
        )
    labels, queries = kept_class_boxes(scores)
    owners = np.repeat(np.arange(len(rows)), [len(row.phrases) for row in rows])[labels]
    spans = [sample.tokens_positive[label] for label in labels]
    return Answer(outputs["boxes"][owners, queries], scores[labels, queries], spans, labels, None, owners, True)


def kept_class_boxes(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes and queries of an image's answer, best first, from its (classes, Q) scores.

    A class keeps its best box, and those that reach `LEAST_CLASS_SCORE` or are among the image's best.
    """
    order = _best_first(scores.ravel())
    labels, queries = np.divmod(order, scores.shape[1])
    is_best = queries == scores.argmax(1)[labels]
    is_other = ~is_best & (
        (scores[labels, queries] >= LEAST_CLASS_SCORE) | (np.arange(len(order)) < _FEWEST_CLASS_BOXES)
    )
    is_kept = is_best | (is_other & (is_other.cumsum() <= MAX_PREDICTIONS - len(scores)))
    return labels[is_kept], queries[is_kept]
