"""A batch's ground truth as padded tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from torch import Tensor

from mmground.models.extraction import batch_token_masks
from mmground.models.features import TextFeatures, upload
from mmground.models.samples import phrase_labels


@dataclass
class Targets:
    """Up to G (phrase, box) pairs for each of B texts, real ones first. G is at least 1."""

    boxes: Tensor  # (B, G, 4) cx, cy, w, h as fractions of the image
    tokens: Tensor  # (B, G, T) True on the phrase's tokens
    is_real: Tensor  # (B, G) False on padding
    rows: Tensor  # (K,) the text of each real pair
    slots: Tensor  # (K,) and its place among that text's pairs
    sizes: list[int]  # how many pairs each text has
    count: Tensor  # the batch's number of pairs, averaged over ranks, and at least 1
    samples: Sequence[DetDataSample]


def build_targets(samples: Sequence[DetDataSample], texts: TextFeatures) -> Targets:
    """Targets for the whole batch. Only the labels are read back from the device, once, to be checked."""
    device = texts.features.device
    masks = batch_token_masks(samples, texts)
    sizes = [len(sample.gt_instances.labels) for sample in samples]
    rows = np.repeat(np.arange(len(samples)), sizes)
    slots = np.arange(len(rows)) - np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    phrases = np.concatenate([mask[labels] for mask, labels in zip(masks, phrase_labels(samples), strict=True)])
    scale = np.array([sample.img_shape[1::-1] for sample in samples], dtype=np.float32)[rows]
    row, slot, scales, pair_tokens = (upload(array, device) for array in (rows, slots, scale, phrases))

    shape = (len(samples), max(*sizes, 1))
    boxes = torch.full((*shape, 4), 0.5, device=device)
    tokens = torch.zeros((*shape, phrases.shape[1]), dtype=torch.bool, device=device)
    is_real = torch.zeros(shape, dtype=torch.bool, device=device)
    pixels = torch.cat([sample.gt_instances.bboxes for sample in samples]).float()
    boxes[row, slot] = bbox_xyxy_to_cxcywh(pixels / scales.repeat(1, 2))
    tokens[row, slot] = pair_tokens
    is_real[row, slot] = True
    count = reduce_mean(torch.full((), float(len(rows)), device=device)).clamp(min=1)
    return Targets(boxes, tokens, is_real, row, slot, sizes, count, samples)
