"""Encoders and the base detector."""

from mmground.models.backbone import HFBackbone
from mmground.models.detector import GroundingDetector, Stages
from mmground.models.feature_augment import MirrorFeatures
from mmground.models.features import ImageFeatures, TextFeatures, Tokens
from mmground.models.text_encoder import HFTextEncoder

__all__ = [
    "GroundingDetector",
    "HFBackbone",
    "HFTextEncoder",
    "ImageFeatures",
    "MirrorFeatures",
    "Stages",
    "TextFeatures",
    "Tokens",
]
