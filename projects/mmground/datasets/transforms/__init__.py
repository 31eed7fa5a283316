"""Transforms that keep a caption and its boxes in step."""

from mmground.datasets.transforms.classes import SampleClasses
from mmground.datasets.transforms.colour import RandomSaturationValue
from mmground.datasets.transforms.flip import GroundingFlip
from mmground.datasets.transforms.geometric import BoxKeepingAffine, BoxKeepingCrop, Letterbox, ResizeToGrid
from mmground.datasets.transforms.loading import LoadGroundingImage, PackGroundingInputs
from mmground.datasets.transforms.negatives import AddNegativePhrases
from mmground.datasets.transforms.processor import HFImageProcessor

__all__ = [
    "AddNegativePhrases",
    "BoxKeepingAffine",
    "BoxKeepingCrop",
    "GroundingFlip",
    "HFImageProcessor",
    "Letterbox",
    "LoadGroundingImage",
    "PackGroundingInputs",
    "RandomSaturationValue",
    "ResizeToGrid",
    "SampleClasses",
]
