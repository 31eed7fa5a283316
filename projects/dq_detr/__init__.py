"""DQ-DETR: phrase extraction and grounding with dual queries. Importing this package registers it."""

import mmground.register  # noqa: F401

# isort: split
from dq_detr.detector import DQDETR
from dq_detr.encoder import JointEncoder
from dq_detr.head import DualQueryHead
from dq_detr.multi_scale import MultiScaleEncoder
from dq_detr.neck import ContextNeck

__all__ = ["DQDETR", "ContextNeck", "DualQueryHead", "JointEncoder", "MultiScaleEncoder"]
