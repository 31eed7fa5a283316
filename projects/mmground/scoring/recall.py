"""Recall@k of phrase grounding, under the any-box and the merged-box protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmground.scoring.boxes import box_iou
from mmground.scoring.hit_rates import HitRates
from mmground.scoring.samples import Sample, Truth

PROTOCOLS = ("any_box", "merged_box")
TOP_K = (1, 5, 10)


@dataclass(frozen=True, eq=False)
class RecallResult:
    """For each phrase that has a box: the rank of its first hit under each protocol (inf for none), and its types."""

    any_box: np.ndarray
    merged_box: np.ndarray
    types: Sequence[Sequence[str]]


def recall_result(sample: Sample, iou_threshold: float = 0.5) -> RecallResult:
    truth = sample.truth
    if not len(truth.boxed):
        return RecallResult(np.zeros(0), np.zeros(0), [])
    columns = np.argsort(truth.labels, kind="stable")
    starts = np.searchsorted(truth.labels[columns], truth.boxed)

    def hits(part: Sample) -> np.ndarray:
        any_box = np.logical_or.reduceat((part.box_iou >= iou_threshold).take(columns, 1), starts, 1)
        return np.stack([any_box, part.merged_iou >= iou_threshold], 1)

    is_hit = sample.by_blocks(hits)  # (N, 2, K)
    return RecallResult(sample.first_hits(is_hit[:, 0]), sample.first_hits(is_hit[:, 1]), _types(truth))


def ranked_recall_result(truth: Truth, rankings: Sequence[np.ndarray], iou_threshold: float = 0.5) -> RecallResult:
    """The same from a ranked (N, 4) list of boxes for each phrase that has a box."""
    ranks = np.full((2, len(truth.boxed)), np.inf)
    for column, (label, merged, boxes) in enumerate(zip(truth.boxed, truth.merged, rankings, strict=True)):
        for row, targets in enumerate((truth.boxes[truth.labels == label], merged[None])):
            if len(hits := np.flatnonzero((box_iou(boxes, targets) >= iou_threshold).any(1))):
                ranks[row, column] = hits[0] + 1
    return RecallResult(ranks[0], ranks[1], _types(truth))


def _types(truth: Truth) -> list[Sequence[str]]:
    return [truth.phrase_types[label] if truth.phrase_types else () for label in truth.boxed.tolist()]


def recall_table(
    results: Sequence[RecallResult],
    topk: Sequence[int] = TOP_K,
    protocols: Sequence[str] = PROTOCOLS,
    by_type: bool = True,
) -> HitRates:
    """`any_box/R@1`, `any_box/R@all` (the upper bound), `any_box/R@1/people` and so on."""
    types = [names for result in results for names in result.types]
    groups = {"": np.ones(len(types), bool)}
    for name in sorted({name for names in types for name in names}) if by_type else ():
        groups[f"/{name}"] = np.array([name in names for names in types])
    ranks = {protocol: np.concatenate([getattr(result, protocol) for result in results]) for protocol in protocols}
    columns = {}
    for suffix, is_counted in groups.items():
        for protocol in protocols:
            columns.update({f"{protocol}/R@{k}{suffix}": (ranks[protocol] <= k, is_counted) for k in topk})
            columns[f"{protocol}/R@all{suffix}"] = (np.isfinite(ranks[protocol]), is_counted)
    return HitRates([len(result.types) for result in results], columns)
