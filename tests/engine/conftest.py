import copy
import uuid

import pytest
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS
from torch import nn

import mmground.register  # noqa: F401


@MODELS.register_module()
class ToyParts(BaseModel):
    """A regression model with a detector's module names, and a frozen part."""

    def __init__(self, width=2):
        super().__init__()
        self.stem = nn.Linear(2, 2).requires_grad_(False)
        self.backbone = nn.Linear(2, width)
        self.language_model = nn.Sequential()
        self.language_model.add_module("backbone", nn.Linear(width, 2))
        self.bbox_head = nn.Linear(2, 1)

    def forward(self, inputs, mode):
        output = self.bbox_head(self.language_model(self.backbone(self.stem(torch.stack(inputs)))))
        self.dtype = output.dtype
        if mode == "loss":
            return {"loss": (output.float() - 1).square().mean()}
        return [{"bias": self.bbox_head.bias.item()}] * len(inputs)


@DATASETS.register_module()
class ToyPoints(torch.utils.data.Dataset):
    metainfo = {}  # noqa: RUF012

    def __init__(self, size):
        self.points = torch.randn(size, 2, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"inputs": self.points[index]}


@METRICS.register_module()
class ToyBias(BaseMetric):
    default_prefix = "toy"

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return results[0]


@HOOKS.register_module()
class ToyRecorder(Hook):
    """Keeps, by iteration, the rates that it used and the head's bias after it."""

    def before_run(self, runner):
        runner.rates, runner.biases = {}, {}

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.rates[runner.iter] = {g["name"]: g["lr"] for g in runner.optim_wrapper.optimizer.param_groups}

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.biases[runner.iter] = runner.model.bbox_head.bias.item()


@pytest.fixture
def toy_runner(repo, tmp_path, monkeypatch):
    """Builds a `GroundingRunner` of the toy model from a shipped schedule and `--cfg-options`-style overrides."""
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr("mmengine.runner.runner.get_git_hash", lambda: "")
    monkeypatch.setattr(Config, "pretty_text", "")  # yapf takes longer than these runs

    def build(options=(), schedule="dq-detr_24e", size=8, batch=2, folder="run"):
        cfg = Config.fromfile(repo / "configs/_base_/default_runtime.py")
        cfg.merge_from_dict(Config.fromfile(repo / f"configs/_base_/schedules/{schedule}.py").to_dict())
        loader = dict(
            batch_size=batch, dataset=dict(type="ToyPoints", size=size), sampler=dict(type="ImageGroupSampler")
        )
        cfg.merge_from_dict(
            dict(
                model=dict(type="ToyParts"),
                work_dir=str(tmp_path / folder),
                randomness=dict(seed=0),
                custom_hooks=[dict(type="ToyRecorder")],
                **{f"{split}_dataloader": loader for split in ("train", "val", "test")},
                **{f"{split}_evaluator": dict(type="ToyBias") for split in ("val", "test")},
            )
        )
        del cfg.default_hooks.visualization
        cfg.default_hooks.checkpoint.max_keep_ckpts = -1
        cfg.visualizer.name = cfg.experiment_name = uuid.uuid4().hex  # mmengine shares loggers and hubs by name
        cfg.merge_from_dict(copy.deepcopy(dict(options)))  # merging takes `_delete_` out
        return RUNNERS.build(cfg)

    return build
