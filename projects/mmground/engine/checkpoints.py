"""Checkpoints that are small, whole, and never written over by another run."""

import itertools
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


def numbered(folder: str) -> list[Path]:
    """A folder's epoch_N.pth and iter_N.pth files, the last first."""
    matches = filter(None, map(_NUMBERED.fullmatch, os.listdir(folder)))
    return [Path(folder, match[0]) for match in sorted(matches, key=lambda match: -int(match[1]))]


def newest_whole(folder: str) -> Path | None:
    """The checkpoint to resume. `last_checkpoint` may be absent or stale, and the last file may be cut short."""
    paths, record = numbered(folder), Path(folder, "last_checkpoint")
    named = Path(record.read_text(errors="replace").strip().replace("\0", "") if record.is_file() else "")
    if Path(folder, named.name) not in paths:  # it lies elsewhere, or has a name of its own
        paths = [Path(folder, named.name), named, *paths]
    return next((path for path in paths if zipfile.is_zipfile(path)), None)


def in_the_way(folder: str, resumed: Path | None) -> list[Path]:
    """What a run would write over: the checkpoints after the one that it resumes, or else all."""
    paths = numbered(folder)
    if resumed is not None and resumed.parent.resolve() == Path(folder).resolve():
        return (
            list(itertools.takewhile(lambda path: path.name != resumed.name, paths))
            if Path(folder, resumed.name) in paths
            else []
        )
    return [*paths, *Path(folder).glob("best_*.pth"), *(Path(folder).glob("last_checkpoint") if paths else ())]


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
