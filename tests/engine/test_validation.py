"""The validation loss."""

import json
import random
import uuid

import numpy as np
import pytest
import torch
from mmdet.registry import RUNNERS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import Config
from mmengine.structures import InstanceData

from mmground.engine.validation import ValLossHook, _move_truth_to_input
from mmground.toolkit.model_zoo.loading import load_config


def logged(runner):
    with open(f"{runner.log_dir}/vis_data/scalars.json") as file:
        rows = [json.loads(line) for line in file]
    return [{key: value for key, value in row.items() if "time" not in key} for row in rows if "loss" not in row]


@pytest.fixture
def demo_runner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")  # yapf takes longer than these runs

    def build(config, options=()):
        name = uuid.uuid4().hex
        few = {f"{split}_dataloader.dataset.num_images": 3 for split in ("train", "val")}
        return RUNNERS.build(load_config(config, {"work_dir": name, "experiment_name": name, **few, **dict(options)}))

    return build


@pytest.mark.parametrize("config", ["dq-detr_paper_shapes", "resc_shapes"])
def test_it_changes_no_score_and_no_weight(demo_runner, config):
    options = {"train_cfg.max_epochs": 2, "custom_hooks": [dict(type="StepEMAHook", decay=0.5)]}
    plain = demo_runner(config, {**options, "default_hooks.val_loss.num_samples": 0})
    plain.train()
    with_loss = demo_runner(config, options)
    with_loss.train()
    rows = logged(with_loss)
    assert len({row.pop("val_loss") for row in rows}) == 2
    assert rows == logged(plain)
    torch.testing.assert_close(with_loss.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_the_log_has_each_validations_own_loss_of_the_weights_that_are_saved(toy_runner):
    runner = toy_runner({"train_cfg.max_epochs": 3, "custom_hooks": [dict(type="StepEMAHook", decay=0.9)]}, batch=3)
    runner.train()  # which leaves the average in the model
    points = runner.val_dataloader.dataset.points
    assert logged(runner)[-1]["val_loss"] == pytest.approx(runner.model(list(points), "loss")["loss"].item())


def test_the_boxes_meet_the_pixels_that_the_network_sees(demo_runner):
    load, boxes, pack = ({"type": name} for name in ("LoadGroundingImage", "LoadAnnotations", "PackGroundingInputs"))
    resize = dict(type="Resize", scale=(96, 48), keep_ratio=False)
    runner = demo_runner("dq-detr_shapes", {"val_dataloader.dataset.pipeline": [load, resize, boxes, pack]})
    runner.train()
    as_in_training = demo_runner("dq-detr_shapes", {"val_dataloader.dataset.pipeline": [load, boxes, resize, pack]})
    model = runner.model.eval()
    batch = model.data_preprocessor(next(iter(as_in_training.val_dataloader)))
    torch.manual_seed(0)  # this loss draws noise
    losses = model(**batch, mode="loss")
    assert logged(runner)[-1]["val_loss"] == pytest.approx(model.parse_losses(losses)[0].item())


def test_boxes_and_masks_follow_a_letterbox():
    mask = np.zeros((1, 10, 20), np.uint8)
    mask[:, 2:6, 4:10] = 1
    sample = DetDataSample(metainfo=dict(img_shape=(40, 40), scale_factor=(2, 2), pad_offset=(0, 10)))
    sample.gt_instances = InstanceData(bboxes=torch.tensor([[4.0, 2, 10, 6]]), masks=BitmapMasks(mask, 10, 20))
    _move_truth_to_input(sample)
    truth = sample.gt_instances
    assert truth.bboxes.tolist() == truth.masks.get_bboxes("hbox").tensor.tolist() == [[8, 14, 20, 22]]


def test_it_draws_the_same_noise_each_time_and_leaves_the_generators_alone(demo_runner):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    runner, results = demo_runner("dq-detr_paper_shapes", {"train_cfg.max_epochs": 1}), [{}, {}]
    runner.train()
    for seed, metrics in enumerate(results):
        runner.set_randomness(seed)
        expected = draws()
        runner.set_randomness(seed)
        ValLossHook().after_val_epoch(runner, metrics)
        assert draws() == expected
    assert results[0]["val_loss"] == results[1]["val_loss"]


def test_validation_data_that_the_loss_cannot_take_does_not_end_the_run(demo_runner, capsys):
    runner = demo_runner("dq-detr_shapes")
    runner.train()
    runner.model.bbox_head.loss = lambda *_: {}["gt_keypoints"]
    assert "val_loss" not in runner.val_loop.run()
    assert "val_loss leaves out 12 of its 12 samples. KeyError: 'gt_keypoints'" in capsys.readouterr().out
