import runpy
import shutil

import pytest
from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mmground.models.weights import read_checkpoint
from mmground.toolkit.cli import main


@pytest.fixture(scope="module")
def project(repo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside") / "own_project"
    shutil.copytree(repo / "examples/own_project", folder)
    assert main(["configs", "dq-detr_shapes", "--out-dir", str(folder / "shipped"), "--force"]) == 0
    return folder


@pytest.mark.parametrize(("name", "detector"), [("own_backbone", "DQDETR"), ("own_detector", "EncoderlessGrounder")])
def test_the_example_learns_and_is_scored(project, monkeypatch, name, detector):
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    cfg = Config.fromfile(f"{name}.py")
    cfg.merge_from_dict({"train_dataloader.dataset.num_images": 2, "val_dataloader.dataset.num_images": 2})
    cfg.merge_from_dict({"work_dir": name, "randomness.seed": 0, "train_cfg": dict(max_epochs=12, val_interval=12)})
    cfg.merge_from_dict({"default_hooks.checkpoint": dict(type="CheckpointHook", interval=12)})
    runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
    model = runner.train()

    assert (type(model).__name__, type(model.backbone).__name__) == (detector, "PlainConvNet")
    assert (type(runner) is Runner) == (name == "own_detector")
    losses = runner.message_hub.get_scalar("train/loss").data[0]
    assert losses[-1] < 0.9 * losses[0]
    assert 0 <= runner.message_hub.get_scalar("val/CMAP50").current() <= 100


def test_both_heads_and_the_adapters_learn_from_mmdets_data_set(project, small_encoders, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    runpy.run_path("make_data.py")
    cfg = Config.fromfile("two_heads.py")
    cfg.merge_from_dict({"train_dataloader.dataset.indices": 4, "val_dataloader.dataset.indices": 4})
    cfg.merge_from_dict({"work_dir": "two", "randomness.seed": 0, "train_cfg": dict(max_epochs=12, val_interval=12)})
    cfg.merge_from_dict(
        {"default_hooks.checkpoint.interval": 12, "model.text_encoder.name": small_encoders["siglip"][0]}
    )
    runner = RUNNERS.build(cfg)
    model = runner.train()

    for name in ("loss_phrase", "resc_loss_conf"):
        losses = runner.message_hub.get_scalar(f"train/{name}").data[0]
        assert losses[-1] < 0.9 * losses[0]
    saved = read_checkpoint("two/epoch_12.pth")["state_dict"]
    adapters = {key: value for key, value in saved.items() if key.startswith("text_encoder.model.")}
    assert len(adapters) == 8 and all(".lora_" in key and value.any() for key, value in adapters.items())
    model.predicts_with = "resc_head"
    scores = runner.val()
    assert scores["any_box/R@10"] >= scores["any_box/R@1"] > 0
