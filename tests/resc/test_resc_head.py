"""`ReSCHead` under a detector that knows only its `loss` and `predict`."""

import inspect

import pytest
import torch

from dq_detr import DualQueryHead
from mmground.errors import GroundingError
from resc import ReSCHead

TEXT, PHRASES = "the red circle left of the square", [[[0, 14]], [[23, 33]]]
BOXES = [[2, 4, 20, 22], [30, 30, 50, 52]]


def encoded(model, pixels, samples):
    tokens = model.tokenizer([sample.text for sample in samples], ["a text"] * len(samples))
    return model.encode_images(pixels, samples), tokens.encoded(model.encode_tokens(tokens))


@pytest.mark.parametrize("method", ["loss", "predict"])
def test_both_heads_are_called_alike(method):
    assert inspect.signature(getattr(ReSCHead, method)) == inspect.signature(getattr(DualQueryHead, method))


@torch.no_grad()
def test_on_expressions_the_head_alone_equals_the_detector(small_model, make_sample):
    model, pixels = small_model().eval(), torch.randn(2, 3, 64, 64)
    meta = dict(ori_shape=(100, 128), scale_factor=(0.5, 0.5), pad_offset=(0, 7))
    samples = [make_sample(TEXT, BOXES, **meta), make_sample("circle", BOXES[:1], tokens_positive=[[[0, 6]]], **meta)]
    inputs = encoded(model, pixels, samples)
    torch.testing.assert_close(model.bbox_head.loss(*inputs, samples), model.loss(pixels, samples))
    for found, sample in zip(model.bbox_head.predict(*inputs, samples), model.predict(pixels, samples), strict=True):
        torch.testing.assert_close(found.bboxes, sample.pred_instances.bboxes)
        assert found.spans == sample.pred_instances.spans


def test_each_phrase_learns_its_own_box_in_a_padded_batch(small_model, make_sample):
    model = small_model().eval()
    meta = dict(tokens_positive=PHRASES, side=56, batch_input_shape=(64, 64))
    samples = [make_sample(TEXT, BOXES[::-1], [1, 0], **meta)]
    with torch.no_grad():
        inputs = encoded(model, torch.randn(1, 3, 64, 64), samples)
    head, optimizer = model.bbox_head, torch.optim.Adam(model.bbox_head.parameters(), 5e-3)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / 120)
        optimizer.zero_grad()
        losses = head.loss(*inputs, samples)
        (losses["loss_conf"] + losses["loss_bbox"]).backward()
        optimizer.step()
    (found,) = head.predict(*inputs, samples, rescale=False)
    order = found.labels.argsort()
    torch.testing.assert_close(found.bboxes[order], torch.tensor(BOXES).float(), atol=1.5, rtol=0)
    assert [found.label_names[row] for row in order] == ["the red circle", "the square"]


def test_a_phrase_without_a_token_is_named(small_model, make_sample):
    model, samples = small_model(), [make_sample("red  circle", BOXES[:1], tokens_positive=[[[3, 5]]], img_id="odd")]
    with pytest.raises(GroundingError, match="sample 'odd'"):
        model.bbox_head.loss(*encoded(model, torch.randn(1, 3, 64, 64), samples), samples)
