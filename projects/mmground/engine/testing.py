"""A test loop that encodes each image and each text once."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.model import BaseModel, is_model_wrapper
from mmengine.runner import TestLoop, autocast
from torch import Tensor

from mmground.apis.caches import RememberedTexts
from mmground.fast import build_stages
from mmground.models import GroundingDetector, Stages

_TEXT_BYTES = 32 * 2**20
_RECENT_IMAGES = 8


class RecentImages(RememberedTexts):
    """Also keeps the last image of each recent call, since an image's captions may go on in the next batch."""

    def __init__(self, stages: Stages, capacity: int) -> None:
        super().__init__(stages, capacity)
        self.recent: deque[tuple[Tensor, tuple[Tensor, ...]]] = deque(maxlen=_RECENT_IMAGES)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        known = next((maps for pixels, maps in reversed(self.recent) if torch.equal(pixels, batch_inputs[0])), None)
        if known is None:
            maps = self.stages.extract_feat(batch_inputs)
        elif len(batch_inputs) == 1:
            maps = known
        else:
            others = self.stages.extract_feat(batch_inputs[1:])
            maps = tuple(torch.cat(levels) for levels in zip(known, others, strict=True))
        self.recent.append((batch_inputs[-1].clone(), tuple(level[-1:].clone() for level in maps)))
        return maps


@LOOPS.register_module()
class GroundingTestLoop(TestLoop):
    """mmengine's `TestLoop` over a folded copy of the model, with bounded caches of recent images and texts.

    The copy is made at a run's first batch, after hooks such as EMA have swapped the weights, and ends with the run.
    Any other model, and one with a `predict` or a `test_step` of its own, runs as under `TestLoop`.
    """

    _stages: Stages | None = None

    def run(self) -> dict[str, Any]:
        try:
            return super().run()
        finally:
            self._stages = None

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Sequence[dict[str, Any]]) -> None:
        model = self.runner.model.module if is_model_wrapper(self.runner.model) else self.runner.model
        if not _takes_stages(model):
            super().run_iter(idx, data_batch)
            return
        self.runner.call_hook("before_test_iter", batch_idx=idx, data_batch=data_batch)
        if self._stages is None:
            self._stages = RecentImages(build_stages(model), _TEXT_BYTES)
        with autocast(enabled=self.fp16):
            batch = model.data_preprocessor(data_batch, False)
            outputs = model.predict(batch["inputs"], batch["data_samples"], stages=self._stages)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook("after_test_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)


def _takes_stages(model: Any) -> bool:
    kind = type(model)
    return getattr(kind, "predict", None) is GroundingDetector.predict and kind.test_step is BaseModel.test_step
