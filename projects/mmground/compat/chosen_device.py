"""Fault: mmengine's runner has no argument for the device. It takes the best kind that it finds, such as Apple's GPU.

Remedy: change its finding while a run lasts.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """A runner that is built and run inside this block uses the device."""
    current = torch.cuda.device(device) if device.type == "cuda" and device.index is not None else nullcontext()
    with mock.patch("mmengine.device.utils.DEVICE", device.type), current:
        yield
