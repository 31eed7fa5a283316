"""Cross-modal average precision (DQ-DETR), and the same ranking for phrase extraction alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmground.scoring.average_precision import Pool, SampleMatches, greedy_match
from mmground.scoring.samples import SAME_PHRASE, Sample

THRESHOLDS = tuple(step / 20 for step in range(10, 20))
MAX_DETECTIONS = 100
GIVEN_PHRASES = "given_phrases/"


@dataclass(frozen=True, eq=False)
class CMAPResult:
    pairs: SampleMatches
    phrases: SampleMatches
    uses_given_phrases: bool


def cmap_result(sample: Sample, max_detections: int = MAX_DETECTIONS) -> CMAPResult:
    """Match one sample's best predictions at every threshold."""
    best = sample.best(max_detections)
    taken = greedy_match(best.squared_dual_iou, [level**2 for level in THRESHOLDS])
    pairs = SampleMatches(best.scores, taken >= 0, len(sample.truth.boxes))
    given = sample.predictions.uses_given_phrases or (sample.predictions.spans is None and len(sample.scores) > 0)
    return CMAPResult(pairs, _match_phrases(best), given)


def _match_phrases(sample: Sample) -> SampleMatches:
    """Boxes play no part: the predictions that name the same words count once, at their best score."""
    first_row = {words: row for row, words in reversed(list(enumerate(sample.predicted_words)))}
    rows = sorted(first_row.values())
    taken = greedy_match(sample.phrase_iou[rows][:, sample.truth.boxed], [SAME_PHRASE])
    return SampleMatches(sample.scores[rows], taken >= 0, len(sample.truth.boxed))


class CMAPTable:
    """CMAP over samples that are given in the order of their ids."""

    def __init__(self, results: Sequence[CMAPResult]) -> None:
        self.pairs = Pool([result.pairs for result in results])
        self.phrases = Pool([result.phrases for result in results])
        self.uses_given_phrases = any(result.uses_given_phrases for result in results)

    def scores(self, weights: np.ndarray | None = None) -> dict[str, float]:
        """In percent; empty without ground truth. Scores that came from given phrases are named so."""
        levels = [100 * value for value in self.pairs.average_precisions(weights)]
        if not levels:
            return {}
        scores = {"CMAP50": levels[0], "CMAP75": levels[THRESHOLDS.index(0.75)], "CMAP": sum(levels) / len(levels)}
        if self.uses_given_phrases:
            return {GIVEN_PHRASES + name: value for name, value in scores.items()}
        return {**scores, "phrase_AP50": 100 * self.phrases.average_precisions(weights)[0]}
