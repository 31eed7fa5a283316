"""Fault: from torch 2.6 on, `torch.load` refuses mmengine's checkpoints, which hold its logs as objects.

Remedy: tell the safe loader about those few classes, and leave it on.
"""

import argparse
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.utils import digit_version

_STATISTICS = ("current", "max", "mean", "min")


def _statistic(owner: object, name: str) -> Callable[..., Any]:
    """Stands for `getattr`, through which pickle names a `HistoryBuffer`'s methods. It serves those alone."""
    if owner is not HistoryBuffer or name not in _STATISTICS:
        raise ValueError(f"a checkpoint may not look up the attribute {name!r}")
    return getattr(HistoryBuffer, name)


def allowed() -> dict[str, Any]:
    """What a checkpoint may name beyond tensors and containers."""
    names: dict[str, Any] = {
        "argparse.Namespace": argparse.Namespace,  # the `args` that many training scripts save, with their paths
        "pathlib.PosixPath": pathlib.PurePosixPath,
        "builtins.getattr": _statistic,
        "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
        "numpy.dtype": np.dtype,
        "numpy.ndarray": np.ndarray,
    }
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # as NumPy 1 and 2 write them
        names[f"{module}._reconstruct"] = np.empty(0).__reduce__()[0]
        names[f"{module}.scalar"] = np.float64(0).__reduce__()[0]
    for code in "?bBhHiIlLqQefdSU":
        kind = type(np.dtype(code))
        names[f"{kind.__module__}.{kind.__name__}"] = kind
    return names


def is_needed() -> bool:
    """Whether `torch.load` is safe by default."""
    return digit_version(torch.__version__)[:2] >= (2, 6)


def install() -> None:
    """Extend the safe loader's list."""
    if is_needed():
        torch.serialization.add_safe_globals([(value, name) for name, value in allowed().items()])
