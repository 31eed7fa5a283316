"""Registered metrics: thin classes over `mmground.scoring`."""

from mmground.evaluation.metrics import (
    BenchmarkMetric,
    BoxAPMetric,
    CMAPMetric,
    PhraseRecallMetric,
    RefAccuracyMetric,
    RefMaskMetric,
)

__all__ = ["BenchmarkMetric", "BoxAPMetric", "CMAPMetric", "PhraseRecallMetric", "RefAccuracyMetric", "RefMaskMetric"]
