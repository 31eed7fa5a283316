"""Each pair of the documented training options works: both on, both off, and either alone."""

import itertools
import math
import uuid

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config

from mmground.toolkit.model_zoo.loading import load_config

FROZEN = {"model.backbone.frozen": True, "model.language_model.frozen": True}
FLIPPED = ["LoadGroundingImage", "LoadAnnotations", dict(type="GroundingFlip", prob=0.5), "PackGroundingInputs"]
OPTIONS = {
    "amp": {"optim_wrapper.type": "AmpOptimWrapper", "optim_wrapper.loss_scale": "dynamic"},
    "cache": {**FROZEN, "feature_cache": dict(root="cache", amp=True)},
    "accumulation": {"optim_wrapper.accumulative_counts": 2},
    "scaled_lr": {"auto_scale_lr": dict(enable=True, base_batch_size=16)},
    "ema": {"default_hooks.ema": dict(type="StepEMAHook", decay=0.5)},
    "trained_only": {"custom_hooks": [dict(type="TrainedWeightsHook")]},
    "with_cp": {"model.language_model.with_cp": True, "activation_checkpointing": ["neck"]},
    "workers": {"train_dataloader.num_workers": 1, "train_dataloader.persistent_workers": True},
    "best": {"default_hooks.checkpoint.save_best": "auto", "default_hooks.checkpoint.rule": "greater"},
    "by_iteration": {"default_hooks.checkpoint.by_epoch": False, "default_hooks.checkpoint.interval": 2},
    "out_dir": {"default_hooks.checkpoint.out_dir": "out"},
    "mirror": {"model.feature_augment": dict(type="MirrorFeatures", channel_dropout=0.1)},
    "flip": {"train_dataloader.dataset.pipeline": [dict(type=s) if isinstance(s, str) else s for s in FLIPPED]},
    "adamw": {"optim_wrapper.optimizer.type": "AdamW", "optim_wrapper.paramwise_cfg.norm_decay_mult": 0.0},
    "pictures": {"default_hooks.visualization.draw": True},
}
# Each option is on in four of six runs. Any two such sets overlap and differ; a seventh run has all options off.
RUNS_WITH = dict(zip(OPTIONS, itertools.combinations(range(6), 4), strict=True))
RUNS = [[name for name in OPTIONS if run in RUNS_WITH[name]] for run in range(7)]
CASES = [  # the models take the runs in turn, and the slow cases give each model every run
    pytest.param(config, names, id="+".join([config, *names]), marks=() if run % 3 == turn else pytest.mark.slow)
    for turn, config in enumerate(["dq-detr_shapes", "dq-detr_paper_shapes", "resc_shapes"])
    for run, names in enumerate(RUNS)
]


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr("mmengine.runner.runner.get_git_hash", lambda: "")
    monkeypatch.setattr(Config, "pretty_text", "")  # yapf takes longer than these runs
    monkeypatch.setattr("mmground.utils.hardware.has_bf16", lambda: True)  # emulation will do at this size

    def runner(config, names, **settings):
        small = {f"{split}_dataloader.dataset.num_images": 2 for split in ("train", "val", "test")}
        small |= {"train_dataloader.batch_size": 4, "train_cfg.max_epochs": 2, "experiment_name": uuid.uuid4().hex}
        chosen = {key: value for name in names for key, value in OPTIONS[name].items()}
        return RUNNERS.build(load_config(config, small | chosen | settings))

    return runner


@pytest.mark.parametrize(("config", "names"), CASES)
def test_options_train_resume_and_test_together(build, tmp_path, config, names):
    folder, by_iteration = tmp_path / ("out" if "out_dir" in names else "") / "run", "by_iteration" in names
    middle, last = ("iter_2.pth", "iter_4.pth") if by_iteration else ("epoch_1.pth", "epoch_2.pth")
    straight = build(config, names, work_dir="run")
    straight.train()
    assert math.isfinite(straight.message_hub.get_scalar("train/loss").mean())

    resumed = build(config, names, work_dir="fork", resume=True, load_from=str(folder / middle))
    resumed.train()
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)

    tested = build(config, names, work_dir="test")
    tested.load_checkpoint(str(folder / middle))
    assert not torch.equal(*(next(runner.model.bbox_head.parameters()) for runner in (tested, straight)))
    tested.load_checkpoint(str(folder / last))
    torch.testing.assert_close(tested.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    validated = straight.val()
    assert validated.pop("val_loss") > 0
    assert tested.test() == pytest.approx(validated, abs=2)  # the cache holds half precision
