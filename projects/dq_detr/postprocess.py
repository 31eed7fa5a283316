"""From one sample's raw outputs to its `pred_instances`."""

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import Tensor

from dq_detr.phrases import masks_to_spans, phrase_mask
from dq_detr.targets import sample_token_masks
from mmground.models.samples import given_phrases
from mmground.spans import phrase_text


def to_pixels(boxes: Tensor, sample: DetDataSample) -> Tensor:
    """Fractions cx, cy, w, h as xyxy in the network's input."""
    height, width = sample.img_shape[:2]
    return bbox_cxcywh_to_xyxy(boxes).clamp(0, 1) * boxes.new_tensor([width, height, width, height])


def extract_instances(
    boxes: Tensor, probabilities: Tensor, offsets: Tensor, sample: DetDataSample, mask_ratio: float
) -> InstanceData:
    """Every query, best first. Given phrases add `phrase_scores` and `labels`, and change nothing else."""
    scores, order = (1 - probabilities[:, -1]).sort(descending=True, stable=True)
    probabilities = probabilities[order]
    masks = phrase_mask(probabilities, offsets[:, 1] > 0, mask_ratio)
    spans = masks_to_spans(masks.numpy(), offsets.numpy(), sample.text)
    instances = InstanceData(
        bboxes=to_pixels(boxes[order], sample),
        scores=scores,
        labels=torch.zeros(len(scores), dtype=torch.long),
        spans=spans,
        label_names=[phrase_text(sample.text, phrase) for phrase in spans],
    )
    if given_phrases(sample):
        tokens = torch.from_numpy(sample_token_masks(sample, offsets.numpy()))
        instances.phrase_scores = (probabilities[:, None, :-1] * tokens).amax(-1)
        instances.labels = instances.phrase_scores.argmax(1)
    return instances
