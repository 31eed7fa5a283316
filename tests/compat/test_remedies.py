import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer

from mmground.compat import allocator, cpu_ranks, missing_ops, old_loader, safe_globals


def python(code, **env):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env={**os.environ, **env})
    return result.returncode, result.stdout.strip(), result.stderr.strip()


def test_start_up_installs_the_finder_and_imports_nothing_heavy():
    code = "import sys; print(type(sys.meta_path[-1]).__name__, {'torch', 'numpy', 'mmengine'} & set(sys.modules))"
    assert python(code) == (0, "MissingOpsFinder set()", "")


@pytest.mark.skipif(not missing_ops.is_needed(), reason="mmcv has its compiled ops")
def test_a_missing_op_says_so_when_called():
    from mmcv.ops import nms

    with pytest.raises(RuntimeError, match="compiled op `nms` is not installed"):
        nms(torch.ones(1, 4), torch.ones(1), 0.5)


def test_real_ops_win(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    (tmp_path / "mmcv/_ext.py").write_text("nms = 'real'")
    code = "import mmcv._ext, mmground.compat.missing_ops as m; print(mmcv._ext.nms, m.is_needed())"
    assert python(code, PYTHONPATH=str(tmp_path)) == (0, "real False", "")


@pytest.mark.parametrize("zipped", [True, False])
def test_both_loaders_read_mmengines_logs(tmp_path, zipped):
    content = {"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float32(0.5), "w": torch.ones(2).half()}
    torch.save(content, tmp_path / "c.pth", _use_new_zipfile_serialization=zipped)
    safe_globals.install()
    loaded = [old_loader.load(tmp_path / "c.pth")]
    if safe_globals.is_needed():
        loaded.append(torch.load(tmp_path / "c.pth", weights_only=True))
    assert {(c["log"].statistics("mean"), c["best"], c["w"].sum().item()) for c in loaded} == {(2, 0.5, 2)}


@pytest.mark.skipif(not safe_globals.is_needed(), reason="this torch has no safe loader to extend")
def test_the_safe_loader_serves_no_other_attribute():
    class Lookup:
        def __reduce__(self):
            return getattr, (HistoryBuffer, "__init__")

    safe_globals.install()
    file = io.BytesIO()
    torch.save(Lookup(), file)
    with pytest.raises(ValueError, match="may not look up"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.filterwarnings("ignore")
def test_the_old_loader_refuses_torchscript(tmp_path):
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(str(tmp_path / "script.pth"))
    with pytest.raises(pickle.UnpicklingError, match="TorchScript"):
        old_loader.load(tmp_path / "script.pth")


def test_cpu_ranks_leave_a_gpu_run_alone(monkeypatch):
    monkeypatch.setattr(cpu_ranks, "get_device", lambda: "cuda")
    cpu_ranks.start("pytorch")
    assert not torch.distributed.is_initialized()
    assert cpu_ranks.wrapper_cfg(None) is None


def test_cpu_ranks_take_their_place_from_slurm(monkeypatch):
    slurm = dict(SLURM_PROCID="3", SLURM_NTASKS="4", SLURM_LOCALID="1", MASTER_ADDR="127.0.0.1")
    started = []
    monkeypatch.setattr(os, "environ", slurm)
    monkeypatch.setattr(cpu_ranks, "get_device", lambda: "cpu")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, timeout: started.append(backend))
    cpu_ranks.start("slurm")
    assert (started, slurm["RANK"], slurm["WORLD_SIZE"], slurm["LOCAL_RANK"]) == (["gloo"], "3", "4", "1")
    assert cpu_ranks.wrapper_cfg({"static_graph": True}) == {"device_ids": None, "static_graph": True}


@pytest.mark.skipif(not allocator.is_needed(), reason="the allocator is not a plain glibc")
def test_a_freed_block_is_used_again_without_page_faults():
    code = (
        "import resource; from mmground.compat import allocator; print(allocator.keep_large_blocks())\n"
        "faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt\n"
        "size = 64 << 20; b'x' * size; before = faults(); b'y' * size; print(faults() - before < 16)"
    )
    assert python(code)[1].split() == ["True", "True"]
    assert python(code, MALLOC_TRIM_THRESHOLD_="131072")[1].split()[0] == "False"


def test_an_uncaught_bad_input_is_one_message_and_other_errors_keep_their_traceback():
    start = "from mmground import GroundingError, errors; errors.report_errors_briefly(); "
    worker = "Caught GroundingError in a worker.\nTraceback:\nmmground.errors.GroundingError: sample 'a': no image\n"
    assert python(f"{start}raise GroundingError({worker!r})") == (2, "", "mmground: sample 'a': no image")
    assert "Traceback" in python(f"{start}raise GroundingError('x')", MMGROUND_TRACEBACK="1")[2]
    assert "Traceback" in python(f"{start}raise ValueError('x')")[2]


@pytest.mark.parametrize(
    "program", ["errors.report_errors_briefly(); dump()", "configs.run = dump; sys.exit(main(['configs']))"]
)
def test_ctrl_c_that_mmengine_calls_a_syntax_error_is_still_an_interruption(program):
    code, _, errors = python(f"""
import sys
from unittest.mock import Mock
from mmengine.config import Config, config
from mmground import errors
from mmground.toolkit.cli import configs, main
config.FormatCode = Mock(side_effect=KeyboardInterrupt)
dump = lambda *_: Config(dict(a=1)).pretty_text
{program}""")
    assert (code, "Traceback" in errors) == (130, False), errors


def test_a_second_ctrl_c_is_not_held():
    code = """
import signal
from mmground.compat import interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)
with interrupts.held():
    for count in (1, 2):
        signal.raise_signal(signal.SIGINT)
        print(count)"""
    _, printed, errors = python(code)
    assert (printed, errors.splitlines()[-1]) == ("1", "KeyboardInterrupt")


def test_letting_go_of_mapped_weights_loses_no_change_to_them(tmp_path, monkeypatch):
    from mmground.compat import allocator

    if not allocator.is_needed():
        pytest.skip("needs glibc's own allocator")
    monkeypatch.setattr(allocator, "is_tuned", True)
    np.ones(2**26, np.uint8).tofile(tmp_path / "weights")
    kept, changed = (np.memmap(tmp_path / "weights", np.uint8, "c") for _ in range(2))
    changed[5] = 9

    def resident_kilobytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4

    assert (kept.sum(), changed.sum()) == (2**26, 2**26 + 8)
    before = resident_kilobytes()
    allocator.release_unused_memory()
    assert resident_kilobytes() < before - 60_000
    assert (kept.sum(), changed.sum()) == (2**26, 2**26 + 8)
