"""The scripts as a user starts them, on a few scenes."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from safetensors.torch import save_file

from mmground.models.weights import read_checkpoint
from mmground.pictures import scenes
from mmground.toolkit.model_zoo.loading import build_model, load_config

FEW = (
    "train_dataloader.dataset.num_images=23",  # two ranks get unequal shares of this,
    "val_dataloader.dataset.num_images=3",
    "test_dataloader.dataset.indices=27",  # and of this
    "test_dataloader.dataset.num_images=7",
    "train_dataloader.batch_size=8",
)
MIM = (sys.executable, "-m", "mim")


def run(folder, *command, on_gpu=False):
    """Without `on_gpu` the GPUs are hidden, so that two ranks need no two of them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {**os.environ, "PORT": str(port), "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    env |= {"NVIDIA_TF32_OVERRIDE": "0"} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-5000:]
    return result.stdout


def scores(log, mode="test"):
    line = [line for line in log.splitlines() if f"Epoch({mode})" in line][-1]
    return {name: float(value) for name, value in re.findall(r"(\S+): ([\d.]+)", line) if "time" not in name}


@pytest.mark.parametrize(
    ("model", "hooks"),
    [("dq-detr", [dict(type="StepEMAHook", decay=0.5)]), pytest.param("resc", [], marks=pytest.mark.slow)],
    ids=["dq-detr", "resc"],
)
def test_two_ranks_train_and_score_as_one_process_does(repo, tmp_path, model, hooks):
    config, weights = repo / f"configs/demo/{model}_shapes.py", tmp_path / "run/epoch_3.pth"
    options = ("--work-dir", "run", "--cfg-options", *FEW)
    validation = ("dataset.num_images=7", "dataset.indices=27", "batch_size=13")  # the ranks get two batches and one
    training = [f"val_dataloader.{each}" for each in validation] + ["train_cfg.max_epochs=3"]
    (tmp_path / "own.py").write_text(f"_base_ = {str(config)!r}\ncustom_hooks = {hooks}")
    log = run(tmp_path, repo / "tools/dist_train.sh", "own.py", 2, *options, *training)
    assert "GPU number: 2" in log
    assert "find_unused_parameters" not in log

    alone = run(tmp_path, *MIM, "test", "mmdet", config, "--checkpoint", weights, "--gpus", 0, *options)
    shared = run(
        tmp_path,
        repo / "tools/dist_test.sh",
        config,
        weights,
        2,
        "--out",
        "all.pkl",
        *options,
        "test_dataloader.batch_size=5",
    )
    validated = scores(log, "val")
    assert validated.pop("val_loss") > 0
    assert scores(alone) == scores(shared) == validated
    assert any(0 < value < 100 for value in scores(alone).values())
    dumped = pickle.loads((tmp_path / "all.pkl").read_bytes())
    assert len({sample["img_id"] for sample in dumped if "gt_instances" in sample}) == len(dumped) == 27


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names from /proc")
def test_no_gloo_thread_outlives_a_program_that_keeps_its_runner(repo, tmp_path):
    """One that did would now and then abort a finished run."""
    (tmp_path / "own.py").write_text(
        "import atexit, pathlib, sys\n"
        "from mmground.toolkit.model_zoo.loading import load_config\n"
        "from mmground.engine.runner import GroundingRunner\n"
        "names = lambda: [name.read_text() for name in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "show = atexit.register(lambda: print('gloo runs:', any('gloo' in name for name in names())))\n"
        "few = {f'{part}_dataloader.dataset.num_images': 3 for part in ('train', 'val')}\n"
        "cfg = load_config(sys.argv[1], few | {'train_cfg.max_epochs': 1, 'launcher': 'pytorch', 'work_dir': 'run'})\n"
        "runner = GroundingRunner.from_cfg(cfg)\n"
        "runner.train()\n"
        "show()\n"
    )
    rank = ("env", "RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0")
    log = run(tmp_path, *rank, sys.executable, "own.py", repo / "configs/demo/resc_shapes.py")
    assert re.findall(r"gloo runs: (\w+)", log) == ["True", "False"]


def test_table_5_takes_the_demos_backbone_and_text_encoder_and_nothing_else(repo, tmp_path):
    config = repo / "configs/dq_detr/table5_pretrained/baseline.py"
    demo = build_model(load_config(repo / "configs/demo/dq-detr_shapes.py")).state_dict()
    start = tmp_path / load_config(config).load_from
    start.parent.mkdir()
    save_file({key: value for key, value in demo.items() if key.startswith(("backbone.", "language_model."))}, start)
    few = [f"train_dataloader.dataset.datasets.{part}.num_images=4" for part in (0, 1)]
    options = ("--work-dir", "run", "--cfg-options", *few, FEW[1], "train_cfg.max_epochs=1")
    run(tmp_path, sys.executable, repo / "tools/train.py", config, *options)

    taken, trained = (read_checkpoint(path)["state_dict"] for path in (start, tmp_path / "run/epoch_1.pth"))
    assert {key.split(".")[0] for key in taken} == {"backbone", "language_model"}
    assert all(torch.equal(trained[key], demo[key]) for key in taken)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
@pytest.mark.parametrize("model", ["dq-detr", "dq-detr_paper", "resc"])
def test_a_gpu_trains_in_half_precision_resumes_and_scores_as_a_cpu_does(repo, tmp_path, model):
    config, weights = repo / f"configs/demo/{model}_shapes.py", tmp_path / "run/epoch_3.pth"
    options = ("--work-dir", "run", "--cfg-options", *FEW)
    train = partial(run, tmp_path, repo / "tools/dist_train.sh", config, 1, "--amp", on_gpu=True)
    assert "CUDA available: True" in train(*options, "train_cfg.max_epochs=2")
    assert "resumed epoch: 2" in train("--resume", *options, "train_cfg.max_epochs=3")
    assert read_checkpoint(weights)["optimizer"]["loss_scaler"]["scale"] > 1

    test = partial(run, tmp_path, repo / "tools/dist_test.sh", config, weights, 1, *options)
    on_cpu = scores(test())
    assert scores(test(on_gpu=True)) == pytest.approx(on_cpu, abs=0.1)
    assert any(0 < value < 100 for value in on_cpu.values())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dq-detr", "resc"])
def test_a_killed_run_resumes_to_the_weights_of_a_whole_one(repo, tmp_path, model):
    config, options = repo / f"configs/demo/{model}_shapes.py", ("--cfg-options", *FEW, "train_cfg.max_epochs=6")
    train = (*MIM, "train", "mmdet", str(config), "--gpus", "0", "--work-dir", "killed")
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([*train, *options], cwd=tmp_path, env=env, start_new_session=True) as process:
        while process.poll() is None and not (tmp_path / "killed/epoch_2.pth").exists():
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (tmp_path / "killed/epoch_6.pth").exists()

    assert re.search(r"resumed epoch: [1-5]", run(tmp_path, *train, "--resume", *options))
    run(tmp_path, sys.executable, repo / "tools/train.py", config, "--work-dir", "whole", *options)
    resumed, whole = (read_checkpoint(tmp_path / f"{name}/epoch_6.pth")["state_dict"] for name in ("killed", "whole"))
    torch.testing.assert_close(resumed, whole)


@pytest.mark.slow
def test_a_missing_image_in_a_worker_ends_two_ranks_with_one_message(repo, tmp_path):
    folder = tmp_path / "data/shapes/referring_train_23x64px"
    scenes.generate(folder, 23, 0, "referring")
    (folder / "00004.png").unlink()
    command = (repo / "tools/dist_train.sh", "resc_shapes", 2, "--cfg-options", *FEW, "train_dataloader.num_workers=1")
    with pytest.raises(AssertionError, match=r"mmground: sample '00004-\d': \S+00004.png: the image does not exist"):
        run(tmp_path, *command)


def test_a_missing_checkpoint_is_one_message(repo, tmp_path):
    (tmp_path / "config.py").write_text("model = dict()")
    command = [sys.executable, repo / "tools/test.py", "config.py", "absent.pth"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert result.stderr.splitlines()[-1] == "mmground: absent.pth: the weights file does not exist"


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (
            "slurm_train.sh",
            ["gpu", "job", "a b.py", "out", "--amp"],
            "train.py|a b.py|--work-dir|out|--launcher|slurm|--amp|",
        ),
        ("slurm_test.sh", ["gpu", "job", "a b.py", "w.pth"], "test.py|a b.py|w.pth|--launcher|slurm|"),
        ("dist_train.sh", ["a b.py", "4"], "--nnodes=2|--node_rank=1|--nproc_per_node=4|--master_addr=head|"),
    ],
)
def test_the_launch_scripts_pass_their_arguments_whole(repo, tmp_path, script, arguments, expected):
    (tmp_path / "srun").write_text("#!/bin/sh\nprintf '%s|' \"$@\"\n")
    (tmp_path / "srun").chmod(0o755)
    env = dict(PATH=f"{tmp_path}:{os.environ['PATH']}", PYTHON="srun", NNODES="2", NODE_RANK="1", MASTER_ADDR="head")
    assert expected in subprocess.check_output([repo / "tools" / script, *arguments], env=env, text=True)


def test_two_ranks_start_resc_from_an_address_and_recompute_a_resnet(repo, tmp_path, monkeypatch):
    """With one round per word too, whose count differs between the ranks' captions."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        resnet = dict(type="ResNet", depth=18, base_channels=16, num_stages=2, strides=(1, 2), dilations=(1, 1))
        rounds = dict(sub_query=dict(_delete_=True, type="PerWordSubQuery"))
        model = dict(
            init_cfg=dict(type="Pretrained", checkpoint=f"http://127.0.0.1:{server.server_port}/start.pth"),
            backbone=dict(resnet, _delete_=True, out_indices=(1,), with_cp=True),
            bbox_head=dict(rounds=rounds, round_heads=None),
        )
        base = str(repo / "configs/demo/resc_shapes.py")
        (config := tmp_path / "own.py").write_text(f"_base_ = {base!r}\nmodel = {model}\nfind_unused_parameters = True")
        start = build_model(load_config(config)).state_dict()
        torch.save(start, tmp_path / "start.pth")
        options = ("--work-dir", "run", "--cfg-options", *FEW, "optim_wrapper.optimizer.lr=1e-4")
        run(tmp_path, repo / "tools/dist_train.sh", config, 2, *options)
        server.shutdown()
    key = "backbone.layer1.0.conv1.weight"
    assert 0 < (read_checkpoint(tmp_path / "run/epoch_1.pth")["state_dict"][key] - start[key]).abs().max() < 0.01
