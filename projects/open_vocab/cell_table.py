"""The cells of labelled images that class heads are fitted on: all that matter, and a sample of the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_overlaps, bbox_xyxy_to_cxcywh
from torch import Tensor

from mmground.models.learning import Example
from open_vocab.descriptors import appearances, describe_cells

_OF_AN_IMAGE, _OF_FEW_IMAGES, _MOST = 96, 3000, 100_000  # rows; the last are a gigabyte of descriptors
_NEAR, _LIKELIEST, _BY_OBJECTNESS = 0.2, 12, 24


class CellOutputs(NamedTuple):
    """The model's outputs for K classes at the S cells of an image."""

    names: Tensor  # (S, K) the calibrated logits of the names alone
    logits: Tensor  # (S, K) with the class heads that it has
    boxes: Tensor  # (S, K, 4) cx, cy, w, h, before any head moves them
    steps: Tensor  # (S, K, 4) by which the heads do


@dataclass
class CellTable:
    """R cells, and for each of K classes the true box that it overlaps most. T is the number of true boxes."""

    descriptors: Tensor  # (R, D)
    appearances: Tensor  # (R, A); empty where the labels are complete
    objectness: Tensor  # (R,) the part of a logit that no word changes
    weights: Tensor  # (R,) how many cells the row stands for
    images: Tensor  # (R,)
    names: Tensor  # (R, K); this and the next three are the `CellOutputs` before the fit
    logits: Tensor
    boxes: Tensor
    steps: Tensor
    overlaps: Tensor  # (R, K)
    owners: Tensor  # (R, K) that box's row in `truth`; T where the image has none of the class
    counts: Tensor  # (R, K) whether the class is labelled there
    truth: Tensor  # (T, 4) cx, cy, w, h

    @classmethod
    def of(cls, examples: Sequence[Example], run: Callable[..., CellOutputs], is_complete: bool) -> "CellTable":
        """Sample the examples' cells. `run` gives the model's outputs for an image's maps."""
        generator, total = torch.Generator().manual_seed(0), sum(len(each.boxes) for each in examples)
        rest = max(_OF_AN_IMAGE, _OF_FEW_IMAGES / len(examples))
        thinning = min(1, _MOST / (len(examples) * (rest + 4 * _LIKELIEST) + 20 * total))
        parts, first = [], 0
        for number, example in enumerate(examples):
            maps = example.maps()
            outputs = run(maps)
            overlaps, owners, best = _nearest(example, outputs.boxes)
            objectness = maps[1][0, -1].flatten()
            chances = torch.full_like(objectness, min(1, rest / len(objectness)))
            chances[overlaps.amax(1) > _NEAR] = 1
            chances[outputs.logits.topk(min(_LIKELIEST, len(chances)), 0).indices.flatten()] = 1
            chances[objectness.topk(min(_BY_OBJECTNESS, len(chances))).indices] = 1
            chances *= thinning
            chances[best] = min(1, 8 * thinning)
            rows = torch.rand(len(chances), generator=generator).to(chances) < chances
            descriptors = describe_cells(maps).flatten(0, 2)
            looks = descriptors[:, :0] if is_complete else appearances(maps).flatten(0, 2)
            owners = torch.where(owners < 0, total, owners + first)
            columns = [descriptors, looks, objectness, 1 / chances, torch.full_like(owners[:, 0], number), *outputs]
            columns += [overlaps, owners, _counted(example, outputs.boxes, overlaps)]
            parts.append(cls(*(column[rows] for column in columns), bbox_xyxy_to_cxcywh(example.boxes).to(chances)))  # type: ignore[call-arg]
            first += len(example.boxes)
        return cls(*(torch.cat([vars(part).pop(field.name) for part in parts]) for field in fields(cls)))


def _nearest(example: Example, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(S, K) IoUs with the nearest true box of each class and its index or -1; and the best cell of each true box."""
    truth, labels = example.boxes.to(boxes), example.labels.to(boxes.device)
    overlaps, owners = torch.zeros_like(boxes[..., 0]), torch.full_like(boxes[..., 0], -1, dtype=torch.long)
    best = torch.zeros_like(labels)
    for label in labels.unique().tolist():
        rows = (labels == label).nonzero()[:, 0]
        table = bbox_overlaps(bbox_cxcywh_to_xyxy(boxes[:, label]), truth[rows], eps=1e-12)
        overlaps[:, label], owners[:, label], best[rows] = table.amax(1), rows[table.argmax(1)], table.argmax(0)
    return overlaps, owners, best


def _counted(example: Example, boxes: Tensor, overlaps: Tensor) -> Tensor:
    """(S, K): False for a class that the image was not labelled for, and within a crowd of the class."""
    counts = example.is_labelled.to(boxes.device).repeat(len(boxes), 1)
    for crowd, label in zip(example.crowds.to(boxes), example.crowd_labels.tolist(), strict=True):
        inside = bbox_overlaps(bbox_cxcywh_to_xyxy(boxes[:, label]), crowd[None], "iof", eps=1e-12)[:, 0]
        counts[:, label] &= (inside < 0.5) | (overlaps[:, label] > _NEAR)
    return counts
