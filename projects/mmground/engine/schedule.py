"""Learning-rate curves for each group of parameters, over optimiser steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmdet.registry import PARAM_SCHEDULERS
from mmengine.optim import OptimWrapper, _ParamScheduler

from mmground.errors import GroundingError


@dataclass(frozen=True)
class Curve:
    """The factor on a group's learning rate.

    Args:
        warmup: The fraction of the run over which it rises linearly from 0.
        decay_start: The fraction of the run after which it falls linearly, to reach 0 at the end.
        drop_epochs: After each of these epochs it is multiplied by `gamma`.
    """

    warmup: float = 0.0
    decay_start: float = 1.0
    drop_epochs: Sequence[int] = ()
    gamma: float = 0.1

    def __post_init__(self) -> None:
        if not (0 <= self.warmup <= 1 and 0 <= self.decay_start <= 1):
            raise GroundingError(f"param_scheduler: `warmup` and `decay_start` are fractions of the run: {self}")
        if isinstance(self.drop_epochs, int):  # as `--cfg-options ...drop_epochs=3` gives it
            object.__setattr__(self, "drop_epochs", (self.drop_epochs,))

    def factor(self, step: int, steps: int, epochs_done: int) -> float:
        """The factor of optimiser step number `step`, from 0, in a run of `steps`."""
        warmup, decay = round(self.warmup * steps), steps - round(self.decay_start * steps)
        rise = step / warmup if warmup else 1.0
        fall = (steps - step) / decay if decay else 1.0
        return max(0.0, min(1.0, rise, fall)) * self.gamma ** sum(epochs_done >= drop for drop in self.drop_epochs)


@PARAM_SCHEDULERS.register_module()
class GroupLR(_ParamScheduler):
    """One `Curve` for each named group of `GroupOptimWrapperConstructor`.

    It counts optimiser steps, so gradient accumulation does not change the curves. Its only state is the number of
    iterations done: a run that is resumed with other rates or another length follows its new config.

    Args:
        default: The curve of every group that `groups` does not name.
        groups: Curves by the name of a group.
        by_epoch: Must be False, which makes the runner pass the run's length in iterations as `end`.
        end, epoch_length: In iterations; the runner gives both.
    """

    def __init__(
        self,
        optimizer: OptimWrapper,
        end: int,
        epoch_length: int,
        default: dict[str, Any] | None = None,
        groups: dict[str, dict[str, Any]] | None = None,
        by_epoch: bool = True,
    ) -> None:
        if by_epoch:
            raise GroundingError("param_scheduler: GroupLR needs `by_epoch=False`")
        if groups and not any("name" in group for group in optimizer.param_groups):
            raise GroundingError("param_scheduler: `groups` needs the constructor GroupOptimWrapperConstructor")
        self.default = Curve(**(default or {}))
        self.curves = {name: Curve(**curve) for name, curve in (groups or {}).items()}
        self.epoch_length = epoch_length
        self.accumulation = getattr(optimizer, "_accumulative_counts", 1)
        self.steps = math.ceil(end / self.accumulation)
        super().__init__(optimizer, "lr", end=end + 1, by_epoch=False)

    def _get_value(self) -> list[float]:
        step = self.last_step // self.accumulation
        epochs_done = step * self.accumulation // self.epoch_length
        return [
            rate * self.curves.get(group.get("name"), self.default).factor(step, self.steps, epochs_done)
            for rate, group in zip(self.base_values, self.optimizer.param_groups, strict=True)
        ]

    def seek(self, iterations: int) -> None:
        """Set the rates to those that follow so many iterations."""
        self.last_step = self._global_step = iterations
        self._last_value = self._get_value()
        for group, rate in zip(self.optimizer.param_groups, self._last_value, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"last_step": self.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seek(state_dict["last_step"])
