"""Drawing phrases and their boxes with Pillow. Nothing here imports torch."""

from mmground.pictures.names import picture_name, save_picture
from mmground.pictures.panels import DEFAULT_THRESHOLD, Finding, Panel, draw_panels, prediction_panel
from mmground.pictures.rounds import Rounds, draw_rounds

__all__ = [
    "DEFAULT_THRESHOLD",
    "Finding",
    "Panel",
    "Rounds",
    "draw_panels",
    "draw_rounds",
    "picture_name",
    "prediction_panel",
    "save_picture",
]
