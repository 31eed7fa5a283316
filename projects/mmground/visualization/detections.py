"""What a picture shows of a `DetDataSample`, or of an export's answer with the same fields."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmground.errors import GroundingError
from mmground.formats.predictions import to_array
from mmground.spans import Phrase, given_phrases, phrase_iou, word_indices, words
from mmground.visualization.panels import Finding
from mmground.visualization.rounds import Rounds


def _phrase(sample: Any, label: int) -> Phrase:
    phrases = given_phrases(sample)
    return phrases[label] if phrases else [(0, len(sample.text))]


def predicted_spans(sample: Any) -> list[Phrase]:
    """Each prediction's phrase. mmdet's own models give only its index among the sample's phrases."""
    instances = sample.pred_instances
    return instances.spans if "spans" in instances else [_phrase(sample, label) for label in instances.labels.tolist()]


def ground_truth(sample: Any) -> list[Finding]:
    """The sample's boxes, then its phrases that have none."""
    boxes, labels = to_array(sample.gt_instances.bboxes).tolist(), sample.gt_instances.labels.tolist()
    unboxed = [spans for label, spans in enumerate(given_phrases(sample)) if label not in labels]
    return [Finding(_phrase(sample, label), box) for box, label in zip(boxes, labels, strict=True)] + [
        Finding(spans) for spans in unboxed
    ]


def _finding(instances: Any, row: int, spans: Phrase) -> Finding:
    masks, ids = instances.get("masks"), instances.get("track_ids")
    mask = masks[row] if isinstance(masks, list) else None  # mmdet's own models give a tensor
    box, score = instances.bboxes[row].tolist(), float(instances.scores[row])
    return Finding(spans, box, score, mask=mask, track_id=None if ids is None else int(ids[row]))


def extracted(sample: Any, threshold: float) -> list[Finding]:
    """The predictions that reach the threshold or belong to a track, best first."""
    instances, spans = sample.pred_instances, predicted_spans(sample)
    rows = np.flatnonzero((to_array(instances.scores) >= threshold) | ("track_ids" in instances)).tolist()
    return sorted((_finding(instances, row, spans[row]) for row in rows), key=lambda finding: -(finding.score or 0))


def grounded(sample: Any, threshold: float) -> list[list[Finding]]:
    """The boxes of each given phrase: the one that Recall@1 takes, then the others that reach the threshold.

    A box belongs to a phrase when their phrase IoU is at least 0.5. Where the first box does not, and its words are no
    part of the phrase, the model gave it to other words, so its score is the one for this phrase and not its own.
    """
    instances = sample.pred_instances
    predictions = extracted(sample, threshold)
    groups, units = [], words(sample.text)
    for label, phrase in enumerate(given_phrases(sample)):
        own = [other for other in predictions if phrase_iou(sample.text, other.spans, phrase) >= 0.5]
        if "phrase_scores" in instances and len(instances.scores):
            row = int(instances.phrase_scores[:, label].argmax())
            found = predicted_spans(sample)[row]
            agrees = phrase_iou(sample.text, found, phrase) >= 0.5 or word_indices(units, found) < word_indices(
                units, phrase
            )
            score = float(instances.scores[row] if agrees else instances.phrase_scores[row, label])
            best = replace(_finding(instances, row, phrase), score=score)
            if agrees or score >= threshold or not best.track_id:
                own = [best, *(other for other in own if other.box != best.box)]
        groups.append([replace(finding, spans=phrase) for finding in own])
    return groups


def rounds_of(sample: Any) -> list[Rounds]:
    """The rounds of each of ReSC's queries, in the order of the phrases."""
    instances = sample.pred_instances
    if sample.get("tile"):
        raise GroundingError("rounds are drawn for the whole image, so they take no tiles")
    if "word_attention" not in instances:
        raise GroundingError("this model has no rounds to show; ReSC has, such as the bundled resc-tiny")
    keys = [(label, spans[0][0]) for label, spans in zip(instances.labels.tolist(), instances.spans, strict=True)]
    queries = []
    for row in map(keys.index, sorted(set(keys))):
        query, attention = instances.label_names[row], instances.word_attention[row].numpy()
        units = words(query)
        share = np.zeros((attention.shape[1], len(units)))  # of each token, for each word
        for token, offset in enumerate(instances.token_offsets[row].tolist()):
            if touched := list(word_indices(units, [offset])):
                share[token, touched] = 1 / len(touched)
        heat_maps = instances.heat_maps[row].numpy()
        names = [query[start:end] for start, end in units]
        region = _image_region(sample, *heat_maps.shape[1:])
        queries.append(Rounds(query, names, attention @ share, heat_maps, region, instances.bboxes[row].tolist()))
    return queries


def _image_region(sample: Any, rows: int, columns: int) -> tuple[float, float, float, float]:
    corner = np.array(sample.get("pad_offset", (0, 0)))
    extent = np.array(sample.ori_shape[1::-1]) * sample.get("scale_factor", (1, 1))
    fractions = (np.stack([corner, corner + extent]) / sample.img_shape[1::-1]).clip(0, 1)
    left, top, right, bottom = (fractions * (columns, rows)).ravel().tolist()
    return left, top, right, bottom
