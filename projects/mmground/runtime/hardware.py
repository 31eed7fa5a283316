"""What this CPU can do."""

import platform
from functools import cache
from pathlib import Path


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


def has_vnni() -> bool:
    """Whether products of bytes are summed in 32 bits at once, and so never saturate."""
    return bool(cpu_flags() & {"avx512_vnni", "avx_vnni", "asimddp"})


def describe_cpu() -> str:
    found = [flag.upper() for flag in ("avx2", "avx512f") if flag in cpu_flags()]
    found += ["VNNI"] * has_vnni() + ["bf16"] * has_bf16()
    name = _cpu_info().get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(found)})" if found else name
