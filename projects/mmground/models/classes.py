"""Class lists. Each class is a text of its own, so that its boxes depend on no other class and on no order.

A sample is a class list when it has `class_prompts`: what to ask for each of its phrases, which are the names.
"""

from collections.abc import Sequence

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.spans import phrase_text

LEAST_SCORE = 1e-3  # a class keeps its best box, and those that reach this


def class_samples(sample: DetDataSample, queries: Sequence[str]) -> list[DetDataSample]:
    """A training sample for each class: its query as the one phrase, and its boxes."""
    rows = []
    for label, (query, prompt) in enumerate(zip(queries, sample.class_prompts, strict=True)):
        row, start = DetDataSample(), query.rindex(prompt)
        fields = {**sample.metainfo, "text": query, "tokens_positive": [[[start, start + len(prompt)]]]}
        for name, value in fields.items():  # `set_metainfo` would make a deep copy of every value
            row.set_field(None if name == "phrase_types" else value, name, field_type="metainfo")
        if "gt_instances" in sample:
            own = sample.gt_instances.labels == label
            row.gt_instances = InstanceData(
                bboxes=sample.gt_instances.bboxes[own], labels=0 * sample.gt_instances.labels[own]
            )
        if "stored_features" in sample:
            row.stored_features = sample.stored_features
        rows.append(row)
    return rows


def class_instances(boxes: Tensor, scores: Tensor, sample: DetDataSample) -> InstanceData:
    """The (classes, Q) boxes, as xyxy fractions, and scores of a sample as its `pred_instances`."""
    is_kept = (scores >= LEAST_SCORE).scatter(1, scores.argmax(1, keepdim=True), True)
    kept, order = scores[is_kept].sort(descending=True, stable=True)
    labels = is_kept.nonzero()[order, 0]
    names = [phrase_text(sample.text, spans) for spans in sample.tokens_positive]
    height, width = sample.img_shape[:2]
    sample.set_metainfo({"uses_given_phrases": True})
    return InstanceData(
        bboxes=boxes[is_kept][order].clamp(0, 1) * torch.tensor([width, height, width, height]),
        scores=kept,
        labels=labels,
        spans=[sample.tokens_positive[label] for label in labels.tolist()],
        label_names=[names[label] for label in labels.tolist()],
    )
