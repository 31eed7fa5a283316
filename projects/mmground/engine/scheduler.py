"""Learning-rate curves for each group of parameters, over optimiser steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmdet.registry import PARAM_SCHEDULERS
from mmengine.optim import OptimWrapper, _ParamScheduler

from mmground.errors import GroundingError


@dataclass(frozen=True)
class LRCurve:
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
    """A learning-rate schedule for each named group of `GroupOptimWrapperConstructor`.

    It counts optimiser steps, so gradient accumulation does not change the curves. Its only state is the number of
    iterations done: a run that is resumed with other rates or another length follows its new config.

    Args:
        default: Arguments of `LRCurve`, for every group that `groups` does not name.
        groups: Curves by the name of a group.
        by_epoch: Set it to False, and the runner passes the run's length in iterations as `end`. For `drop_epochs`
            under mmengine's own `Runner`, set `convert_to_iter_based=True` instead, and it passes `epoch_length` too.
    """

    def __init__(
        self,
        optimizer: OptimWrapper,
        end: int,
        epoch_length: int | None = None,
        default: dict[str, Any] | None = None,
        groups: dict[str, dict[str, Any]] | None = None,
        by_epoch: bool = True,
    ) -> None:
        if by_epoch:
            raise GroundingError("param_scheduler: GroupLR needs `by_epoch=False` or `convert_to_iter_based=True`")
        for name in groups or {}:
            if name not in getattr(optimizer, "group_names", ()):
                raise GroundingError(
                    f"param_scheduler.groups: {name!r} is not a key of optim_wrapper.paramwise_cfg's `lr` or "
                    "`custom_keys`; a schedule of its own needs a module with a learning rate of its own"
                )
        self.default = LRCurve(**(default or {}))
        self.curves = {name: LRCurve(**curve) for name, curve in (groups or {}).items()}
        self.epoch_length = epoch_length
        self.accumulation = getattr(optimizer, "_accumulative_counts", 1)
        self.iterations = end
        super().__init__(optimizer, "lr", by_epoch=False)

    @classmethod
    def build_iter_from_epoch(cls, *, end: int, epoch_length: int, **kwargs: Any) -> "GroupLR":
        return cls(**{**kwargs, "by_epoch": False}, end=end * epoch_length, epoch_length=epoch_length)

    def fit(self, iterations: int, epoch_length: int) -> None:
        """Stretch the curves over a run of that length."""
        self.iterations, self.epoch_length = iterations, epoch_length
        self.seek(self.last_step)

    def _get_value(self) -> list[float]:
        step, steps = self.last_step // self.accumulation, math.ceil(self.iterations / self.accumulation)
        if step and not self.epoch_length and any(c.drop_epochs for c in (self.default, *self.curves.values())):
            raise GroundingError("param_scheduler: `drop_epochs` needs `convert_to_iter_based=True` with this runner")
        epochs_done = step * self.accumulation // self.epoch_length if self.epoch_length else 0
        return [
            rate * self.curves.get(group.get("name"), self.default).factor(step, steps, epochs_done)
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
