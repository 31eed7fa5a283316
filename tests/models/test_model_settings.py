"""Each setting in `train_cfg` and `test_cfg` takes effect or is refused."""

from typing import Any, ClassVar

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope

import mdetr  # noqa: F401
import open_vocab  # noqa: F401
import resc  # noqa: F401
from dq_detr import DQDETR
from mmground import GroundingError

PARTS = {
    "DQDETR": dict(encoder={}),
    "MDETR": dict(encoder={}),
    "ReSC": {},
    "OpenDQDETR": dict(text_neck={}, encoder={}),
    "OpenReSC": dict(text_neck={}, encoder={}, bbox_head={}, data_preprocessor=dict(type="DetDataPreprocessor")),
    "ZeroShotPeer": dict(name="unread"),
    "DualQueryHead": {},
    "ProposalHead": {},
    "ReSCHead": dict(boxes={}),
    "OneStageHead": dict(boxes={}),
}


@pytest.fixture(scope="module")
def build(repo):
    init_default_scope("mmdet")
    demos = {name: Config.fromfile(repo / f"configs/demo/{name}_shapes.py").model for name in ("dq-detr", "resc")}
    return lambda name, **changes: MODELS.build({**demos[name], **changes}).eval()


@torch.no_grad()
def predicted(model, text, **metainfo):
    sample = DetDataSample(metainfo={"text": text, "img_shape": (64, 64), **metainfo})
    return model.predict(torch.zeros(1, 3, 64, 64), [sample])[0].pred_instances


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize(("group", "key"), [("train_cfg", "assigner"), ("test_cfg", "score_thr")])
def test_a_setting_that_nothing_reads_is_refused(name, group, key, build):
    with pytest.raises(GroundingError, match=f"{name} has no setting `{group}.{key}`; its {group} takes"):
        MODELS.build({"type": name, **PARTS[name], group: {key: dict(type="HungarianAssigner")}})


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("dq-detr", dict(mode="detect"), "'grounding' or 'detection'"),
        ("dq-detr", dict(max_per_img=-1), "greater than 0"),
        ("dq-detr", dict(split_lists="perhaps"), "boolean"),
        ("dq-detr", dict(boxes_per_query=3), "takes split_lists, mode, max_per_img"),
        ("resc", dict(look_again=True), "takes split_lists, boxes_per_query, with_rounds"),
    ],
)
def test_a_refusal_says_what_is_allowed(name, settings, cause, build):
    with pytest.raises(GroundingError, match=cause):
        build(name, test_cfg=settings)


def test_max_per_img_holds_for_sentences_lists_and_classes(build):
    model = build("dq-detr", test_cfg=dict(max_per_img=3, split_lists=True))
    classes = dict(tokens_positive=[[[0, 3]], [[6, 10]]], class_prompts=["red", "blue"])
    found = predicted(model, "red"), predicted(model, "red . blue"), predicted(model, "red . blue", **classes)
    assert list(map(len, found)) == [3, 3, 3]


@pytest.mark.parametrize(("splits", "count"), [(None, 2), (False, 1), ("false", 1)])
def test_resc_splits_lists_unless_told_not_to(splits, count, build):
    assert len(predicted(build("resc", test_cfg=dict(split_lists=splits)), "red . blue")) == count


def test_a_subclass_lists_its_own_settings(build):
    class Mine(DQDETR):
        train_settings: ClassVar = {"assigner": Any}
        test_settings: ClassVar = {**DQDETR.test_settings, "score_thr": float}

    model = build("dq-detr", type=Mine, train_cfg=dict(assigner=dict(type="Any")), test_cfg=dict(score_thr=0.3))
    assert (model.train_cfg.assigner.type, model.test_cfg.score_thr) == ("Any", 0.3)
    with pytest.raises(GroundingError, match="max_per_img, score_thr"):
        build("dq-detr", type=Mine, test_cfg=dict(score_threshold=0.3))


def test_mdetr_takes_an_encoder_that_leaves_the_image_alone(build):
    sizes = dict(embed_dims=64, num_heads=2, feedforward_dims=32, num_layers=1, num_queries=4)
    model = build("dq-detr", type="MDETR", bbox_head=None, **sizes)
    assert not model.encoder.update_image and len(predicted(model, "red . blue")) == 8
