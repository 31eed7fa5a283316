"""Against the matches, losses and gradients of the authors' training code."""

import json

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from mdetr.losses import MDETRCriterion, of_tokens
from mmground.models.matching import PhraseBoxMatcher, losses_by_layer
from mmground.models.targets import build_targets
from mmground.models.tokenization import TextTokenizer, hub_backend


def as_sample(caption, boxes_xyxy, tokens_positive, shape=(480, 640)):
    sample = DetDataSample(metainfo={"text": caption, "tokens_positive": tokens_positive, "img_shape": shape})
    boxes = torch.tensor(boxes_xyxy).reshape(-1, 4)
    sample.gt_instances = InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)))
    return sample


def test_matches_losses_and_gradients_are_the_authors(real_data):
    folder = real_data / "training/mdetr_training"
    batch, wanted = np.load(folder / "batch.npz"), json.loads((folder / "expected.json").read_text())
    samples = [as_sample(**sample) for sample in wanted["samples"]]
    tokens = TextTokenizer(*hub_backend("FacebookAI/roberta-base"))([sample.text for sample in samples])
    targets = build_targets(samples, tokens.encoded(torch.zeros(3, 19, 1)))
    assert tokens.ids.tolist() == batch["input_ids"].tolist()
    assert targets.tokens[targets.is_real].tolist() == batch["positive_map"][:, :19].astype(bool).tolist()

    names = ("logits", "boxes", "proj_queries", "proj_tokens")
    logits, boxes, *vectors = inputs = [torch.tensor(batch[name], requires_grad=True) for name in names]
    log_probabilities = of_tokens(logits.log_softmax(-1), 19)
    matches = PhraseBoxMatcher(sum_tokens=True)(boxes, log_probabilities, targets)
    for key, found in (("queries", matches.query), ("targets", matches.target)):
        assert found.tolist() == [[index for caption in layer for index in caption[key]] for layer in wanted["matches"]]

    losses = losses_by_layer(MDETRCriterion()(boxes, log_probabilities, vectors, targets, matches), targets.count)
    ours = {"soft_token": "token", "l1": "bbox", "giou": "iou", "contrastive_align": "contrastive"}
    expected = {
        f"{prefix}loss_{ours[name]}": wanted["settings"]["weights"][name] * value
        for prefix, layer in zip(("d0.", "d1.", ""), wanted["losses"], strict=True)
        for name, value in layer.items()
    }
    assert {name: value.item() for name, value in losses.items()} == pytest.approx(expected, rel=1e-5)
    sum(losses.values()).backward()
    for name, tensor in zip(names, inputs, strict=True):
        gradient = batch[f"grad_{name}"]
        np.testing.assert_allclose(tensor.grad, gradient, rtol=1e-5, atol=1e-5 * np.abs(gradient).max())


@pytest.mark.parametrize("boxes", [[[4.0, 4, 30, 40]], []])
@pytest.mark.parametrize("amp", [False, True])
def test_the_r50_config_gives_every_trained_weight_a_gradient(repo, boxes, amp):
    init_default_scope("mmdet")
    cfg = Config.fromfile(repo / "configs/mdetr/mdetr_r50_200-queries_4xb4-24e_flickr30k.py")
    sizes = dict(embed_dims=32, num_layers=2, num_heads=4, feedforward_dims=48)
    narrow = dict(
        backbone=dict(depth=18, stem_channels=8, base_channels=8, init_cfg=None),
        neck=dict(in_channels=[64], out_channels=32),
        language_model=dict(Config.fromfile(repo / "configs/demo/dq-detr_shapes.py").model.language_model, name=None),
        encoder=sizes,
    )
    cfg.merge_from_dict(dict(model=narrow | sizes))
    model = MODELS.build(cfg.model).train()
    with torch.autocast("cpu", enabled=amp):
        losses = model.loss(torch.randn(1, 3, 64, 64), [as_sample("a red circle", boxes, [[(2, 12)]], (64, 64))])
    assert model.matcher.sum_tokens and {"d0.loss_token", "loss_contrastive"} < losses.keys()
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
