"""ReSC: one-stage visual grounding by recursive sub-query construction. Importing this registers it with mmdet."""

import mmground.register  # noqa: F401

# isort: split

from resc.boxes import AnchorBoxes
from resc.detector import ReSC
from resc.engine import CutQueriesHook, TotalBatchSampler
from resc.extensions import AttentionNeck, DenseBoxes, StripRefine
from resc.fusion import ConcatConvFusion, ConvRefine, SubQueryModulation
from resc.head import ReSCHead
from resc.neck import ReSCNeck, YOLOV3TapNeck
from resc.one_stage import OneStageHead
from resc.rounds import FusionOutput, RecursiveFusion
from resc.sub_query import (
    AverageSubQuery,
    MultiHeadSubQuery,
    PerWordSubQuery,
    RoundState,
    SingleHeadSubQuery,
    SpatialSubQuery,
    SubQuery,
    SubQueryLearner,
)

__all__ = [
    "AnchorBoxes",
    "AttentionNeck",
    "AverageSubQuery",
    "ConcatConvFusion",
    "ConvRefine",
    "CutQueriesHook",
    "DenseBoxes",
    "FusionOutput",
    "MultiHeadSubQuery",
    "OneStageHead",
    "PerWordSubQuery",
    "ReSC",
    "ReSCHead",
    "ReSCNeck",
    "RecursiveFusion",
    "RoundState",
    "SingleHeadSubQuery",
    "SpatialSubQuery",
    "StripRefine",
    "SubQuery",
    "SubQueryLearner",
    "SubQueryModulation",
    "TotalBatchSampler",
    "YOLOV3TapNeck",
]
