"""The shipped LoRA configs, on a small random SigLIP: from training to a model folder."""

import json

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS

from mmground.models.weights import read_checkpoint
from mmground.toolkit.cli import main
from mmground.toolkit.model_zoo.loading import load_model

NARROW = dict(embed_dims=16, num_layers=1, num_heads=2, feedforward_dims=16)
MODELS = {
    "dq_detr/dq-detr_siglip2-lora_refcoco.py": dict(
        neck=dict(in_channels=[16], out_channels=16), encoder=NARROW, bbox_head=dict(NARROW, num_queries=4)
    ),
    "resc/resc_siglip2-lora_refcoco.py": dict(
        neck=dict(in_channels=16, out_channels=16), bbox_head=dict(embed_dims=16, text_dims=16)
    ),
}


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_adapters_are_trained_resumed_packed_and_exported(
    repo, small_encoders, tmp_path, monkeypatch, capsys, name, exports
):
    monkeypatch.chdir(tmp_path)
    cfg = Config.fromfile(repo / "configs" / name)
    tower = dict(name=small_encoders["siglip"][0])
    cfg.merge_from_dict(dict(model=dict(MODELS[name], backbone=tower, language_model=tower)))
    for split, pipeline in (("train", cfg.train_pipeline), ("val", cfg.test_pipeline), ("test", cfg.test_pipeline)):
        steps = [dict(step, scale=(48, 48)) if step.type == "Resize" else step for step in pipeline]
        scenes = dict(type="ShapesDataset", split=split, kind="referring", num_images=2, pipeline=steps)
        cfg[f"{split}_dataloader"].update(dataset=None, num_workers=0, pin_memory=False)
        cfg[f"{split}_dataloader"].dataset = dict(scenes, test_mode=split != "train")
    cfg.merge_from_dict({"train_cfg.max_epochs": 2, "randomness.seed": 0, "log_level": "ERROR"})
    cfg.merge_from_dict({"model.language_model.truncate": True})
    cfg.dump("config.py")

    whole = RUNNERS.build(Config({**cfg, "work_dir": "whole"})).train().state_dict()
    resumed = RUNNERS.build(Config({**cfg, "work_dir": "resumed", "resume": True, "load_from": "whole/epoch_1.pth"}))
    torch.testing.assert_close(resumed.train().state_dict(), whole)
    assert "Acc@0.5" in resumed.test()
    saved = read_checkpoint("whole/epoch_2.pth")["state_dict"]
    for encoder in ("backbone.model.", "language_model.model."):
        assert all(".lora_" in key for key in saved if key.startswith(encoder))
        assert any(value.any() for key, value in saved.items() if key.startswith(encoder) and ".lora_B" in key)

    assert main(["pack", "config.py", "whole/epoch_2.pth", "--out", "packed"]) == 0
    torch.testing.assert_close(load_model("packed", trust=True)[0].state_dict(), whole)  # its encoder is a local one
    if not exports:
        return
    assert main(["export", "--model", "packed", "--trust", "--out", "exported"]) == 0
    boxes = []
    for model in (["packed", "--trust"], ["exported"], ["packed", "--trust", "--fast"]):
        capsys.readouterr()
        image = str(next(tmp_path.glob("data/shapes/*val*/*.png")))
        assert main(["infer", image, "a red dog", "--threshold", "0", "--json", "--model", *model]) == 0
        boxes.append(json.loads(capsys.readouterr().out)["predictions"][0]["box"])
    assert boxes[1] == pytest.approx(boxes[0], abs=0.1)
