"""Fault: below torch 2.6, `torch.load` runs whatever a file names, and its safe mode is unfit for our checkpoints.

Remedy: hand it a pickle module that resolves a fixed list of names.
"""

import codecs
import collections
import os
import pickle
import types
import zipfile
from typing import Any

import torch

from mmground.compat import safe_globals


class _ListedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = {
            "_codecs.encode": codecs.encode,
            "builtins.set": set,
            "collections.Counter": collections.Counter,
            "collections.OrderedDict": collections.OrderedDict,
            "torch.Size": torch.Size,
            "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            **safe_globals.allowed(),
        }
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if path not in known:
            raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {path}")
        return known[path]


def is_needed() -> bool:
    """Whether torch lacks a safe loader that can be extended."""
    return not safe_globals.is_needed()


def load(path: str | os.PathLike[str]) -> Any:
    """`torch.load` onto the CPU, refusing anything but data."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise pickle.UnpicklingError("a TorchScript archive holds code")
    listed = types.SimpleNamespace(
        __name__="listed_pickle",
        Unpickler=_ListedUnpickler,
        load=lambda file, **options: _ListedUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=listed, weights_only=False)
