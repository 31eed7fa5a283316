"""An exponential moving average of the weights that train."""

from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn

from mmground.errors import GroundingError
from mmground.models.weights import unwrapped


def trained_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of the trainable parameters, and of the statistics of each batch norm that is not frozen."""
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, module in model.named_modules():
        if getattr(module, "running_mean", None) is not None and all(p.requires_grad for p in module.parameters()):
            tensors.update({f"{name}.{key}": getattr(module, key) for key in ("running_mean", "running_var")})
    return tensors


@HOOKS.register_module()
class StepEMAHook(Hook):
    """A moving average of the weights over optimiser steps, which is what gets validated and saved.

    Frozen encoders are neither copied nor averaged. A checkpoint's `state_dict` holds the average, so testing and
    inference need no hook; its `ema` entry holds the raw weights for a resume.

    Args:
        decay: The weight of the old average in an update.
        ramp: Cap the decay of update n at (1 + n) / (10 + n), so that a short run forgets its first weights.
    """

    priority = "ABOVE_NORMAL"  # other hooks of a validation see the average

    def __init__(self, decay: float = 0.9998, ramp: bool = True) -> None:
        if not 0 <= decay < 1:
            raise GroundingError(f"StepEMAHook: decay must lie in [0, 1), not {decay}")
        self.decay = decay
        self.ramp = ramp
        self.updates = 0
        self._live: dict[str, Tensor] = {}
        self._average: dict[str, Tensor] = {}
        self._resumed: dict[str, Any] | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._resumed = checkpoint.get("ema")

    def before_train(self, runner: Runner) -> None:
        self._live = trained_tensors(unwrapped(runner.model))
        self._average = {name: tensor.clone() for name, tensor in self._live.items()}
        if self._resumed is not None and runner.iter > 0:  # a run from `load_from` starts at the average
            self.updates = self._resumed["updates"]
            for name in self._live.keys() & self._resumed["raw"].keys():
                self._live[name].copy_(self._resumed["raw"][name])
        self._resumed = None

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.optim_wrapper.should_update():
            decay = min(self.decay, (1 + self.updates) / (10 + self.updates)) if self.ramp else self.decay
            torch._foreach_lerp_(list(self._average.values()), list(self._live.values()), 1 - decay)
            self.updates += 1

    def before_val_epoch(self, runner: Runner) -> None:
        self._swap()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        self._swap()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._average:
            state = checkpoint["state_dict"]
            checkpoint["ema"] = {"updates": self.updates, "raw": {name: state[name] for name in self._average}}
            # A module that is registered twice has its tensors under two keys.
            by_address = {self._live[name].data_ptr(): mean.cpu() for name, mean in self._average.items()}
            for name, tensor in unwrapped(runner.model).state_dict().items():
                state[name] = by_address.get(tensor.data_ptr(), state[name])

    def after_train(self, runner: Runner) -> None:
        """Leave the average in the model, as in the checkpoints."""
        self._swap()
        self._live, self._average = {}, {}

    def _swap(self) -> None:
        for name, tensor in self._live.items():
            held = tensor.clone()
            tensor.copy_(self._average[name])
            self._average[name] = held
