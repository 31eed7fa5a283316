"""Anchors for a data set, by k-means with 1 - IoU as the distance (Redmon and Farhadi, 2017)."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from mmground.errors import GroundingError, counted
from mmground.formats import Record
from mmground.utils.images import image_size
from resc.boxes import shape_iou

REFERENCE_SIZE = 416


def phrase_sizes(records: Iterable[Record], keep_ratio: bool = True) -> np.ndarray:
    """(N, 2): width and height of each phrase's hull, once its image is fitted into a square of side 416.

    Args:
        keep_ratio: True for `Letterbox`, False for an image that is squeezed to the square.
    """
    sizes = []
    for record in records:
        boxes = defaultdict(list)
        for instance in record["instances"]:
            if not instance["ignore_flag"]:
                boxes[instance["bbox_label"]].append(instance["bbox"])
        if not boxes:
            continue
        frame = (record.get("width") or 0, record.get("height") or 0)
        frame = frame if all(frame) else image_size(record["img_path"])
        scale = REFERENCE_SIZE / np.array(max(frame) if keep_ratio else frame)
        sizes += [(np.max(group, 0)[2:] - np.min(group, 0)[:2]) * scale for group in boxes.values()]
    return np.array([size for size in sizes if size.min() > 0]).reshape(-1, 2)


def best_ious(sizes: np.ndarray, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each size's IoU with its nearest anchor, and that anchor's index."""
    ious, nearest = shape_iou(torch.as_tensor(sizes).float(), torch.as_tensor(anchors).float()).max(1)
    return ious.numpy(), nearest.numpy()


def fit_anchors(sizes: np.ndarray, count: int = 9, seed: int = 0, restarts: int = 5) -> np.ndarray:
    """(count, 2) anchors, largest first: the best of several k-means++ starts."""
    distinct = len(np.unique(sizes.round(1), axis=0))
    if not 1 <= count <= distinct:
        raise GroundingError(f"cannot fit {counted(count, 'anchor')} to {counted(distinct, 'different box size')}")
    random = np.random.default_rng(seed)
    trials = [_lloyd(sizes, _spread_start(sizes, count, random)) for _ in range(restarts)]
    anchors = max(trials, key=lambda trial: best_ious(sizes, trial)[0].mean())
    return anchors[np.argsort(-anchors.prod(1))]


def _spread_start(sizes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    anchors = sizes[[random.integers(len(sizes))]]
    while len(anchors) < count:
        weights = (1 - best_ious(sizes, anchors)[0].astype(float)) ** 2 + 1e-18
        anchors = np.vstack([anchors, random.choice(sizes, p=weights / weights.sum())])
    return anchors


def _lloyd(sizes: np.ndarray, anchors: np.ndarray, max_steps: int = 100) -> np.ndarray:
    for _ in range(max_steps):
        nearest = best_ious(sizes, anchors)[1]
        members = np.bincount(nearest, minlength=len(anchors))[:, None]
        sums = np.stack([np.bincount(nearest, side, len(anchors)) for side in sizes.T], 1)
        previous, anchors = anchors, np.where(members > 0, sums / members.clip(min=1), anchors)
        if np.abs(anchors - previous).max() < 0.05:
            break
    return anchors
