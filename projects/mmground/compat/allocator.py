"""Fault: glibc returns each large block to the kernel, so a CPU run faults in its activations anew at every step.

Remedy: have it serve large blocks from the heap and keep them there.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import re

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_KEPT_BYTES = 1 << 30
_LARGE_KILOBYTES = 1 << 15
_FILE_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) r[w-]-p \S+ \S+ \d+ +/.*?^Rss: +(\d+).*?^Anonymous: +(\d+).*?^Swap: +(\d+)",
    re.MULTILINE | re.DOTALL,
)
is_tuned = False


def is_needed() -> bool:
    """Whether the allocator is glibc's, and the user has not tuned it."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    return platform.libc_ver()[0] == "glibc" and not tuned


def keep_large_blocks() -> bool:
    """Tune the allocator of this process, and say whether it took the settings."""
    global is_tuned
    if is_needed():
        mallopt = ctypes.CDLL(None).mallopt
        is_tuned = bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES))
    return is_tuned


def release_unused_memory() -> None:
    """After work that will not come again, give back the tuned heap's free blocks, and the pages of mapped weights.

    Only a mapping without a changed page is let go, so whatever is read again comes back from its file.
    """
    if not is_tuned:
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    with contextlib.suppress(OSError), open("/proc/self/smaps", errors="replace") as file:
        for start, end, resident, *changed in _FILE_MAPPING.findall(file.read()):
            if int(resident) >= _LARGE_KILOBYTES and changed == ["0", "0"]:
                size = ctypes.c_size_t(int(end, 16) - int(start, 16))
                libc.madvise(ctypes.c_void_p(int(start, 16)), size, mmap.MADV_DONTNEED)
