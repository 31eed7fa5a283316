"""The feature cache: frozen encoders run once, and training reads their stored outputs."""

from mmground.engine.feature_cache.attach import with_feature_cache

__all__ = ["with_feature_cache"]
