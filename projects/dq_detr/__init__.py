"""DQ-DETR: phrase extraction and grounding with dual queries. Importing this package registers it."""

import mmground.register  # noqa: F401

# isort: split
from dq_detr.detector import DQDETR
from dq_detr.extensions import ContextNeck, MultiScaleEncoder
from dq_detr.head import DualQueryHead
from mmground.models.joint_encoder import JointEncoder

__all__ = ["DQDETR", "ContextNeck", "DualQueryHead", "JointEncoder", "MultiScaleEncoder"]
