"""The registered visualiser and its hook, over `mmground.pictures`."""

from mmground.visualization.hook import CaptionVisualizationHook
from mmground.visualization.visualizer import GroundingVisualizer

__all__ = ["CaptionVisualizationHook", "GroundingVisualizer"]
