"""Transforms that keep a caption and its boxes in step."""

from mmground.transforms.affine import BoxKeepingAffine
from mmground.transforms.classes import SampleClasses
from mmground.transforms.colour import RandomSaturationValue
from mmground.transforms.crop import BoxKeepingCrop
from mmground.transforms.flip import GroundingFlip
from mmground.transforms.grid import ResizeToGrid
from mmground.transforms.letterbox import Letterbox
from mmground.transforms.loading import LoadGroundingImage, PackGroundingInputs
from mmground.transforms.negatives import AddNegativePhrases
from mmground.transforms.processor import HFImageProcessor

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
