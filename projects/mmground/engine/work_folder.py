"""The folders that a training run owns, and which of the checkpoints there are its own.

mmengine's `CheckpointHook` writes over any file of the same name, and deletes whatever a resumed checkpoint names.
So before the first step, other runs' checkpoints move out of its way, and it is told only of files in its own folder.
"""

import os
import re
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from mmengine.hooks import CheckpointHook, Hook

from mmground.errors import GroundingError
from mmground.utils.files import atomic_path

_USUAL_NAMES = {r"epoch_(\d+)(?:_plus_(\d+))?\.pth": True, r"iter_(\d+)\.pth": False}  # True where it counts epochs


class Saved(NamedTuple):
    """A checkpoint, with the numbers in its name: epochs and further iterations, iterations alone, or none."""

    path: Path
    numbers: tuple[int, ...]
    by_epoch: bool
    is_best: bool

    def is_after(self, iteration: int, epoch_length: int) -> bool:
        """Whether a run that goes on from this iteration may reach its name."""
        return not self.numbers or self.numbers > (divmod(iteration, epoch_length) if self.by_epoch else (iteration,))


def hold(folder: Path) -> FileLock:
    """Take a folder for one training run. The system lets go of it when the process ends, however it does."""
    lock = FileLock(folder / ".training.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise GroundingError(f"{folder}: another run is training in this folder; choose another --work-dir") from None
    return lock


class WorkFolder:
    """A run's `work_dir`, together with the folder that a `CheckpointHook` makes for it under an `out_dir`."""

    def __init__(self, work_dir: str, hooks: Iterable[Hook]) -> None:
        self.root = Path(work_dir)
        self.record = self.root / "last_checkpoint"
        self.folders, self.names = {self.root.resolve()}, dict(_USUAL_NAMES)
        for hook in (hook for hook in hooks if isinstance(hook, CheckpointHook)):
            if os.path.dirname(hook.filename_tmpl):
                raise GroundingError(
                    f"filename_tmpl is a file's name, not {hook.filename_tmpl!r}; out_dir sets a folder"
                )
            self.names[r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", hook.filename_tmpl)))] = hook.by_epoch
            if hook.out_dir not in (None, work_dir) and "://" not in str(hook.out_dir):
                self.folders.add(Path(hook.out_dir, self.root.name).resolve())

    def claim(self, stack: ExitStack) -> None:
        """Hold the folders until `stack` closes. One under an `out_dir` serves one work folder, while that exists."""
        for folder in sorted(self.folders):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(hold(folder).release)
            if not folder.samefile(self.root):
                mark = folder / ".work_dir"
                owner = Path(os.fsdecode(mark.read_bytes())) if mark.is_file() else self.root
                if owner.is_dir() and not owner.samefile(self.root):
                    raise GroundingError(
                        f"{folder}: this holds the checkpoints of {owner}; choose another out_dir, or another name "
                        "for the work folder"
                    )
                _write_path(mark, self.root)

    def saved(self) -> Iterator[Saved]:
        """The files that have a name which this run may give."""
        for path in (path for folder in self.folders for path in folder.glob("*")):
            for pattern, by_epoch in self.names.items():
                if match := re.fullmatch(f"(best_.+_)?{pattern}", path.name):
                    yield Saved(path, tuple(map(int, filter(None, match.groups()[1:]))), by_epoch, bool(match[1]))
                    break

    def newest_whole(self) -> Path | None:
        """The checkpoint to resume. `last_checkpoint` may be absent or stale, and the last file may be cut short."""
        ranked = sorted(self.saved(), key=lambda saved: saved.numbers, reverse=True)
        paths = [saved.path for saved in ranked if not saved.is_best]
        if self.record.is_file():
            named = Path(self.record.read_text(errors="replace").strip().replace("\0", ""))
            paths += [self.root / named.name, named]
        return next(filter(zipfile.is_zipfile, paths), None)

    def make_room(self, resumed: Path | None, iteration: int, epoch_length: int) -> list[Path]:
        """Move aside the checkpoints after the `resumed` one, or all if it is none of them. Return where they went."""
        resumed = resumed and resumed.parent.resolve() / resumed.name
        found = list(self.saved())
        if goes_on := any(saved.path == resumed for saved in found):
            found = [saved for saved in found if saved.path != resumed and saved.is_after(iteration, epoch_length)]
        name = f"earlier_{time.strftime('%Y%m%d_%H%M%S')}"
        while any((folder / name).exists() for folder in self.folders):
            name += "_"
        for saved in found:
            (saved.path.parent / name).mkdir(exist_ok=True)
            saved.path.rename(saved.path.parent / name / saved.path.name)
        self.record.unlink(missing_ok=True)  # mmengine writes it in place, which would follow a link
        if resumed and goes_on:
            _write_path(self.record, resumed)
        return sorted({saved.path.parent / name for saved in found})

    def adopt(self, runtime_info: dict[str, Any]) -> None:
        """Keep the files that a resumed checkpoint names within these folders. A best that is not here is forgotten."""
        bests = {saved.path.name: saved.path for saved in self.saved() if saved.is_best and saved.path.is_file()}
        for key in [key for key in runtime_info if key.startswith("best_ckpt")]:
            if path := bests.get(re.split(r"[/\\]", str(runtime_info.pop(key)))[-1]):
                runtime_info[key] = str(path)
            else:
                runtime_info.pop(key.replace("best_ckpt", "best_score", 1), None)
        runtime_info["keep_ckpt_ids"] = [step for step in runtime_info.get("keep_ckpt_ids", ()) if type(step) is int]


def _write_path(file: Path, path: Path) -> None:
    with atomic_path(file) as temporary:
        temporary.write_bytes(os.fsencode(path))
