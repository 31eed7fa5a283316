"""Class lists. Each class is a text of its own, so that its boxes depend on no other class and on no order.

A sample is a class list when it has `class_prompts`: what to ask for each of its phrases, which are the names. A text
that is typed as a list, such as "cat . red cup", can be taken apart likewise; the model then finds each item's phrase.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.formats.limits import LEAST_CLASS_SCORE, MAX_PREDICTIONS
from mmground.models.samples import given_phrases
from mmground.spans import Span, phrase_text, shift_spans
from mmground.spans import list_items as list_items


def _row(sample: DetDataSample, text: str, phrases: list[Any], labels: Sequence[int]) -> DetDataSample:
    """A sample with another text, whose phrases have the boxes of the given sample's `labels`."""
    row, types = DetDataSample(), sample.get("phrase_types")
    own = {"text": text, "tokens_positive": phrases, "phrase_types": types and [types[label] for label in labels]}
    for name, value in (dict(sample.metainfo_items()) | own).items():  # `set_metainfo` would make deep copies
        row.set_field(value, name, field_type="metainfo")
    if "labels" in sample.get("gt_instances", ()):
        truth = sample.gt_instances
        kept, places = (truth.labels[:, None] == truth.labels.new_tensor(labels)).nonzero().unbind(1)
        row.gt_instances = InstanceData(bboxes=truth.bboxes[kept], labels=places)
    if "stored_features" in sample:
        row.stored_features = sample.stored_features
    return row


def class_samples(sample: DetDataSample, queries: Sequence[str]) -> list[DetDataSample]:
    """A training sample for each class: its query, with the prompt as the one phrase, and its boxes."""
    pairs = enumerate(zip(queries, sample.class_prompts, strict=True))
    return [
        _row(sample, query, [[[len(query) - len(prompt), len(query)]]], [label]) for label, (query, prompt) in pairs
    ]


def class_instances(boxes: Tensor, scores: Tensor, sample: DetDataSample) -> InstanceData:
    """The (classes, Q) boxes, as xyxy fractions, and scores of a sample as its `pred_instances`."""
    merit = scores.scatter(1, scores.argmax(1, keepdim=True), 2.0).flatten()
    kept = merit.argsort(descending=True, stable=True)[: min(int((merit >= LEAST_CLASS_SCORE).sum()), MAX_PREDICTIONS)]
    kept = kept[scores.flatten()[kept].argsort(descending=True, stable=True)]
    labels = (kept // scores.shape[1]).tolist()
    names = [phrase_text(sample.text, spans) for spans in sample.tokens_positive]
    height, width = sample.img_shape[:2]
    sample.set_metainfo({"uses_given_phrases": True})
    return InstanceData(
        bboxes=boxes.flatten(0, 1)[kept].clamp(0, 1) * torch.tensor([width, height, width, height]),
        scores=scores.flatten()[kept],
        labels=torch.tensor(labels),
        spans=[sample.tokens_positive[label] for label in labels],
        label_names=[names[label] for label in labels],
    )


def item_sample(sample: DetDataSample, item: Span) -> tuple[DetDataSample, list[int]]:
    """A sample for one item of a list, with the given phrases that reach into it, and their labels."""
    first, last = item
    cut = [
        [(max(a, first) - first, min(b, last) - first) for a, b in spans if a < last and first < b]
        for spans in given_phrases(sample)
    ]
    labels = [label for label, spans in enumerate(cut) if spans]
    return _row(sample, sample.text[first:last], [cut[label] for label in labels], labels), labels


def item_instances(
    decoders: Sequence[Callable[..., Any]], items: Sequence[Span], sample: DetDataSample
) -> InstanceData:
    """The `pred_instances` of a list, given a detector's `decode` with each item's outputs."""
    parts: list[InstanceData] = []
    count = len(given_phrases(sample))
    for decode, item in zip(decoders, items, strict=True):
        row, labels = item_sample(sample, item)
        found = decode(row)
        found.spans = [shift_spans(spans, item[0]) for spans in found.spans]
        if count:
            scores = torch.zeros(len(found), count)
            scores[:, labels] = found.get("phrase_scores", scores[:, :0])
            found.phrase_scores, found.labels = scores, scores.argmax(1)
        elif "word_attention" in found:  # ReSC's pictures of the rounds tell its queries apart by this
            found.labels = found.labels + len(parts)
        parts.append(found)
    instances = InstanceData.cat(parts)
    return instances[instances.scores.argsort(descending=True, stable=True)[:MAX_PREDICTIONS]]
