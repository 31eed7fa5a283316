"""A training run never loses a checkpoint, and ends on a fault with one message."""

import errno
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch

from mmground.engine import checkpoints
from mmground.errors import GroundingError


def epochs(count, **others):
    return {"train_cfg.max_epochs": count, **others}


@pytest.mark.parametrize("record", [None, "", "/another/machine/epoch_9.pth", "epoch_1.pth"])
def test_a_resume_takes_the_newest_whole_checkpoint(toy_runner, tmp_path, record):
    toy_runner(epochs(3)).train()
    folder = tmp_path / "run"
    (folder / "last_checkpoint").unlink()
    if record is not None:
        (folder / "last_checkpoint").write_text(record)
    cut, first = (folder / "epoch_3.pth").read_bytes()[:1000], (folder / "epoch_1.pth").read_bytes()
    (folder / "epoch_3.pth").write_bytes(cut)
    runner = toy_runner(epochs(4, resume=True))
    runner.train()
    assert min(runner.rates) == 8  # four steps an epoch
    assert (folder / "epoch_1.pth").read_bytes() == first
    assert [path.read_bytes() for path in folder.glob("earlier_*/*.pth")] == [cut]


def test_a_new_run_keeps_earlier_checkpoints_aside_and_says_where(toy_runner, tmp_path, capsys):
    toy_runner(epochs(2)).train()
    earlier = {path.name: path.read_bytes() for path in (tmp_path / "run").glob("*.pth")}
    toy_runner(epochs(1)).train()
    (aside,) = (tmp_path / "run").glob("earlier_*")
    assert {path.name: path.read_bytes() for path in aside.glob("*.pth")} == earlier
    assert [path.name for path in (tmp_path / "run").glob("*.pth")] == ["epoch_1.pth"]
    assert f"are kept in {aside}" in capsys.readouterr().out


def test_the_second_of_two_live_runs_is_refused(toy_runner, tmp_path):
    runner = toy_runner(epochs(1))
    first = checkpoints.hold(str(tmp_path / "run"))
    with pytest.raises(GroundingError, match="another run is training in this folder"):
        runner.train()
    first.release()
    runner.train()
    assert (tmp_path / "run/epoch_1.pth").exists()


def test_a_full_disk_names_the_file_and_leaves_only_whole_checkpoints(toy_runner, tmp_path, monkeypatch):
    from mmengine.fileio import LocalBackend

    put, written = LocalBackend.put, []

    def filling(self, content, path):
        written.append(path)
        put(self, content if len(written) == 1 else content[:500], path)
        if len(written) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(LocalBackend, "put", filling)
    with pytest.raises(GroundingError, match=r"epoch_2\.pth: cannot write the checkpoint: No space left"):
        toy_runner(epochs(2)).train()
    assert [path.name for path in (tmp_path / "run").glob("*.pth")] == ["epoch_1.pth"]


def test_a_work_folder_that_cannot_be_written_is_named(toy_runner, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop the root user of a container
    with pytest.raises(GroundingError, match="file/run: cannot write to the work folder"):
        toy_runner(folder="file/run")


def test_an_interrupted_run_ends_with_one_line(repo, tmp_path):
    options = ["train_dataloader.dataset.num_images=20", "train_cfg.max_epochs=9999", "train_cfg.val_interval=9999"]
    command = [sys.executable, repo / "tools/train.py", "resc_shapes", "--cfg-options", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    listen = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=listen, **pipes) as process:
        next(line for line in process.stdout if "Saving checkpoint at 2" in line)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert "--resume" in errors.splitlines()[-1]


class CtrlC:
    """Presses Ctrl-C while mmengine copies it into a checkpoint, where mmengine catches everything."""

    def __deepcopy__(self, memo):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_during_a_checkpoint_finishes_the_file_and_stops_the_run(toy_runner, tmp_path, request):
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    runner = toy_runner(epochs(3))
    runner.message_hub.update_info("keyboard", CtrlC())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    assert [path.name for path in (tmp_path / "run").glob("*.pth")] == ["epoch_1.pth"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = toy_runner(epochs(3, resume=True))
    resumed.train()
    assert min(resumed.rates) == 4  # four steps an epoch


def test_the_log_says_what_is_frozen_and_warns_of_its_rate(toy_runner, capsys):
    toy_runner(epochs(1, **{"optim_wrapper.paramwise_cfg.lr.stem": 1e-3})).train()
    log = capsys.readouterr().out
    assert "Frozen: stem" in log
    assert "gives `stem` a learning rate, but that part is frozen" in log


def test_an_overflow_in_mixed_precision_skips_one_step(toy_runner, capsys):
    runner, calls = toy_runner(epochs(1, **{"optim_wrapper.type": "AmpOptimWrapper"})), []

    def overflow(module, inputs, output):
        calls.append(None)
        return output * torch.inf if len(calls) == 3 else output

    runner.model.bbox_head.register_forward_hook(overflow)
    runner.train()
    assert runner.biases[1] == runner.biases[2] != runner.biases[3]
    assert "iteration 3 is not finite, so its step is skipped (1 so far)" in capsys.readouterr().out
