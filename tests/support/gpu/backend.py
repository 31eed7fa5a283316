"""Building and loading backend.cpp. This module must not import torch, which looks for an accelerator only once."""

import ctypes
import hashlib
import importlib.metadata
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("backend.cpp")


def obstacle():
    """Why the stand-in cannot run here, or None."""
    if not shutil.which("c++"):
        return "the stand-in GPU needs a C++ compiler"
    if any(_torch_folder().glob("lib/*torch_cuda*")):
        return "the stand-in GPU needs a PyTorch without CUDA; with a real GPU, run tools/check_gpu.sh"
    return None


def load():
    torch = _torch_folder()
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()).hexdigest()
    library = SOURCE.parent / "__pycache__" / f"backend-{key[:12]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(f"{library}.lock"):
        if not library.exists():
            compiling = ["c++", "-std=c++20", "-fPIC", "-shared", "-I", torch / "include", SOURCE, "-o", library]
            linking = ["-L", torch / "lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch / 'lib'}"]
            subprocess.run([*compiling, *linking], check=True)
    ctypes.CDLL(str(library))


def _torch_folder():
    return Path(importlib.metadata.distribution("torch").locate_file("torch"))
