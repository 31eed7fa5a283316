"""Surviving a forward pass that overflows in mixed precision."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from mmground.errors import GroundingError

_MOST_IN_A_ROW = 50


class OverflowHook(Hook):
    """Count the steps whose loss is not finite, which the optimiser skips, and undo them in batch norm's statistics."""

    priority = "HIGH"

    def __init__(self) -> None:
        self.skipped = self.in_a_row = 0
        self.statistics: list[Tensor] = []
        self.saved: list[Tensor] = []

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        training = (module for module in runner.model.modules() if module.training)
        norms = [module for module in training if getattr(module, "running_mean", None) is not None]
        self.statistics = [tensor for norm in norms for tensor in (norm.running_mean, norm.running_var)]
        self.saved = [tensor.clone() for tensor in self.statistics]

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if torch.as_tensor(outputs["loss"]).isfinite():
            self.in_a_row = 0
            return
        for tensor, saved in zip(self.statistics, self.saved, strict=True):
            tensor.copy_(saved)
        self.skipped, self.in_a_row = self.skipped + 1, self.in_a_row + 1
        runner.logger.warning(
            f"The loss of iteration {runner.iter + 1} is not finite, so its step is skipped ({self.skipped} so far)"
        )
        if self.in_a_row >= _MOST_IN_A_ROW:
            raise GroundingError(
                f"the loss was not finite {self.in_a_row} times in a row; lower the rate, or train without --amp"
            )
