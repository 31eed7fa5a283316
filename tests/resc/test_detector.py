import pytest
import torch
from mmdet.registry import MODELS

from mmground.errors import GroundingError
from resc import AverageSubQuery
from resc.targets import prompt_targets

TEXT, PHRASES = "the red circle left of the square", [[[0, 14]], [[23, 33]]]
BOXES = [[2, 4, 20, 22], [30, 30, 50, 52]]
ANCHORS = {"anchors": [(100, 100), (200, 200)]}
VARIANTS = {
    "learner": {},
    "one round": {"bbox_head.rounds.num_rounds": 1},
    "five rounds": {"bbox_head.rounds.num_rounds": 5, "bbox_head.rounds.refine_last": True},
    "conv-lstm": {"bbox_head.conv_lstm": True, "bbox_head.round_heads": None},
    "concat-conv": {"bbox_head.rounds.fusion.type": "ConcatConvFusion"},
    "dense": {
        "bbox_head.boxes": {"_delete_": True, "type": "DenseBoxes"},
        "bbox_head.rounds.refine.type": "StripRefine",
        "neck.type": "AttentionNeck",
        "neck.attention_layers": 1,
    },
    "one-stage": {
        "bbox_head": dict(_delete_=True, type="OneStageHead", embed_dims=48, text_dims=32, num_levels=1, boxes=ANCHORS)
    },
    **{
        name: {
            "bbox_head.rounds.sub_query": {"_delete_": True, "type": f"{name}SubQuery"},
            "bbox_head.round_heads": None,
        }
        for name in ("Average", "PerWord", "SingleHead", "MultiHead", "Spatial")
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_trains_all_weights_and_predicts(name, small_model, make_sample):
    model, pixels = small_model({**VARIANTS[name], "test_cfg.with_rounds": True}), torch.randn(2, 3, 64, 64)
    for boxes in (BOXES, []):
        samples = [make_sample(TEXT, boxes, [0, 1][: len(boxes)], tokens_positive=PHRASES), make_sample("circle")]
        model.zero_grad()
        total = sum(model.loss(pixels, samples).values())
        total.backward()
        assert (total > 0) == bool(boxes)
        assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
    with torch.no_grad():
        given, bare = (sample.pred_instances for sample in model.eval().predict(pixels, samples))
        alone = model.predict(pixels[1:], [make_sample("circle")])[0].pred_instances
    assert sorted(given.label_names) == ["the red circle", "the square"]
    assert given.scores[0] >= given.scores[1]
    assert given.phrase_scores.argmax(1).tolist() == given.labels.tolist()
    torch.testing.assert_close(given.heat_maps.sum((2, 3)), torch.ones(given.word_attention.shape[:2]))
    assert bare.spans == [[[0, 6]]]
    assert "phrase_scores" not in bare
    torch.testing.assert_close(bare.bboxes, alone.bboxes, atol=0.01, rtol=0)


def test_a_user_adds_a_variant_by_registering_one_class(small_model, make_sample):
    @MODELS.register_module()
    class HalfSubQuery(AverageSubQuery):
        def forward(self, state):
            return super().forward(state) / 2

    model = small_model({"bbox_head.rounds.sub_query": {"_delete_": True, "type": "HalfSubQuery"}})
    head_map, attention = model(torch.randn(1, 3, 64, 64), [make_sample("red circle")], mode="tensor")
    assert head_map.shape == (1, 45, 8, 8)
    assert attention[0].tolist() == [[0, 0.25, 0.25, 0]] * 3


def test_detached_round_heads_leave_the_rounds_alone(small_model, make_sample):
    model = small_model()
    model.loss(torch.randn(1, 3, 64, 64), [make_sample(TEXT, BOXES[:1])])["loss_rounds"].backward()
    reached = [key for key, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert reached == ["bbox_head.round_heads.0", "bbox_head.round_heads.1"]


def test_targets_are_hulls_and_a_repeated_query_counts_twice(make_sample):
    both = make_sample(TEXT, BOXES, [1, 1], tokens_positive=PHRASES)
    targets = prompt_targets([both] * 3, [["a", "b"]] * 3, image_of=[0, 0, 1])
    assert targets.rows.tolist() == [1, 5]
    assert targets.boxes.tolist() == [[2, 4, 50, 52]] * 2
    assert targets.weights.tolist() == pytest.approx([2 / 3, 1 / 3])


def test_several_boxes_for_a_query_come_best_first(small_model, make_sample):
    model = small_model({"test_cfg.boxes_per_query": 5}).eval()
    found = model.predict(torch.randn(1, 3, 64, 64), [make_sample(TEXT, tokens_positive=PHRASES)])[0].pred_instances
    assert found.labels.bincount().tolist() == [5, 5]
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"boxes": [[0, 0, float("nan"), 9]]}, "not finite"),
        ({"boxes": BOXES, "labels": [0, 2], "tokens_positive": PHRASES}, "not the index of a phrase"),
        ({"tokens_positive": [[[30, 99]]]}, "99"),
        ({"text": "red " * 200}, "past the limit of 128"),
    ],
)
def test_bad_samples_are_named(fields, cause, small_model, make_sample):
    with pytest.raises(GroundingError, match=f"sample 'odd'.*{cause}"):
        small_model().loss(torch.randn(1, 3, 64, 64), [make_sample(**{"text": TEXT, **fields}, img_id="odd")])


def test_a_nan_in_the_network_names_the_sample(small_model, make_sample):
    pixels, samples = torch.full((1, 3, 64, 64), torch.nan), [make_sample(TEXT, BOXES[:1], img_id="odd")]
    model = small_model()
    with pytest.raises(GroundingError, match=r"sample 'odd'.*not finite"):
        model.loss(pixels, samples)
    with pytest.raises(GroundingError, match=r"sample 'odd'.*not finite"):
        model.eval().predict(pixels, samples)
