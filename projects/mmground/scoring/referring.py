"""Accuracy of referring expression comprehension."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmground.errors import GroundingError
from mmground.scoring.boxes import box_giou
from mmground.scoring.hit_rates import HitRates
from mmground.scoring.recall import TOP_K
from mmground.scoring.samples import Sample
from mmground.spans import phrase_text

TARGET_SCORE = 0.7  # from which a box counts in gRefCOCO, as in its authors' evaluator
OVERLAPS = ("iou", "giou")
# The most words in each bin but the last, as in ReSC's Table 2.
LENGTH_BINS = {"refcoco": (2, 3, 5), "refcocog": (5, 7, 10), "referit": (1, 2, 4)}


@dataclass(frozen=True, eq=False)
class ReferringResult:
    """For each phrase that has a box: the rank of its first hit (inf for none), and its length in words."""

    ranks: np.ndarray
    lengths: list[int]


def referring_result(sample: Sample, iou_type: str = "iou", iou_threshold: float = 0.5) -> ReferringResult:
    """Each phrase is an expression, and its target is the hull of its boxes."""
    truth = sample.truth
    is_hit = sample.by_blocks(
        lambda part: (box_giou(part.boxes, truth.merged) if iou_type == "giou" else part.merged_iou) >= iou_threshold
    )
    is_expression = len(truth.phrases) == 1 and (
        sample.predictions.phrase_scores is None or truth.phrase_words == [truth.caption.all_words]
    )
    lengths = [len(phrase_text(truth.text, truth.phrases[label]).split()) for label in truth.boxed.tolist()]
    return ReferringResult(sample.first_hits(is_hit, is_expression), lengths)


def length_edges(bins: str | Sequence[int]) -> tuple[int, ...]:
    """The edges of a name in `LENGTH_BINS`, or the given ones once they are checked."""
    edges = LENGTH_BINS.get(bins) if isinstance(bins, str) else tuple(bins)
    if edges is None or any(low >= high for low, high in zip((0, *edges), edges, strict=False)):
        raise GroundingError(f"length bins must be {', '.join(LENGTH_BINS)} or rising word counts, not {bins!r}")
    return edges


def referring_table(
    results: Sequence[ReferringResult],
    iou_type: str = "iou",
    iou_threshold: float = 0.5,
    topk: Sequence[int] = TOP_K,
    length_bins: str | Sequence[int] = "refcoco",
) -> HitRates:
    """`Acc@0.5`, `Acc@0.5/top5`, `Acc@0.5/words_1-2` and so on; `giou/Acc@0.5` under GIoU."""
    ranks = np.concatenate([result.ranks for result in results])
    lengths = np.array([length for result in results for length in result.lengths])
    name = f"{'giou/' if iou_type == 'giou' else ''}Acc@{iou_threshold:g}"
    columns = {name if k == 1 else f"{name}/top{k}": (ranks <= k, np.ones(len(ranks), bool)) for k in topk}
    low = 1
    for high in length_edges(length_bins):
        label = f"{low}-{high}" if low < high else str(low)
        columns[f"{name}/words_{label}"] = (ranks <= 1, (lengths >= low) & (lengths <= high))
        low = high + 1
    if low > 1:
        columns[f"{name}/words_{low}+"] = (ranks <= 1, lengths >= low)
    return HitRates([len(result.lengths) for result in results], columns)
