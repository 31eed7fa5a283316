"""A test loop that encodes each image and each text once."""

from typing import Any

import torch
from mmdet.registry import LOOPS
from mmengine.model import BaseModel
from mmengine.runner import TestLoop, autocast

from mmground.models.weights import unwrapped
from mmground.utils.images import pixel_digest


@LOOPS.register_module()
class GroundingTestLoop(TestLoop):
    """mmengine's `TestLoop` with caches, over a copy of the model with fused convolutions and batch norms.

    The copy is made at a run's first batch, after hooks such as EMA have swapped the weights, and ends with the run.
    Any other model, and one with a `predict` or a `test_step` of its own, runs as under `TestLoop`.
    """

    _predictor: Any = None

    def run(self) -> dict[str, Any]:
        if settings := [key for key in ("tile", "nms_thresholds") if self.runner.cfg.get(key)]:
            self.runner.logger.warning(
                f"These scores are of the network alone, without the model's {' and '.join(settings)}; "
                "`mmground eval DATA --model M` scores it as it predicts"
            )
        try:
            return super().run()
        finally:
            self._predictor = None

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        from mmground.engine.conv_bn_fusion import fused_stages  # training needs neither
        from mmground.engine.inference_cache import Predictor, PreparedImage, takes_stages

        model = unwrapped(self.runner.model)
        is_usual = takes_stages(model) and type(model).test_step is BaseModel.test_step
        if not is_usual or "stored_features" in data_batch["data_samples"][0]:
            super().run_iter(idx, data_batch)
            return
        self.runner.call_hook("before_test_iter", batch_idx=idx, data_batch=data_batch)
        self._predictor = self._predictor or Predictor(model, fused_stages(model))
        keys = [pixel_digest(pixels.cpu().numpy()) for pixels in data_batch["inputs"]]
        with autocast(enabled=self.fp16):
            batch = model.data_preprocessor(data_batch, False)
            samples = batch["data_samples"]
            images = {
                key: PreparedImage(pixels[None, :, : sample.img_shape[0], : sample.img_shape[1]], {})
                for key, pixels, sample in zip(keys, batch["inputs"], samples, strict=True)
            }
            encoded = self._predictor.encode(keys, lambda new: [images[key] for key in new])
            outputs = self._predictor.predict(encoded, samples)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        self.runner.call_hook("after_test_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
