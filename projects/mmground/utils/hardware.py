"""What this machine's processors can do. Importing it needs no torch."""

import os
import platform
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@cache
def _cpu_info() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:  # not Linux: the paths that are safe everywhere are taken
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def cpu_flags() -> set[str]:
    return set((_cpu_info().get("flags") or _cpu_info().get("Features", "")).split())


def has_bf16() -> bool:
    """Whether there are bfloat16 instructions. Emulated, it is far slower than fp32."""
    return bool(cpu_flags() & {"avx512_bf16", "amx_bf16"})


def has_native_bf16(device: "torch.device | str") -> bool:
    """Whether a device computes in bfloat16. `torch.cuda.is_bf16_supported` also counts a T4's or V100's emulation."""
    import torch

    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= (9 if torch.version.hip else 8)
    return device.type == "cpu" and has_bf16()


def has_vnni() -> bool:
    """Whether products of bytes are summed in 32 bits at once, and so never saturate."""
    return bool(cpu_flags() & {"avx512_vnni", "avx_vnni", "asimddp"})


def thread_limit() -> int:
    """The threads that OMP_NUM_THREADS or the process's affinity allow, or 0. ONNX Runtime heeds neither by itself."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0


def describe_cpu() -> str:
    found = [flag.upper() for flag in ("avx2", "avx512f") if flag in cpu_flags()]
    found += [name for name, is_there in (("VNNI", has_vnni()), ("bf16", has_bf16())) if is_there]
    name = _cpu_info().get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(found)})" if found else name
