"""Fault: mmengine's launchers and its DDP wrapper assume CUDA.

Remedy: without an accelerator, start a gloo process group before mmengine looks, and give the wrapper no device.
"""

import atexit
import gc
import os
import subprocess
from datetime import timedelta
from typing import Any

from mmengine.device import get_device
from torch import distributed
from torch.nn.parallel import DistributedDataParallel


def is_needed() -> bool:
    """Whether this process computes on the CPU."""
    return get_device() == "cpu"


def start(launcher: str, timeout: float | None = None) -> None:
    """Join the process group that the launcher's environment describes."""
    if launcher == "none" or not is_needed() or distributed.is_initialized():
        return
    if launcher == "slurm":
        _adopt(rank="SLURM_PROCID", size="SLURM_NTASKS", local_rank="SLURM_LOCALID")
        if "MASTER_ADDR" not in os.environ:
            nodes = subprocess.check_output(["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]], text=True)
            os.environ["MASTER_ADDR"] = nodes.split()[0]
    elif launcher == "mpi":
        _adopt(rank="OMPI_COMM_WORLD_RANK", size="OMPI_COMM_WORLD_SIZE", local_rank="OMPI_COMM_WORLD_LOCAL_RANK")
    os.environ.setdefault("MASTER_PORT", "29500")
    distributed.init_process_group("gloo", timeout=timedelta(seconds=timeout or 1800))
    atexit.register(_stop)


def wrapper_cfg(given: dict[str, Any] | None, find_unused_parameters: bool = False) -> dict[str, Any] | None:
    """The `model_wrapper_cfg` of a distributed run, given the config's own."""
    if not is_needed():
        return given
    if given is None:
        given = {"broadcast_buffers": False, "find_unused_parameters": find_unused_parameters}
    return {"device_ids": None, **given}


def _adopt(rank: str, size: str, local_rank: str) -> None:
    os.environ.update(RANK=os.environ[rank], WORLD_SIZE=os.environ[size], LOCAL_RANK=os.environ.get(local_rank, "0"))


def _stop() -> None:
    """End gloo's threads: one that frees a tensor while the interpreter ends aborts the process.

    They end with the last reference to their group, and each DDP wrapper holds some. Ours must be the last, since a
    wrapper's reducer would wait for the threads while it holds the GIL that they need.
    """
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    groups = [getattr(wrapper, "process_group", None) for wrapper in wrappers]
    for wrapper in wrappers:
        vars(wrapper).clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
    groups.clear()
