"""Registered metrics: thin classes over `mmground.scoring`."""

from mmground.metrics.grounding import CMAPMetric, PhraseRecallMetric, RefAccuracyMetric

__all__ = ["CMAPMetric", "PhraseRecallMetric", "RefAccuracyMetric"]
