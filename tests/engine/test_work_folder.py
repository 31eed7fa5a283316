"""A training run never loses a checkpoint, and ends on a fault with one message."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch

from mmground.engine.work_folder import hold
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


def saving(**options):
    """The toy's bias keeps rising, so by the rule "greater" the last epoch is the best, and by "less" the first."""
    options = {"save_best": "toy/bias", "rule": "greater", "max_keep_ckpts": 2, **options}
    return {f"default_hooks.checkpoint.{key}": value for key, value in options.items()}


def contents(folder, pattern="**/*"):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


@pytest.mark.parametrize("copy", [None, shutil.copy2, os.link, os.symlink])
def test_going_on_in_another_folder_changes_nothing_in_the_first(toy_runner, tmp_path, copy):
    toy_runner(epochs(2, **saving()), folder="first").train()
    before, start = contents(tmp_path / "first"), {"load_from": str(tmp_path / "first/epoch_2.pth")}
    if copy:
        (tmp_path / "second").mkdir()
        for name in contents(tmp_path / "first", "[!.]*"):
            copy(tmp_path / "first" / name, tmp_path / "second" / name)
    runner = toy_runner(epochs(4, resume=True, **saving(), **({} if copy else start)), folder="second")
    runner.train()
    assert min(runner.rates) == 8 and contents(tmp_path / "first") == before
    assert set(contents(tmp_path / "second", "**/*.pth")) == {"best_toy_bias_epoch_4.pth", "epoch_3.pth", "epoch_4.pth"}


@pytest.mark.parametrize(("folder", "best"), [("moved", 1), ("fork", 3)])
def test_a_moved_folder_keeps_its_best_and_a_fork_gets_one(toy_runner, tmp_path, folder, best):
    toy_runner(epochs(2, **saving(rule="less"))).train()
    (tmp_path / "run").rename(tmp_path / "moved")
    start = {"resume": True, "load_from": str(tmp_path / "moved/epoch_2.pth")}
    toy_runner(epochs(4, **start, **saving(rule="less")), folder=folder).train()
    assert set(contents(tmp_path / folder, "best*")) == {f"best_toy_bias_epoch_{best}.pth"}


def test_a_checkpoint_cannot_name_files_to_delete(toy_runner, tmp_path):
    options = saving(filename_tmpl="{}.pth")
    toy_runner(epochs(2, **options)).train()
    (tmp_path / "notes").mkdir()
    for name in ("notes/a.txt", "mine.pth"):
        (tmp_path / name).write_text("mine")
    checkpoint = torch.load(tmp_path / "run/2.pth", weights_only=False)
    checkpoint["message_hub"]["runtime_info"].update(best_ckpt=str(tmp_path / "notes"), keep_ckpt_ids=["../mine", 2])
    torch.save(checkpoint, tmp_path / "run/2.pth")
    toy_runner(epochs(3, resume=True, **options)).train()
    assert (tmp_path / "notes/a.txt").read_text() == (tmp_path / "mine.pth").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "start", "later"),
    [
        ({"rule": "less"}, "best_toy_bias_epoch_1.pth", {"epoch_2.pth", "epoch_3.pth"}),
        ({}, "epoch_2.pth", {"epoch_3.pth", "best_toy_bias_epoch_3.pth"}),
        ({"filename_tmpl": "e{:02d}.pt"}, "e02.pt", {"e03.pt", "best_toy_bias_e03.pt"}),
        ({"rule": "less", "by_epoch": False, "interval": 4}, "best_toy_bias_iter_4.pth", {"iter_8.pth", "iter_12.pth"}),
        ({"out_dir": "out"}, "epoch_2.pth", {"epoch_3.pth", "best_toy_bias_epoch_3.pth"}),
    ],
)
def test_a_resume_moves_the_later_checkpoints_aside(toy_runner, tmp_path, monkeypatch, options, start, later):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / options.get("out_dir", "") / "run"
    toy_runner(epochs(3, **saving(**options))).train()
    before = contents(folder, "*")
    toy_runner(epochs(3, resume=True, load_from=str(folder / start), **saving(**options))).train()
    (aside,) = folder.glob("earlier_*")
    assert contents(aside) == {name: before[name] for name in later}


def test_any_run_leaves_other_folders_as_they_are_and_replaces_no_checkpoint(toy_runner, tmp_path):
    chance = random.Random(0)
    for _ in range(10):
        folder, before = chance.choice("ab"), contents(tmp_path)
        start = chance.choice([None, *sorted(name for name in before if name.endswith(".pth"))])
        options = saving(rule="less", max_keep_ckpts=-1, by_epoch=chance.random() < 0.7, interval=chance.choice([1, 3]))
        resume = {"resume": chance.random() < 0.8, "load_from": start and str(tmp_path / start)}
        toy_runner(epochs(chance.randint(2, 4), **resume, **options), folder=folder).train()
        after = contents(tmp_path)
        assert all(after.get(name) == content for name, content in before.items() if not name.startswith(folder))
        assert {content for name, content in before.items() if name.endswith(".pth")} <= set(after.values())


def test_two_work_folders_of_one_name_cannot_share_an_out_dir(toy_runner, tmp_path):
    options = saving(out_dir=str(tmp_path / "out"))
    toy_runner(epochs(1, **options), folder="a/run").train()
    before = contents(tmp_path / "out")
    with pytest.raises(GroundingError, match=r"holds the checkpoints of .*a/run"):
        toy_runner(epochs(1, **options), folder="b/run").train()
    assert contents(tmp_path / "out") == before
    (tmp_path / "a").rename(tmp_path / "moved")
    runner = toy_runner(epochs(2, resume=True, **options), folder="moved/run")
    runner.train()
    assert min(runner.rates) == 4


def test_a_config_in_the_work_folder_is_not_written_over(toy_runner, tmp_path):
    runner = toy_runner()
    (config := tmp_path / "run/mine.py").write_text("rate = 1  # my notes\n")
    runner.cfg = type(runner.cfg).fromfile(config)
    runner.dump_config()
    assert config.read_text() == "rate = 1  # my notes\n"


def test_the_second_of_two_live_runs_is_refused(toy_runner, tmp_path):
    runner = toy_runner(epochs(1))
    first = hold(tmp_path / "run")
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


def test_an_overflow_in_mixed_precision_skips_one_step(toy_runner, capsys, monkeypatch):
    monkeypatch.setattr("mmground.utils.hardware.has_bf16", lambda: True)
    runner, calls = toy_runner(epochs(1, **{"optim_wrapper.type": "AmpOptimWrapper"})), []

    def overflow(module, inputs, output):
        calls.append(None)
        return output * torch.inf if len(calls) == 3 else output

    runner.model.bbox_head.register_forward_hook(overflow)
    runner.train()
    assert runner.biases[1] == runner.biases[2] != runner.biases[3]
    assert "iteration 3 is not finite, so its step is skipped (1 so far)" in capsys.readouterr().out
