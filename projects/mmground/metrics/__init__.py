"""Registered metrics: thin classes over `mmground.scoring`."""

from mmground.metrics.grounding import BoxAPMetric, CMAPMetric, PhraseRecallMetric, RefAccuracyMetric

__all__ = ["BoxAPMetric", "CMAPMetric", "PhraseRecallMetric", "RefAccuracyMetric"]
