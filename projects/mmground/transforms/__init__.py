"""Transforms that keep a caption and its boxes in step."""

from mmground.transforms.loading import LoadGroundingImage, PackGroundingInputs

__all__ = ["LoadGroundingImage", "PackGroundingInputs"]
