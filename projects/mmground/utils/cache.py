"""What the caches on disk share: where they lie, their checksum, and eviction of the least recently used entries."""

import contextlib
import math
import os
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

from mmground.utils.files import PathLike


def cache_folder(name: str) -> Path:
    """A folder under $MMGROUND_CACHE, or else under the user's cache folder."""
    root = os.environ.get("MMGROUND_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mmground")
    return Path(root, name).expanduser().absolute()


def checksum(blocks: Iterable[bytes]) -> str:
    """The CRC-32 of some content, in eight hex digits. A damaged entry would load, and then give wrong results."""
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def mark_used(entry: PathLike) -> None:
    """An entry's modification time is that of its last use."""
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(entry)


def evict(entries: Iterable[Path], capacity: float, in_use_since: float = math.inf) -> float:
    """Remove the least recently used files or folders, until the rest fit.

    Args:
        entries: All that the cache has written, and nothing else.
        capacity: In bytes.
        in_use_since: Entries that were used from this time on are kept.

    Returns:
        The bytes by which the kept entries pass the capacity, or 0.
    """
    found = []
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # another process is evicting too
            files = entry.iterdir() if entry.is_dir() else [entry]
            found.append((entry.stat().st_mtime, sum(file.stat().st_size for file in files), entry))
    excess = sum(size for _, size, _ in found) - capacity
    for used, size, entry in sorted(found):
        if excess <= 0 or used >= in_use_since:
            break
        with contextlib.suppress(OSError):  # another process has removed it, or the cache is read-only
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        excess -= size
    return max(excess, 0)
