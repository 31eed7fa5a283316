"""Transforms that keep a caption and its boxes in step."""

from mmground.datasets.transforms.affine import BoxKeepingAffine
from mmground.datasets.transforms.classes import SampleClasses
from mmground.datasets.transforms.colour import RandomSaturationValue
from mmground.datasets.transforms.crop import BoxKeepingCrop
from mmground.datasets.transforms.flip import GroundingFlip
from mmground.datasets.transforms.grid import ResizeToGrid
from mmground.datasets.transforms.letterbox import Letterbox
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
