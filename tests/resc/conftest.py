import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

import resc  # noqa: F401


@pytest.fixture(autouse=True)
def _scope_and_seed():
    init_default_scope("mmdet")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def small_model(repo):
    """Builds the demo's model, with dotted overrides of its config."""
    demo = Config.fromfile(repo / "configs/demo/resc_shapes.py")

    def build(overrides=()):
        config = Config({"model": demo.to_dict()["model"]})
        config.merge_from_dict({f"model.{key}": value for key, value in dict(overrides).items()})
        return MODELS.build(config.model)

    return build


@pytest.fixture(scope="session")
def make_sample():
    def make(text, boxes=(), labels=None, side=64, **metainfo):
        sample = DetDataSample(metainfo={"text": text, "img_shape": (side, side), **metainfo})
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
            labels=torch.tensor(labels or [0] * len(boxes), dtype=torch.long),
        )
        return sample

    return make
