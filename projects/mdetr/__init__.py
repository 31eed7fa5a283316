"""MDETR, DQ-DETR's baseline. Importing this package registers it."""

import mmground.register  # noqa: F401

# isort: split
from mdetr.detector import MDETR

__all__ = ["MDETR"]
