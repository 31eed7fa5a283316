"""What a GPU refuses, and which operations make the host wait for it."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
_NOT_THE_CALLER = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


@dataclass
class Card:
    """The GPU that is simulated, and what it has seen. Tests change `card` as they go."""

    capability: tuple[int, int] = (8, 0)  # an A100; a V100 has (7, 0) and a T4 (7, 5)
    has_float64: bool = True  # Apple's GPUs have none
    blocking_uploads: Counter = field(default_factory=Counter)  # by the line that asked for them
    dtypes: set = field(default_factory=set)  # of the matrix products and convolutions
    pinned: int = 0  # tensors


card = Card()


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def check_call(func, args, kwargs):
    """Raise as CUDA would for an operation that involves the device, and count its uploads."""
    kind, tensors = func.overloadpacket, tensors_in(args, kwargs)
    if kind in COPIES:
        source = args[1] if kind is aten.copy_ else args[0]
        is_async = kwargs.get("non_blocking") or (kind is aten.copy_ and args[2:] == (True,))
        if source.is_cpu and source.numel() and not is_async:
            _count_upload()
        return
    if kind in INDEXING and args[0].is_cuda:  # torch copies indices over, but never back
        for index in tensors_in(args[1]):
            if index.is_cpu:
                _count_upload()
        tensors = tensors_in(args[0], args[2:], kwargs)
    writes_to_host = func._schema.is_mutable and "out" not in kwargs and tensors and tensors[0].is_cpu
    has_host_array = any(tensor.is_cpu and tensor.dim() for tensor in tensors)  # a scalar may stay on the host
    if any(tensor.is_cuda for tensor in tensors) and (has_host_array or writes_to_host):
        raise RuntimeError(f"{func}: expected all tensors to be on the same device, but found cuda:0 and cpu")
    if kind in PRODUCTS:
        if not tensors[0].is_floating_point():
            raise RuntimeError(f"{func}: CUDA has no kernel for {tensors[0].dtype}")
        card.dtypes.add(str(tensors[0].dtype))
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func}: expected a generator on cuda, but found one on the cpu")


def check_result(tensor):
    if tensor.dtype == torch.float64 and not card.has_float64:
        raise TypeError("this GPU has no float64")


def _count_upload():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    card.blocking_uploads[f"{'/'.join(Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno}"] += 1
