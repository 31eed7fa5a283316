"""A subject in its own process, so that its memory and its allocator are its own."""

import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmground.errors import GroundingError

_SLOW_IMPORTS = [f"{__package__}.subjects", f"{__package__}.peers"]
_subject: list[Any] = []  # in a worker


def _start(kind: str, *arguments: Any) -> None:
    os.dup2(2, 1)  # mmengine logs to standard output, which is kept for the results
    _subject.append(pkgutil.resolve_name(f"{__package__}.{kind}")(*arguments))


def _ask(method: str) -> Any:
    return _subject.clear() if method == "end" else getattr(_subject[0], method)()  # ending stops a loader's workers


class Worker:
    """The caller's handle on a subject."""

    def __init__(self, kind: str, pool: ProcessPoolExecutor) -> None:
        self.kind, self.pool = kind, pool
        self.round, self.facts = partial(self.call, _ask, "round"), partial(self.call, _ask, "all_facts")

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            return self.pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise GroundingError(f"the process for {self.kind} was killed, perhaps for lack of memory") from None


@contextmanager
def worker(kind: str, *arguments: Any) -> Iterator[Worker]:
    """Build a "module:Class" of this package. Where it can, it shares the slow imports with other workers."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":
        context.set_forkserver_preload(_SLOW_IMPORTS)
    with ProcessPoolExecutor(1, context) as pool:
        handle = Worker(kind, pool)
        handle.call(_start, kind, *arguments)
        yield handle
        handle.call(_ask, "end")
