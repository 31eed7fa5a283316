"""While it writes a checkpoint, mmengine catches Ctrl-C: it then trains on, or blames the config's syntax."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held() -> Iterator[None]:
    """Put off a first Ctrl-C until the block ends. A program's own handler is left as it is."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, usual) is usual:  # only a Ctrl-C puts it back earlier
            raise KeyboardInterrupt
