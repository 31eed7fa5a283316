"""Each paper's demo learns to read the caption, in a run that is far shorter than the quickstart's."""

import pytest
from mmdet.registry import RUNNERS
from mmengine.config import Config


@pytest.mark.parametrize(("model", "metric", "images"), [("dq-detr", "CMAP50", 700), ("resc", "Acc@0.5", 1200)])
def test_a_demo_learns(repo, tmp_path, monkeypatch, model, metric, images):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")
    cfg = Config.fromfile(repo / f"configs/demo/{model}_shapes.py")
    cfg.merge_from_dict({"work_dir": "run", "train_dataloader.dataset.num_images": images})
    cfg.merge_from_dict({"train_dataloader.batch_size": 16, "test_dataloader.dataset.num_images": 100})
    cfg.test_dataloader.dataset.shuffle_images = 0
    runner = RUNNERS.build(cfg)
    runner.train()
    # Every scene has like things, so a model that ignores the caption or the picture stays far below this.
    assert runner.val()[metric] > 55
    assert runner.test()[metric] < 15
