"""What goes beyond the paper. A config names these parts; the paper's files never import them."""

from resc.extensions.context import AttentionNeck, StripRefine
from resc.extensions.dense_boxes import DenseBoxes

__all__ = ["AttentionNeck", "DenseBoxes", "StripRefine"]
