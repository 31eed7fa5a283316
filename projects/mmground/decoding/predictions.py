"""From a network's named outputs for the prompts of one sample to its predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmground.decoding.prompts import Prompt, Reading
from mmground.formats.limits import LEAST_CLASS_SCORE, MAX_PREDICTIONS
from mmground.formats.predictions import Predictions
from mmground.spans import Phrase, given_phrases, masks_to_spans, phrase_text, shift_spans

Outputs = Mapping[str, np.ndarray]
_FEWEST_CLASS_BOXES = 100  # as many as COCO's AP counts


def phrase_token_masks(phrases: Sequence[Phrase], offsets: np.ndarray) -> np.ndarray:
    """(P, T): True where a span of phrase p overlaps token t. `offsets` is one text's (T, 2)."""
    masks = np.zeros((len(phrases), len(offsets)), dtype=bool)
    for row, spans in zip(masks, phrases, strict=True):
        for start, end in spans:
            row |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
    return masks


def decode(
    outputs: Outputs, offsets: np.ndarray, prompts: Sequence[Prompt], sample: Any, reading: Reading
) -> Predictions:
    """Turn the network's outputs for the R prompts of one sample into its predictions.

    Args:
        outputs: (R, Q, 4) `boxes` and (R, Q) `scores`. A model that finds phrases also gives `in_phrase` and
            `token_probabilities`, both (R, Q, T), and perhaps (R, Q) `is_subject`. `word_attention` and `heat_maps`
            are passed on as `extras`, and so is each (R, Q, ...) output whose name starts with `query_`.
        offsets: (R, T, 2), the characters of each token.
        prompts, sample, reading: The result of `split_prompts`, and its arguments.

    Returns:
        Predictions with spans and labels, best first. Their boxes are fractions of the network's input.
    """
    if prompts[0].is_class:
        return _decode_classes(outputs, offsets, prompts, given_phrases(sample), reading)
    found = _decode_texts(outputs, offsets, prompts, given_phrases(sample), reading)
    return found if found.is_subject is None else _with_subject(found, sample.get("text"), given_phrases(sample))


def _with_subject(found: Predictions, text: str, phrases: Sequence[Phrase]) -> Predictions:
    """The whole text as a given phrase gets the subject's boxes; as the only one, it leaves no others.

    A subject with no words of its own, such as the wearer in "blue shirt", is given only then.
    """
    assert found.is_subject is not None
    has_words = found.extras["has_words"]
    found = replace(found, extras={name: values for name, values in found.extras.items() if name != "has_words"})
    is_whole = [_covers(text, spans) for spans in phrases]
    if found.phrase_scores is None or not any(is_whole):
        return found.take(has_words)
    shares = np.where(is_whole, (found.scores * found.is_subject)[:, None], found.phrase_scores)
    found = replace(found, phrase_scores=shares, labels=shares.argmax(1))
    if len(phrases) == 1:
        found = replace(found, spans=[[list(span) for span in phrases[0]]] * len(shares)).take(found.is_subject)
    return found.take(found.scores > 0)


def _covers(text: str, spans: Phrase) -> bool:
    """Whether a phrase has all of a text's letters and digits."""
    return sum(map(str.isalnum, phrase_text(text, spans))) == sum(map(str.isalnum, text))


def _best_first(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, axis=-1, kind="stable")


def _query_extras(outputs: Outputs, rows: np.ndarray, queries: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values[rows, queries] for name, values in outputs.items() if name.startswith("query_")}


def _decode_texts(
    outputs: Outputs, offsets: np.ndarray, prompts: Sequence[Prompt], phrases: Sequence[Phrase], reading: Reading
) -> Predictions:
    """Given phrases change a phrase finder's `phrase_scores` and `labels`, and nothing else."""
    kept = _best_first(outputs["scores"])[:, : reading.max_boxes]
    spans: list[Any] = []
    shares = np.zeros((*kept.shape, len(phrases)), np.float32)
    for row, (prompt, queries) in enumerate(zip(prompts, kept, strict=True)):
        if reading.finds_phrases:
            found = masks_to_spans(outputs["in_phrase"][row, queries], offsets[row], prompt.text)
            spans += [shift_spans(each, prompt.start) for each in found]
            probabilities = outputs["token_probabilities"][row, queries]
            masks = phrase_token_masks(list(prompt.phrases.values()), offsets[row])
            shares[row][:, list(prompt.phrases)] = (probabilities[:, None] * masks).max(-1)
        elif phrases:
            spans += [phrases[row]] * len(queries)
            shares[row, :, row] = outputs["scores"][row, queries]
        else:
            spans += [[(prompt.start, prompt.start + len(prompt.text))]] * len(queries)
    order = _best_first(np.take_along_axis(outputs["scores"], kept, 1).ravel())[:MAX_PREDICTIONS]
    rows, places = np.divmod(order, kept.shape[1])
    queries, phrase_scores = kept[rows, places], shares[rows, places] if phrases else None
    labels = np.zeros_like(rows) if phrase_scores is None else phrase_scores.argmax(1)
    uses_given_phrases = bool(phrases) and not reading.finds_phrases
    rounds = {name: outputs[name] for name in ("word_attention", "heat_maps") if "heat_maps" in outputs}
    extras = rounds and {name: values[rows] for name, values in {**rounds, "token_offsets": offsets}.items()}
    if (is_subject := outputs.get("is_subject")) is not None:
        is_subject = is_subject[rows, queries]
        has_words = outputs["token_probabilities"][..., 0] < outputs["scores"] / 2
        extras["has_words"] = has_words[rows, queries]
    return Predictions(
        id=0,
        boxes=outputs["boxes"][rows, queries].clip(0, 1),
        scores=outputs["scores"][rows, queries],
        spans=[[[int(start), int(end)] for start, end in spans[index]] for index in order],
        phrase_scores=phrase_scores,
        labels=rows if uses_given_phrases else labels,
        uses_given_phrases=uses_given_phrases,
        is_subject=is_subject,
        extras=extras | _query_extras(outputs, rows, queries),
    )


def _decode_classes(
    outputs: Outputs, offsets: np.ndarray, prompts: Sequence[Prompt], names: Sequence[Phrase], reading: Reading
) -> Predictions:
    scores = outputs["scores"]  # (classes, Q)
    if reading.class_score:
        pool = np.sum if reading.class_score == "sum" else np.max
        scores = np.stack(
            [
                pool(outputs["token_probabilities"][row][:, mask], 1, initial=0)
                for row, prompt in enumerate(prompts)
                for mask in phrase_token_masks(list(prompt.phrases.values()), offsets[row])
            ]
        )
    labels, queries = kept_class_boxes(scores)
    rows = np.repeat(np.arange(len(prompts)), [len(prompt.phrases) for prompt in prompts])[labels]
    boxes, spans = outputs["boxes"][rows, queries].clip(0, 1), [names[label] for label in labels]
    extras = _query_extras(outputs, rows, queries)
    return Predictions(0, boxes, scores[labels, queries], spans, labels=labels, uses_given_phrases=True, extras=extras)


def kept_class_boxes(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes and queries of an image's predictions, best first, from its (classes, Q) scores.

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
