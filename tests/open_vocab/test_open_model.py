"""dq-detr-open on scikit-image's photographs. The boxes here are model-labelled."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from PIL import Image
from skimage import data

from mmground import GroundingInferencer
from mmground.scoring.boxes import box_iou
from mmground.toolkit.deploy.export.bundle import export_model
from mmground.toolkit.inference.exported import ExportedInferencer
from mmground.toolkit.model_zoo.loading import build_model, config_scope, load_config

CUP, SPOON, HELMET = (170, 15, 412, 305), (322, 65, 425, 328), (278, 343, 505, 512)


def shown(inferencer, image, text=None, **options):
    return inferencer(image, text, threshold=inferencer.score_threshold, **options)["predictions"][0]["predictions"]


def overlap(item, box):
    return box_iou(np.array([item["box"]]), np.array([box]))[0, 0]


def test_it_finds_the_phrases_and_leaves_out_what_is_absent(open_model):
    found = {
        item["phrase"]: item
        for item in reversed(shown(open_model, data.coffee(), "A spoon lies beside a cup and a laptop."))
    }
    assert set(found) == {"A spoon", "a cup"}
    assert overlap(found["A spoon"], SPOON) > 0.5 and overlap(found["a cup"], CUP) > 0.5


@pytest.mark.parametrize("wording", ["the cup on the {}", "{} cup", "the {}most cup"])
def test_it_tells_left_from_right(open_model, wording):
    pair = np.concatenate([data.coffee()] * 2, 1)
    left, right = (shown(open_model, pair, wording.format(side))[0] for side in ("left", "right"))
    assert overlap(left, CUP) > 0.5 and overlap(right, np.add(CUP, [600, 0, 600, 0])) > 0.5


@pytest.mark.parametrize(("text", "count"), [("one cup", 1), ("Two cups", 2)])
def test_a_count_gives_that_many_boxes(open_model, text, count):
    assert len(shown(open_model, np.concatenate([data.coffee()] * 2, 1), text)) == count


def test_a_long_phrase_keeps_its_head(open_model):
    text = "a cup of very strong dark freshly brewed hot italian espresso roast coffee drink mix"
    cut, whole = open_model.model.text_neck.vectors_of([text.removesuffix(" mix"), text])
    torch.testing.assert_close(whole, cut)
    assert overlap(open_model(data.coffee(), text, threshold=0)["predictions"][0]["predictions"][0], CUP) > 0.5


def test_a_class_depends_on_no_other_and_a_thousand_names_work(open_model):
    alone = shown(open_model, data.astronaut(), classes=["helmet"])
    assert overlap(alone[0], HELMET) > 0.5
    for names in (["woman", "helmet"], [*(f"item {n}" for n in range(998)), "helmet", "hot dog"]):
        found = shown(open_model, data.astronaut(), classes=names)
        assert {item["label"] for item in found} <= set(names)
        own = [[*item["box"], item["score"]] for item in found if item["label"] == "helmet"]
        np.testing.assert_allclose(own, [[*item["box"], item["score"]] for item in alone], atol=1e-2)


@pytest.mark.parametrize("text", ["woman . helmet .", "woman\nhelmet", "space_suit . helmet . flag"])
def test_no_phrase_crosses_a_separator(open_model, text):
    phrases = {
        item["phrase"] for item in open_model(data.astronaut(), text, threshold=0)["predictions"][0]["predictions"]
    }
    assert phrases <= {"woman", "helmet", "space_suit", "flag"}
    assert "helmet" in {item["phrase"] for item in shown(open_model, data.astronaut(), text)}


@pytest.mark.parametrize("question", [{"text": "coins"}, {"classes": ["coin"]}])
def test_a_crowd_gets_a_box_each_and_no_repeats(open_model, question):
    boxes = np.array([item["box"] for item in shown(open_model, data.coins(), **question)])
    assert 22 <= len(boxes) <= 25 and np.triu(box_iou(boxes, boxes), 1).max() < 0.5  # it shows 24


def many_coins():
    """One photographed coin, 121 times."""
    return np.tile(data.coins()[158:236, 308:386], (11, 11))


def test_a_class_gets_more_boxes_than_a_sentence_has_queries(open_model):
    found = open_model(many_coins(), classes=["coin", "cat"], threshold=0.02)["predictions"][0]["predictions"]
    centres = {(int(x1 + x2) // 156, int(y1 + y2) // 156) for x1, y1, x2, y2 in (item["box"] for item in found)}
    assert len(centres) == 121


def test_a_text_that_starts_with_an_equals_sign_is_a_sentence(open_model):
    assert {"a cup", "a spoon"} <= {item["phrase"] for item in shown(open_model, data.coffee(), "= a cup and a spoon")}


@pytest.mark.parametrize("count", [10, 11, 13])
def test_every_prompt_reads_the_first_word_of_a_long_class(open_model, count):
    neck = open_model.model.text_neck
    texts = []
    hook = neck.phrase_encoder.model.text_model.register_forward_pre_hook(
        lambda _, __, given: texts.append(neck.tokenizer.backend.decode(given["input_ids"][0].tolist())),
        with_kwargs=True,
    )
    with hook:
        neck.vectors_of(["blue" + " cup" * (count - 1)], are_classes=True)
    assert [text.split().count("cup") + text.split().count("blue") for text in texts] == [count, count]
    assert texts[1].startswith("a photo of a") == (count == 10)


def test_its_export_gives_the_same_answers(open_model, tmp_path, repo):
    export_model(open_model.model, open_model.cfg, tmp_path)
    Image.fromarray(data.coffee()).save(photo := tmp_path / "coffee.png")
    texts = ["A spoon lies beside a cup.", "the saucer"]
    lines = subprocess.check_output([sys.executable, repo / "examples/onnx/ground.py", tmp_path, photo, *texts])
    for line, wanted in zip(lines.splitlines(), open_model(photo, texts, threshold=0)["predictions"], strict=True):
        ours, theirs = json.loads(line)["predictions"][0], wanted["predictions"][0]
        assert ours["phrase"] == theirs["phrase"] and ours["box"] == pytest.approx(theirs["box"], abs=0.5)
    classes = ["cat", "coin", "an old round coin of silver that lies flat on a dark table among many others"]
    models = ExportedInferencer(tmp_path), open_model
    for question in ({"classes": classes}, {"texts": "every coin but the largest"}, {"texts": "second from left"}):
        ours, theirs = (
            each(many_coins(), **question, threshold=0.02)["predictions"][0]["predictions"] for each in models
        )
        np.testing.assert_allclose(*([item["score"] for item in each] for each in (ours, theirs)), atol=1e-3)
        assert ours and [item.get("subject") for item in ours] == [item.get("subject") for item in theirs]


@pytest.mark.slow
def test_the_fast_path_agrees(open_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MMGROUND_CACHE", str(tmp_path))
    fast = GroundingInferencer.from_model(open_model.model, open_model.cfg, fast=True)
    assert overlap(shown(fast, data.coffee(), "a cup")[0], shown(open_model, data.coffee(), "a cup")[0]["box"]) > 0.95
    pair = np.concatenate([data.astronaut(), np.dstack([data.camera()] * 3)], 1)
    assert shown(fast, pair, "the person taking a picture")[0]["box"][0] > 480  # which needs the re-ranker
    assert not any(choice.refused for choice in fast.stages.choices.values())


def test_another_proposer_trains_without_a_cache_on_images_of_two_shapes(tmp_path):
    """A small OWLv2 with random weights."""
    from mmdet.registry import DATASETS
    from transformers import AutoTokenizer, Owlv2Config, Owlv2ForObjectDetection

    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    vision = dict(sizes, image_size=96, patch_size=16)
    Owlv2ForObjectDetection(Owlv2Config(text_config=sizes, vision_config=vision, projection_dim=32)).save_pretrained(
        tmp_path
    )
    AutoTokenizer.from_pretrained("google/owlvit-base-patch32").save_pretrained(tmp_path)
    places = ("backbone", "language_model.tokenizer", "text_neck.phrase_encoder")
    options = {
        f"model.{place}.{key}": value
        for place in places
        for key, value in (("name", str(tmp_path)), ("revision", None))
    }
    cfg = load_config("dq_detr/dq-detr_open", {**options, "model.neck.in_channels": 32})
    cfg.train_pipeline[2].update(long_side=96, min_short_side=48, step=16)
    lines = []
    for name, image in (("cup", data.coffee()), ("helmet", data.astronaut())):
        Image.fromarray(image).save(tmp_path / f"{name}.png")
        lines.append(
            json.dumps(
                {"image": f"{name}.png", "text": f"see a {name}", "phrases": [{"text": f"a {name}", "boxes": [CUP]}]}
            )
        )
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    model = build_model(cfg).train()
    with config_scope(cfg):
        dataset = DATASETS.build(
            dict(type="GroundingDataset", ann_file=str(tmp_path / "data.jsonl"), pipeline=cfg.train_pipeline)
        )
    loss = sum(model(**model.data_preprocessor(pseudo_collate([dataset[0], dataset[1]]), True), mode="loss").values())
    loss.backward()
    assert torch.isfinite(loss) and model.neck.project[0].weight.grad.abs().sum() > 0
    assert all(parameter.grad is None for parameter in model.backbone.parameters())
