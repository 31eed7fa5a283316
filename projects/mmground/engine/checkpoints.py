"""Hooks for checkpoints: without the frozen encoders, and from inside an epoch."""

import re
from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from mmground.engine.train_loop import ResumableTrainLoop
from mmground.errors import GroundingError
from mmground.models.pretrained import frozen_encoders
from mmground.models.weights import unwrapped

_INSIDE_EPOCH = re.compile(r"epoch_\d+_plus_\d+\.pth")


@HOOKS.register_module()
class TrainedWeightsHook(Hook):
    """Leave frozen, pretrained encoders out of checkpoints, where the config's `weight_keys` allows that."""

    priority = "LOW"  # after a moving average has put its weights in

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        declared = tuple((runner.cfg.get("weight_keys") or {}).get("missing", ()))
        places = (f"{place}." for place in frozen_encoders(unwrapped(runner.model)))
        left_out = tuple(place for place in places if place.startswith(declared))
        state = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key: value for key, value in state.items() if not key.startswith(left_out)}


@HOOKS.register_module()
class StepCheckpointHook(Hook):
    """Keep the latest checkpoint from inside an epoch, for `--resume`.

    `epoch_2_plus_4000.pth` holds two epochs and 4,000 iterations of the third. It is deleted once a later checkpoint is
    written. The hook does nothing in a run whose `CheckpointHook` is absent or counts iterations itself.

    Args:
        interval: In iterations. With gradient accumulation, the hook waits for the next optimiser step.
    """

    priority = "LOWEST"  # after the schedulers, and after the epoch's own checkpoint

    def __init__(self, interval: int = 2000) -> None:
        if interval < 1:
            raise GroundingError(f"StepCheckpointHook: interval is at least 1, not {interval}")
        self.interval = interval
        self._folder: str | None = None
        self._is_due = False

    def before_train(self, runner: Runner) -> None:
        folders = [str(hook.out_dir) for hook in runner.hooks if isinstance(hook, CheckpointHook) and hook.by_epoch]
        if folders and isinstance(runner.train_loop, ResumableTrainLoop):
            self._folder = runner.work_dir if "://" in folders[0] else folders[0]

    @master_only
    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        done = batch_idx + 1
        self._is_due = (self._is_due or done % self.interval == 0) and done < len(runner.train_dataloader)
        if self._folder and self._is_due and runner.optim_wrapper.should_update():
            self._is_due, path = False, Path(self._folder, f"epoch_{runner.epoch}_plus_{done}.pth")
            runner.logger.info(f"Saving {path.name}")
            runner.save_checkpoint(self._folder, path.name, by_epoch=False)
            Path(runner.work_dir, "last_checkpoint").write_text(str(path))
            self._delete_superseded(runner)

    @master_only
    def after_train_epoch(self, runner: Runner) -> None:
        self._delete_superseded(runner)

    def _delete_superseded(self, runner: Runner) -> None:
        if self._folder and (record := Path(runner.work_dir, "last_checkpoint")).is_file():
            for path in list(Path(self._folder).iterdir()):
                if _INSIDE_EPOCH.fullmatch(path.name) and path.name != Path(record.read_text()).name:
                    path.unlink()
