"""The one exception that stands for a user's mistake, and how a script ends on it."""

import errno
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import TracebackType

NO_CANDIDATES = "this model cannot choose among given boxes; resc-open can, unless it is exported"


class GroundingError(ValueError):
    """Bad input. The message names the file, the record and the cause; commands exit with 2."""


class ImageError(GroundingError):
    """One image cannot be used. A run over many images can pass over it, and go on with the others."""


def _one_message(previous: Callable[..., object], kind: type, error: BaseException, trace: TracebackType) -> None:
    message = None
    if is_interruption(error):
        message = "interrupted; a training run goes on from its last checkpoint with --resume"
    elif isinstance(error, GroundingError):  # a data loader's worker sends its whole traceback as the message
        message = str(error).rpartition(f"{GroundingError.__module__}.{GroundingError.__name__}: ")[2]
    elif is_out_of_memory(error):
        message = "out of memory; lower the batch size, the image size or the number of workers"
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        message = str(error)
    if message is None or hasattr(sys, "ps1") or os.environ.get("MMGROUND_TRACEBACK"):
        previous(kind, error, trace)
        return
    print(f"mmground: {message.strip()}", file=sys.stderr, flush=True)
    raise SystemExit(130 if is_interruption(error) else 2)


def report_errors_briefly() -> None:
    """From now on an uncaught `GroundingError` prints its message and exits with 2, as do a full disk and memory.

    Callers can still catch it, and setting MMGROUND_TRACEBACK=1 keeps the traceback.
    """
    if getattr(sys.excepthook, "func", None) is not _one_message:
        sys.excepthook = partial(_one_message, sys.excepthook)


def require_extra(purpose: str, extra: str, *packages: str) -> None:
    """Refuse unless these packages, whose modules have their names, are installed."""
    if missing := " ".join(name for name in packages if importlib.util.find_spec(name) is None):
        raise GroundingError(f"{purpose} needs the `{extra}` extra: pip install {missing}")


class GroundingWarning(UserWarning):
    """Input that gets a result, but perhaps not the one that was meant."""


def warn(message: str) -> None:
    warnings.warn(message, GroundingWarning, stacklevel=3)


def counted(count: int, singular: str, plural: str | None = None) -> str:
    """A count for a message: "1 box", "1,200 boxes". Give `plural` where it is irregular or has a verb."""
    plural = plural or singular + ("es" if singular.endswith(("s", "x", "tch")) else "s")
    return f"{count:,} {singular if count == 1 else plural}"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand in a message of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def is_interruption(error: BaseException | None) -> bool:
    """Whether it is Ctrl-C, or an error that a library raised in its place."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or is_interruption(error.__context__))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, NumPy, OpenCV or torch, on any device, could not get the memory that it asked for."""
    signs = ("can't allocate memory", "out of memory", "insufficient memory", "bad_alloc", "failed to allocate")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
