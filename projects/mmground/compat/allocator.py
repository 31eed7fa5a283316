"""Fault: glibc returns each large block to the kernel, so a CPU run faults in its activations anew at every step.

Remedy: have it serve large blocks from the heap and keep them there.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_KEPT_BYTES = 1 << 30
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


def release_free_blocks() -> None:
    """Give back what the tuned allocator keeps, after work that will not come again."""
    if is_tuned:
        ctypes.CDLL(None).malloc_trim(0)
