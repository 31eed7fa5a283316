"""An export of the default model in the cache, which predicts for one image sooner than PyTorch is imported."""

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from mmground.compat import allocator
from mmground.errors import GroundingError, warn
from mmground.toolkit.cli.model_options import rules_out_export
from mmground.toolkit.deploy import missing_onnx
from mmground.utils.cache import cache_folder, checksum, evict, mark_used
from mmground.utils.catalog import DEFAULT_MODEL, bundled_file
from mmground.utils.files import atomic_path, file_blocks, file_digest

_IDENTITY = "identity.txt"  # the model's own, so that its pictures keep their names
_CHECKSUM = ".checksum"  # of the other files; it is written last
_CAPACITY = 2**30  # beside a new export; this holds one more, for another install that shares the cache
_PACKAGES = ("mmground", "dq_detr", "open_vocab")
_EXPORT_FOLDER = "[0-9a-f]" * 32


def suits(args: argparse.Namespace) -> bool:
    """Whether the arguments name the default model as it is, and PyTorch has still to be imported."""
    is_default = args.model == DEFAULT_MODEL and not (args.device or args.fast or rules_out_export(args))
    return is_default and not missing_onnx() and "torch" not in sys.modules


@cache
def _folder() -> Path:
    """Named by a hash of the model's files and of all code that computes its predictions."""
    root = bundled_file("").parents[1]
    sources = [path for package in _PACKAGES for path in (root / package).rglob("*.py") if ".mim" not in path.parts]
    files = sorted([*sources, *filter(Path.is_file, bundled_file(DEFAULT_MODEL).iterdir())])
    return cache_folder("start") / file_digest(*files)[:32]


def _checksum() -> str:
    return checksum(file_blocks(*sorted(_folder().glob("[!.]*")), size=2**23))  # few waits for Python's lock


def load(fallback: Callable[[], Any] | None = None) -> Any:
    """The export's inferencer, with that `fallback`, or None. A damaged export is removed, so that it is made anew."""
    if not os.path.isfile(_folder() / _CHECKSUM):
        return None
    allocator.keep_large_blocks()
    try:
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(_checksum)  # while ONNX Runtime is imported and reads the model
            from mmground.toolkit.inference.exported import ExportedInferencer

            inferencer = ExportedInferencer(_folder(), trust=True, brief=True)
        if found.result() != (_folder() / _CHECKSUM).read_text("ascii"):
            raise ValueError("the files are not those that were written")
        inferencer.identity = (_folder() / _IDENTITY).read_text("ascii")
    except (GroundingError, OSError, ValueError):
        shutil.rmtree(_folder(), ignore_errors=True)
        return None
    mark_used(_folder())
    inferencer.fallback = fallback
    return inferencer


def prepare(inferencer: Any) -> None:
    """Export the default model's inferencer, unless that has been tried. An empty folder stands for a failed try."""
    try:
        _folder().mkdir(parents=True)
    except OSError:  # also where the cache cannot be written
        return
    from mmground.toolkit.deploy.export.bundle import export_model

    print(f"Preparing a quicker start for the next photographs, once, in {_folder().parent}", file=sys.stderr)
    try:
        evict(_folder().parent.glob(_EXPORT_FOLDER), _CAPACITY, os.path.getmtime(_folder()))
        export_model(inferencer.model.cpu(), inferencer.cfg, _folder())
        (_folder() / _IDENTITY).write_text(inferencer.identity, "ascii")
        with atomic_path(_folder() / _CHECKSUM) as path:
            path.write_text(_checksum(), "ascii")
    except KeyboardInterrupt:
        shutil.rmtree(_folder(), ignore_errors=True)
        raise
    except (GroundingError, OSError, MemoryError, RuntimeError) as error:  # the result has been printed all the same
        warn(f"the start stays slow ({error}); to try again, delete {_folder()}")
