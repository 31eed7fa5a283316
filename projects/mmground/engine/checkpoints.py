"""Checkpoints that are small, whole, and never written over by another run."""

import os
import re
import time
import zipfile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmground.errors import GroundingError
from mmground.models.pretrained import frozen_encoders
from mmground.models.weights import unwrapped

_NUMBERED = re.compile(r"(?:epoch|iter)_(\d+)\.pth")


@HOOKS.register_module()
class TrainedWeightsHook(Hook):
    """Leave out of checkpoints the frozen, pretrained encoders that the config's `weight_keys` lets a file lack."""

    priority = "LOW"  # after a moving average has put its weights in

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        declared = tuple((runner.cfg.get("weight_keys") or {}).get("missing", ()))
        places = (f"{place}." for place in frozen_encoders(unwrapped(runner.model)))
        left_out = tuple(place for place in places if place.startswith(declared))
        state = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key: value for key, value in state.items() if not key.startswith(left_out)}


def hold(folder: str) -> FileLock:
    """Take a work folder for one training run. The system lets go of it when the process ends, however it does."""
    lock = FileLock(os.path.join(folder, ".training.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise GroundingError(f"{folder}: another run is training in this folder; choose another --work-dir") from None
    return lock


def newest_whole(folder: str) -> tuple[Path | None, list[Path]]:
    """The checkpoint to resume, and the later ones that are cut short. `last_checkpoint` may be absent or stale."""
    numbered = [
        (int(match[1]), path) for path in Path(folder).glob("*.pth") if (match := _NUMBERED.fullmatch(path.name))
    ]
    paths, record = [path for _, path in sorted(numbered, reverse=True)], Path(folder, "last_checkpoint")
    if record.is_file() and (named := record.read_text(errors="replace").strip().replace("\0", "")):
        # The record is an absolute path, and the folder may have been copied.
        last = next((path for path in (Path(folder, Path(named).name), Path(named)) if path.is_file()), None)
        if last is not None and not any(
            path.stat().st_mtime > last.stat().st_mtime
            for path in paths[: paths.index(last) if last in paths else None]
        ):
            paths = [last, *(path for path in paths if path != last)]
    whole = next((row for row, path in enumerate(paths) if zipfile.is_zipfile(path)), len(paths))
    return next(iter(paths[whole:]), None), paths[:whole]


def set_aside(folder: str, paths: list[Path]) -> Path | None:
    """Move checkpoints into a new subfolder, and return that."""
    if not paths:
        return None
    target = Path(folder, f"earlier_{time.strftime('%Y%m%d_%H%M%S')}")
    while target.exists():
        target = target.with_name(f"{target.name}_")
    target.mkdir()
    for path in paths:
        path.rename(target / path.name)
    return target
