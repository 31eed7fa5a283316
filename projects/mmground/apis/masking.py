"""The mask step inside a test. A config names this module in `custom_imports`."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import EVALUATOR
from mmdet.structures import DetDataSample
from mmengine.device import get_device
from mmengine.evaluator import Evaluator

from mmground.formats.records import rows_by_key
from mmground.toolkit.inference.postprocessing.masks import Masker
from mmground.utils.images import read_rgb


@EVALUATOR.register_module()
class MaskingEvaluator(Evaluator):
    """Gives each sample's best box a mask before the metrics see it. A batch's samples share their image's encoding.

    Args:
        metrics: As in mmengine's `Evaluator`.
        masker: The arguments of `mmground.toolkit.inference.postprocessing.masks.Masker`.
    """

    def __init__(self, metrics: Any, masker: dict[str, Any] | None = None) -> None:
        super().__init__(metrics)
        self.masker = Masker(**{"device": get_device(), **(masker or {})})

    def process(self, data_samples: Sequence[DetDataSample], data_batch: Any = None) -> None:
        boxed = [sample for sample in data_samples if len(sample.pred_instances)]
        for path, rows in rows_by_key(sample.img_path for sample in boxed).items():
            group = [boxed[row].pred_instances for row in rows]
            boxes = [instances.bboxes[instances.scores.argmax()].tolist() for instances in group]
            for instances, mask in zip(group, self.masker(read_rgb(path), boxes), strict=True):
                best = int(instances.scores.argmax())
                instances.masks = [mask if row == best else None for row in range(len(instances))]
        super().process(data_samples, data_batch)
