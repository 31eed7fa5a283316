"""Encoders and the base detector."""

from mmground.models.backbone import HFBackbone
from mmground.models.detector import GroundingDetector
from mmground.models.feature_augment import MirrorFeatures
from mmground.models.features import ImageFeatures, Stages, TextFeatures, Tokens
from mmground.models.joint_encoder import JointEncoder
from mmground.models.text_encoder import HFTextEncoder
from mmground.models.tokenization import TextTokenizer

__all__ = [
    "GroundingDetector",
    "HFBackbone",
    "HFTextEncoder",
    "ImageFeatures",
    "JointEncoder",
    "MirrorFeatures",
    "Stages",
    "TextFeatures",
    "TextTokenizer",
    "Tokens",
]
