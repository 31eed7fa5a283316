import pytest
import torch
from mmengine.config import Config, ConfigDict

import dq_detr  # noqa: F401

# isort: split
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

NARROW = dict(embed_dims=32, num_layers=2, num_heads=4, feedforward_dims=48, dropout=0.0)


@pytest.fixture(scope="session")
def narrow(repo):
    """Overrides that make a config of the paper small, and free of downloads."""
    text = Config.fromfile(repo / "configs/demo/dq-detr_shapes.py").model.language_model
    return dict(
        backbone=dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None),
        neck=dict(in_channels=[64], out_channels=32),
        language_model=dict(text, name=None),
        encoder=NARROW,
        bbox_head=dict(NARROW, num_queries=6),
    )


@pytest.fixture(scope="session")
def build(repo, narrow):
    """The paper's model, narrow, or the demo's, with overrides such as {"bbox_head.dual_queries": False}."""
    init_default_scope("mmdet")
    paper = Config.fromfile(repo / "configs/_base_/models/dq-detr_r50.py")
    paper.merge_from_dict(dict(model=narrow))
    demo = Config.fromfile(repo / "configs/demo/dq-detr_shapes.py")

    def build(overrides=None, kind="paper"):
        cfg = Config(ConfigDict((paper if kind == "paper" else demo).model).to_dict())
        cfg.merge_from_dict(overrides or {})
        torch.manual_seed(0)
        return MODELS.build(cfg.to_dict())

    return build


@pytest.fixture(scope="session")
def sample():
    def sample(text="two red circles left of the square", shape=(64, 96), boxes=3, phrases=None, img_id="a"):
        phrases = [[[0, 15]], [[24, 34]]] if phrases is None else phrases
        meta = dict(text=text, tokens_positive=phrases, img_shape=shape, ori_shape=shape, img_id=img_id)
        result = DetDataSample(metainfo=meta)
        corners = torch.tensor([[2.0, 4, 20, 30], [22, 30, 40, 60], [40, 10, 60, 28]])
        result.gt_instances = InstanceData(bboxes=corners[:boxes], labels=torch.tensor([0, 0, 1])[:boxes])
        return result

    return sample
