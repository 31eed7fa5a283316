"""Phrases as distributions over a caption's tokens, as in DQ-DETR and MDETR."""

from collections.abc import Sequence

import numpy as np
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from mmground.decoding.predictions import phrase_token_masks
from mmground.errors import GroundingError
from mmground.models.features import TextFeatures
from mmground.models.samples import sample_name
from mmground.spans import check_spans, given_phrases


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
    for spans in phrases:
        check_spans(sample.text, spans, sample_name(sample))
    return phrase_token_masks(phrases, offsets)


def batch_token_masks(samples: Sequence[DetDataSample], texts: TextFeatures) -> list[np.ndarray]:
    """`sample_token_masks` of each sample. A phrase without a token is an error."""
    masks = [sample_token_masks(sample, row) for sample, row in zip(samples, texts.offsets.numpy(), strict=True)]
    for sample, mask in zip(samples, masks, strict=True):
        if not mask.any(1).all():
            raise GroundingError(f"{sample_name(sample)}: a phrase covers no token of the caption")
    return masks


def extraction_outputs(boxes: Tensor, probabilities: Tensor, is_word: Tensor, mask_ratio: float) -> dict[str, Tensor]:
    """A detector's `named_outputs`, from cx, cy, w, h boxes and probabilities whose last is that of no phrase."""
    return {
        "boxes": bbox_cxcywh_to_xyxy(boxes),
        "scores": 1 - probabilities[..., -1],
        "in_phrase": phrase_mask(probabilities, is_word, mask_ratio),
        "token_probabilities": probabilities[..., :-1],
    }
