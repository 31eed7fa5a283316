"""From boxes with a distribution over the caption's tokens to `pred_instances`, as in DQ-DETR and MDETR."""

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import Tensor

from mmground.errors import GroundingError
from mmground.models.features import phrase_token_masks
from mmground.models.samples import given_phrases, sample_name
from mmground.spans import masks_to_spans, phrase_text


def phrase_mask(probabilities: Tensor, is_word: Tensor, ratio: float) -> Tensor:
    """(..., Q, T): the word tokens with at least `ratio` of the likeliest word token's probability.

    The loss is lowest at 1/n on each of a phrase's n tokens, so a fixed threshold could not suit every length.
    """
    is_word = is_word[..., None, :]
    words = probabilities[..., :-1].detach() * is_word
    return (words >= ratio * words.amax(-1, keepdim=True)) & is_word


def sample_token_masks(sample: DetDataSample, offsets: np.ndarray) -> np.ndarray:
    """(P, T) tokens of a sample's phrases. A span that the caption does not hold is an error."""
    phrases = given_phrases(sample) or [[(0, len(sample.text))]]  # a bare text is one referring expression
    for number, spans in enumerate(phrases):
        for start, end in spans:
            if not 0 <= start < end <= len(sample.text):
                raise GroundingError(
                    f"{sample_name(sample)}: the span [{start}, {end}) of phrase {number} is outside "
                    f"its caption of {len(sample.text)} characters"
                )
    return phrase_token_masks(phrases, offsets)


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


def extraction_outputs(boxes: Tensor, probabilities: Tensor, is_word: Tensor, mask_ratio: float) -> dict[str, Tensor]:
    """A detector's `named_outputs`."""
    return {
        "boxes": bbox_cxcywh_to_xyxy(boxes),
        "scores": 1 - probabilities[..., -1],
        "in_phrase": phrase_mask(probabilities, is_word, mask_ratio),
        "token_probabilities": probabilities[..., :-1],
    }
