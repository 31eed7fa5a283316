"""Several test splits as one data set."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.datasets import ConcatDataset
from mmdet.registry import DATASETS


@DATASETS.register_module()
class GroundingSplits(ConcatDataset):
    """A `ConcatDataset` with a `pipeline`, where mmdet's `DetInferencer` looks for one. A split's own comes first."""

    def __init__(self, datasets: Sequence[Any], pipeline: Sequence[Any] = (), **kwargs: Any) -> None:
        parts = [{"pipeline": pipeline, **part} if isinstance(part, Mapping) else part for part in datasets]
        super().__init__(parts, **kwargs)
