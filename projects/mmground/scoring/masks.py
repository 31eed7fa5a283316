"""Scores of masks: COCO's mask AP on class data, and the mean and the overall IoU on referring expressions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from mmground.errors import GroundingError
from mmground.formats.class_data import names_of
from mmground.formats.predictions import to_array
from mmground.formats.reading import read_records
from mmground.formats.records import Record, Records
from mmground.formats.rle import Patch, Rle, encode
from mmground.scoring.box_ap import MAX_DETECTIONS, ClassMatches, outcomes_of, predicted_labels
from mmground.scoring.boxes import ratio
from mmground.scoring.samples import Sample


@dataclass(frozen=True, eq=False)
class Masked:
    """The predictions of a sample that have a mask and are scored by it, best first."""

    masks: Sequence[Rle] = ()
    scores: Sequence[float] = ()
    labels: Sequence[int] = ()

    @classmethod
    def of(cls, sample: Sample, has_classes: bool) -> "Masked":
        """Of an expression, only the best prediction counts."""
        if (masks := sample.predictions.masks) is None:
            return cls()
        labels = predicted_labels(sample).tolist() if has_classes else [0]
        rows = zip((masks[row] for row in sample.order), sample.scores.tolist(), labels, strict=False)
        return cls(*zip(*(row for row in rows if row[0] is not None), strict=True))

    def check_size(self, record: Record) -> None:
        """pycocotools gives masks of two sizes an IoU of -1."""
        sizes = [mask["size"] for mask in (*(item["mask"] for item in record["instances"]), *self.masks)]
        if others := [size for size in sizes if list(size) != list(sizes[0])]:
            raise GroundingError(f"a mask's height and width are {others[0]}, where the data's are {sizes[0]}")


def with_rle_masks(instances: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """`pred_instances` whose dense `masks` are replaced by a list that has an RLE for the best prediction."""
    if instances is None or (masks := instances.get("masks")) is None or instances.get("scores") is None:
        return instances
    masks = masks.to_ndarray() if hasattr(masks, "to_ndarray") else masks  # mmdet's bitmaps and polygons
    if not len(masks) or all(mask is None or isinstance(mask, dict) for mask in masks):
        return {**instances, "masks": list(masks)}
    mask = to_array(masks[best := int(to_array(instances["scores"]).argmax())])
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        raise GroundingError("`pred_instances.masks` must be (N, H, W) and hold only True and False, or 1 and 0")
    encoded = encode(Patch(mask > 0, 0, 0), *mask.shape)
    return {**instances, "masks": [encoded if row == best else None for row in range(len(masks))]}


def with_true_masks(records: Records) -> dict[str, Record] | None:
    """The records by their ids, read again with their masks. None unless each box is as it was read, and has one."""
    if (source := records.source) is None or source.format not in ("coco", "refer"):
        return None
    again = read_records(source.path, source.split, source.images, skip_bad_samples=True, masks=True)
    masked = {str(record["img_id"]): record for record in again}
    for record in records:
        reread = masked.get(str(record["img_id"]))
        if reread is None or reread["tokens_positive"] != record["tokens_positive"] or not has_masks(reread):
            return None
    return masked


def has_masks(record: Record) -> bool:
    return all(item.get("mask") for item in record["instances"])


def mask_ap_result(found: Masked, record: Record) -> ClassMatches:
    found.check_size(record)
    result, names, labels = {}, names_of(record), np.array(found.labels)
    for label in sorted({*found.labels, *(item["bbox_label"] for item in record["instances"])} - {-1}):
        rows = np.flatnonzero(labels == label)[:MAX_DETECTIONS]
        targets = [item for item in record["instances"] if item["bbox_label"] == label]
        is_crowd = np.array([item["ignore_flag"] for item in targets], bool)
        iou = coco_mask.iou([found.masks[row] for row in rows], [item["mask"] for item in targets], is_crowd.tolist())
        iou = np.reshape(iou, (len(rows), len(targets)))
        result[names[label]] = outcomes_of(np.array(found.scores)[rows], iou[:, ~is_crowd], iou[:, is_crowd])
    return result


def mask_overlap(found: Masked, record: Record) -> tuple[int, int]:
    """The pixels in both the prediction and the targets, and in either. No mask is an empty one."""
    found.check_size(record)
    targets = [coco_mask.merge([item["mask"] for item in record["instances"]])] if record["instances"] else []
    if not (masks := [*found.masks, *targets]):
        return 0, 0
    shared = int(coco_mask.area(coco_mask.merge(masks, intersect=True))) if len(masks) == 2 else 0
    return shared, int(coco_mask.area(coco_mask.merge(masks)))


class MaskIoUTable:
    """`mIoU`, the mean of the expressions' IoUs, and `oIoU`, all their intersections over all their unions."""

    def __init__(self, results: Sequence[tuple[int, int]]) -> None:
        self.shared, self.union = np.array(results, np.float64).T

    def scores(self, weights: np.ndarray | None = None) -> dict[str, float]:
        weights = np.ones(len(self.union)) if weights is None else weights
        if not (total := weights @ self.union):
            return {}
        mean = weights @ ratio(self.shared, self.union) / weights.sum()
        return {"mIoU": float(100 * mean), "oIoU": float(100 * (weights @ self.shared) / total)}
