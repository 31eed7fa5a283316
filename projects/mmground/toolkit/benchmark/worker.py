"""A case in its own process, which keeps its memory and allocator apart from the other cases."""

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

_SLOW_IMPORTS = [f"{__package__}.cases", f"{__package__}.baselines"]
_case: list[Any] = []  # in a worker


def _start(kind: str, *arguments: Any) -> None:
    os.dup2(2, 1)  # mmengine logs to standard output, which is kept for the results
    _case.append(pkgutil.resolve_name(f"{__package__}.{kind}")(*arguments))


def _call_case(method: str) -> Any:
    return _case.clear() if method == "end" else getattr(_case[0], method)()  # ending stops a loader's workers


class Worker:
    """The caller's handle on a case."""

    def __init__(self, kind: str, pool: ProcessPoolExecutor) -> None:
        self.kind, self.pool = kind, pool
        self.round, self.facts = partial(self.call, _call_case, "round"), partial(self.call, _call_case, "all_facts")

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
        handle.call(_call_case, "end")
