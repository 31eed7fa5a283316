"""A run that is stopped inside an epoch and resumed equals one that is not."""

import copy
import uuid

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.hooks import Hook

from mmground.toolkit.model_zoo.loading import load_config

EVERY_TWO = {"default_hooks.step_checkpoint.interval": 2}
MMENGINES_OWN = {"default_hooks.checkpoint.by_epoch": False, "default_hooks.checkpoint.interval": 2}
BY_STEPS = {**MMENGINES_OWN, "train_cfg": dict(_delete_=True, type="IterBasedTrainLoop", max_iters=12)}
ENDLESS = {"train_dataloader.sampler.type": "InfiniteSampler"}
NO_VALIDATION = dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))


class Preempted(Exception):
    pass


class Watcher(Hook):
    """Keeps each step's samples and pixels, and ends the run before the iteration `stop`."""

    def __init__(self, stop=None):
        self.stop, self.seen = stop, {}

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.stop:
            raise Preempted
        names = [sample.img_id for sample in data_batch.get("data_samples", ())]
        self.seen[runner.iter] = (names, torch.stack(data_batch["inputs"]).float().sum().item())


def train(runner, stop=None):
    runner.register_hook(watcher := Watcher(stop))
    if stop is None:
        runner.train()
    else:
        with pytest.raises(Preempted):
            runner.train()
    return watcher.seen


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("*.pth"))


@pytest.fixture
def noisy_runner(tmp_path, monkeypatch):
    """The paper's DQ-DETR with augmentation, dropout, denoising and an average: two epochs of six steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")  # yapf takes longer than these runs

    def build(folder, options):
        own = {
            "train_dataloader.dataset.num_images": 6,
            "train_dataloader.batch_size": 4,
            "train_cfg.max_epochs": 2,
            "model.encoder.dropout": 0.1,
            "custom_hooks": [dict(type="StepEMAHook", decay=0.5)],
            **NO_VALIDATION,
        }
        cfg = load_config("dq-detr_paper_shapes", {"work_dir": folder, "experiment_name": uuid.uuid4().hex, **own})
        cfg.merge_from_dict(copy.deepcopy(options))  # merging takes `_delete_` out
        cfg.train_dataloader.dataset.pipeline.insert(2, dict(type="RandomSaturationValue"))
        return RUNNERS.build(cfg)

    return build


@pytest.mark.parametrize(
    ("options", "stop", "start"),
    [
        (EVERY_TWO, 3, 2),
        ({**EVERY_TWO, "train_dataloader.num_workers": 2, "train_dataloader.sampler.type": "DefaultSampler"}, 11, 10),
        ({**EVERY_TWO, "optim_wrapper.accumulative_counts": 3}, 10, 9),
        (MMENGINES_OWN, 9, 8),
        (MMENGINES_OWN, 7, 6),
        (BY_STEPS, 9, 8),
        ({**BY_STEPS, **ENDLESS, "train_dataloader.num_workers": 1}, 9, 8),
        ({**EVERY_TWO, **ENDLESS}, 9, 8),
    ],
    ids=[
        *("first epoch", "workers", "accumulation", "by iterations", "at an epoch's last step"),
        *("loop of iterations", "loop of iterations, endless sampler", "epochs of an endless sampler"),
    ],
)
def test_a_resumed_run_sees_the_same_samples_and_ends_with_the_same_weights(noisy_runner, options, stop, start):
    straight = noisy_runner("straight", options)
    expected = train(straight)
    train(noisy_runner("stopped", options), stop)
    resumed = noisy_runner("stopped", {**options, "resume": True, "randomness.seed": None})  # as in the papers' configs
    assert train(resumed) == {step: expected[step] for step in range(start, 12)}
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert len({name for step in range(6) for name in expected[step][0]}) == 24
    assert expected[0][0] != expected[6][0]


def test_only_the_latest_checkpoint_of_an_unfinished_epoch_is_kept(toy_runner, tmp_path):
    options = {**EVERY_TWO, "train_cfg.max_epochs": 2}
    train(toy_runner(options, size=12), stop=11)
    assert checkpoints_in(tmp_path / "run") == ["epoch_1.pth", "epoch_1_plus_4.pth"]
    (tmp_path / "run/last_checkpoint").unlink()
    assert min(train(toy_runner({**options, "resume": True}, size=12))) == 10
    assert checkpoints_in(tmp_path / "run") == ["epoch_1.pth", "epoch_2.pth"]


@pytest.mark.parametrize(
    "length",
    [{"train_cfg.max_epochs": 1}, {**MMENGINES_OWN, "train_cfg": dict(_delete_=True, by_epoch=False, max_iters=6)}],
    ids=["epochs", "iterations"],
)
def test_skipped_batches_are_not_loaded(toy_runner, monkeypatch, length):
    options = {**EVERY_TWO, **length, **NO_VALIDATION, "param_scheduler": None}
    train(toy_runner(options, size=12), stop=5)
    resumed, loaded = toy_runner({**options, "resume": True}, size=12), []
    kind = type(resumed.train_dataloader.dataset)
    monkeypatch.setattr(kind, "__getitem__", lambda self, index: loaded.append(index) or {"inputs": self.points[index]})
    train(resumed)
    assert len(loaded) == 4


def test_at_another_batch_size_the_unfinished_epoch_starts_anew(toy_runner, capsys):
    options = {**EVERY_TWO, "train_cfg.max_epochs": 2}
    train(toy_runner(options, size=12), stop=9)
    assert list(train(toy_runner({**options, "resume": True}, size=12, batch=4))) == [3, 4, 5]
    assert "epoch 2 runs from its start" in capsys.readouterr().out
