"""Ending a script on bad input with one message, in place of a traceback."""

import os
import sys
from types import TracebackType

from mmground.errors import GroundingError


class _OneMessage:
    def __init__(self) -> None:
        self.previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, GroundingError) or hasattr(sys, "ps1") or os.environ.get("MMGROUND_TRACEBACK"):
            self.previous(kind, error, trace)
            return
        # A data loader's worker sends its whole traceback as the message.
        message = str(error).rpartition(f"{GroundingError.__module__}.{GroundingError.__name__}: ")[2]
        print(f"mmground: {message.strip()}", file=sys.stderr, flush=True)
        raise SystemExit(2)


def report_errors_briefly() -> None:
    """From now on an uncaught `GroundingError` prints its message and exits with 2.

    Callers can still catch it, and setting MMGROUND_TRACEBACK=1 keeps the traceback.
    """
    if not isinstance(sys.excepthook, _OneMessage):
        sys.excepthook = _OneMessage()
