"""A subject in its own process, so that its memory and its allocator are its own."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

from mmground.errors import GroundingError

_SUBJECTS = "mmground.benchmark.subjects"
_subject: Any = None  # in a worker


def _start(kind: str, *arguments: Any) -> None:
    global _subject
    os.dup2(2, 1)  # mmengine logs to standard output, which is kept for the results
    _subject = getattr(importlib.import_module(_SUBJECTS), kind)(*arguments)


def _round() -> dict[str, float]:
    return _subject.round()


def _facts() -> dict[str, Any]:
    import torch

    facts = {**_subject.facts(), "hardware": _subject.hardware(), "peak_memory_mb": _peak_memory()}
    if _subject.device.type == "cuda":
        facts["peak_gpu_memory_mb"] = torch.cuda.max_memory_allocated(_subject.device) / 1e6
    return facts


def _end() -> None:
    global _subject
    _subject = None  # which stops a data loader's own workers


def _peak_memory() -> float | None:
    """The most that this process has had resident, in MB."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


class Worker:
    """The caller's handle on a subject."""

    def __init__(self, kind: str, pool: ProcessPoolExecutor) -> None:
        self.kind = kind
        self.pool = pool

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            return self.pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise GroundingError(f"the process for {self.kind} was killed, perhaps for lack of memory") from None

    def round(self) -> dict[str, float]:
        return self.call(_round)

    def facts(self) -> dict[str, Any]:
        return self.call(_facts)


@contextmanager
def worker(kind: str, *arguments: Any) -> Iterator[Worker]:
    """Build the class of that name from `subjects`. Where it can, it shares the slow imports with other workers."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":
        context.set_forkserver_preload([_SUBJECTS])
    with ProcessPoolExecutor(1, context) as pool:
        handle = Worker(kind, pool)
        handle.call(_start, kind, *arguments)
        yield handle
        handle.call(_end)
