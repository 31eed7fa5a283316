"""Keeping the cache within a size, without taking an entry from a run that still reads it.

An entry's time of change is that of its last use. A data set takes a lease before it uses any, so the entries that
are older than every live lease belong to nobody.
"""

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.logging import print_log

MAX_GB = 20


def lease(root: Path) -> Callable[[], None]:
    """Protect the entries that are used from now on, until the result is called or the process ends."""
    lock = FileLock(root / ".leases" / uuid.uuid4().hex, thread_local=False)
    with contextlib.suppress(OSError):  # a read-only cache loses nothing
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        Path(f"{lock.lock_file}.since").touch()  # trying a lock may change its own file's time
    owner = os.getpid()
    return lambda: lock.release() if os.getpid() == owner else None  # a loader's worker shares its parent's lock


def _earliest_lease(root: Path) -> float:
    times = []
    for mark in root.glob(".leases/*.since"):
        try:
            with FileLock(mark.with_suffix(""), timeout=0):
                mark.unlink()
            mark.with_suffix("").unlink()
        except Timeout:
            times.append(mark.stat().st_mtime)
        except OSError:  # another run has cleared it away, or the cache is read-only
            continue
    return min(times, default=0)


def trim(root: Path, max_gb: float) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    entries = []
    for kind in ("image", "text", "phrase"):
        for path in root.glob(f"{kind}-{'[0-9a-f]' * 16}*/{'[0-9a-f]' * 32}.safetensors"):
            with contextlib.suppress(FileNotFoundError):  # another run is trimming too
                entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    excess, in_use_since = sum(size for _, size, _ in entries) - max_gb * 1e9, _earliest_lease(root)
    for used, size, path in sorted(entries) if excess > 0 else ():
        if excess <= 0 or used >= in_use_since:
            break
        with contextlib.suppress(OSError):  # another run has removed it, or the cache is read-only
            path.unlink()
        excess -= size
    if excess > 0:
        print_log(f"{root}: the entries in use pass max_gb by {excess / 1e9:.1f} GB; a later run trims them", "current")
