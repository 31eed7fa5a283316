"""Backbones other than the paper's: Swin-T, and one with stages that nothing reads."""

import os
import socket
import subprocess
import sys

import pytest
from mmengine.config import Config
from mmengine.registry import RUNNERS

from mmground.engine.preflight import unused_stages
from mmground.toolkit.model_zoo.loading import load_config

SWIN = "dq-detr_swin-t_4xb4-24e_flickr30k"


@pytest.mark.parametrize("size", ["narrow", pytest.param("whole", marks=pytest.mark.slow)])
def test_the_swin_config_takes_a_step_and_a_validation(narrow, tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Config, "pretty_text", "")
    options = {"work_dir": "run", "log_level": "ERROR", "model.backbone.init_cfg": None, "train_cfg.max_epochs": 1}
    if size == "narrow":
        options["model"] = {
            **narrow,
            "backbone": dict(embed_dims=24, init_cfg=None),
            "neck": dict(in_channels=[192], out_channels=32),
        }
    cfg = load_config(SWIN, {**options, "default_hooks.checkpoint": None})
    for split in ("train", "val"):
        pipeline = [dict(type=name) for name in ("LoadGroundingImage", "LoadAnnotations", "PackGroundingInputs")]
        dataset = dict(type="ShapesDataset", split=split, num_images=1, pipeline=pipeline, test_mode=split == "val")
        cfg[f"{split}_dataloader"].update(num_workers=0)
        cfg[f"{split}_dataloader"].dataset = dataset
    runner = RUNNERS.build(cfg)
    model = runner.train()
    assert "val/CMAP50" in runner.message_hub.log_scalars
    groups = {id(weight): group for group in runner.optim_wrapper.optimizer.param_groups for weight in group["params"]}
    for name, weight in model.backbone.named_parameters():
        decay = 0 if "norm" in name or "relative_position" in name else 1e-4
        assert (groups[id(weight)]["initial_lr"], groups[id(weight)]["weight_decay"]) == (1e-5, decay), name
        assert runner.optim_wrapper.optimizer.state[weight]["exp_avg"].isfinite().all()
    assert {groups[id(weight)]["name"] for weight in model.language_model.parameters()} == {"language_model"}


def test_the_stages_that_nothing_reads_are_found_and_no_state_moves(build):
    assert unused_stages(build()) == []
    model = build({"backbone.out_indices": (1,), "neck.in_channels": [16], "backbone.norm_eval": False}).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert {name.rpartition(".")[0] for name in unused_stages(model)} == {"backbone.layer3", "backbone.layer4"}
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())


SPARE = """
import torch
from mmdet.registry import MODELS
from dq_detr import DQDETR

@MODELS.register_module()
class Spare(DQDETR):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.spare = torch.nn.Linear(2, 2)
"""
RESNET = 'dict(_delete_=True, type="ResNet", depth=18, stem_channels=8, base_channels=8, out_indices=(1,))'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "said"),
    [
        (f"dict(backbone={RESNET}, neck=dict(in_channels=16))", "Saving checkpoint at 1 epochs"),
        ('dict(type="Spare")', "the loss does not depend on some trainable weights, such as spare.weight"),
    ],
    ids=["unused stages train", "another unused part is named"],
)
def test_two_ranks_with_unused_weights(repo, tmp_path, model, said):
    (tmp_path / "spare.py").write_text(SPARE)
    base = f"_base_ = {str(repo / 'configs/demo/dq-detr_shapes.py')!r}\ncustom_imports = dict(imports=['spare'])"
    (tmp_path / "own.py").write_text(f"{base}\nmodel = {model}\ntrain_cfg = dict(max_epochs=1)\n")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {**os.environ, "PORT": str(probe.getsockname()[1]), "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(repo / "projects")])
    few = [
        "train_dataloader.dataset.num_images=8",
        "val_dataloader.dataset.num_images=2",
        "train_dataloader.batch_size=4",
    ]
    command = [repo / "tools/dist_train.sh", "own.py", "2", "--cfg-options", *few]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert said in result.stdout + result.stderr, result.stdout[-2000:] + result.stderr[-5000:]
    assert (result.returncode == 0) == ("Spare" not in model) and "finished reduction" not in result.stderr
