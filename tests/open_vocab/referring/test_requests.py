"""Requests to dq-detr-open, about a row of cups. The boxes here are model-labelled."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from mmdet.registry import RUNNERS
from PIL import Image
from skimage import data

from mmground import GroundingInferencer
from mmground.scoring.boxes import box_iou
from mmground.toolkit.finetune.run import finetune
from mmground.toolkit.model_zoo.loading import load_config
from mmground.utils.catalog import weights_path

ROW = np.pad(np.concatenate([data.coffee()[:, 110:470]] * 3, 1), ((0, 300), (0, 0), (0, 0)), constant_values=255)
CUPS = np.array([[60 + 360 * place, 15, 302 + 360 * place, 305] for place in range(3)], float)
WOMAN, SUIT = (20, 15, 365, 512), (20, 150, 365, 512)


def found(model, image, text, *phrases, threshold=None):
    return model(image, text, *phrases, threshold=threshold)["predictions"][0]["predictions"]


def places(items, boxes=CUPS):
    """Which of the boxes the subject's predictions are; -1 for one that is none of them."""
    overlaps = box_iou(np.reshape([item["box"] for item in items if item["subject"]], (-1, 4)), np.array(boxes, float))
    return sorted(np.where(overlaps.max(1) > 0.45, overlaps.argmax(1), -1).tolist())


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("the second cup from the left", [1]),
        ("Find the rightmost cup.", [2]),
        ("every cup", [0, 1, 2]),
        ("three cups", [0, 1, 2]),
        ("the two cups on the left", [0, 1]),
        ("all cups except the one on the left", [1, 2]),
        ("the sixth cup", []),
        ("the blue cup", []),
        ("every cup next to a laptop", []),
    ],
)
def test_a_request_gets_none_one_or_many_boxes(open_model, text, meant):
    assert places(found(open_model, ROW, text)) == meant


@pytest.mark.parametrize("text", ["the spoon next to the cup", "A spoon lies beside a cup."])
def test_a_result_marks_the_subject_and_the_whole_text_gets_only_that(open_model, text):
    free, whole = (found(open_model, data.coffee(), text, *phrases) for phrases in ((), ([text],)))
    assert {(item["phrase"].split()[-1], item["subject"]) for item in free} == {("spoon", True), ("cup", False)}
    assert [(item["box"], text) for item in free if item["subject"]] == [
        (item["box"], item["phrase"]) for item in whole
    ]


def test_a_garment_is_its_wearer_only_as_a_given_phrase(open_model):
    free, whole = (found(open_model, data.astronaut(), "orange shirt", *given) for given in ((), (["orange shirt"],)))
    assert all(item["box"][1] > 100 for item in free) and whole[0]["box"][1] < 50


def test_no_batch_changes_an_answer(open_model):
    texts = ["all but the leftmost cup", "A spoon lies beside a cup.", "second from left", "cup"]
    for text, together in zip(texts, open_model(ROW, texts, threshold=0.05)["predictions"], strict=True):
        open_model.clear_caches()
        alone = open_model(ROW, text, threshold=0.05)["predictions"][0]
        scores = ([item["score"] for item in each["predictions"]] for each in (alone, together))
        np.testing.assert_allclose(*scores, atol=1e-4)


def test_grefcocos_config_scores_its_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data/grefcoco", "data/coco/train2014"):
        (tmp_path / folder).mkdir(parents=True)
    Image.fromarray(ROW).save("data/coco/train2014/row.png")
    image = {"id": 1, "file_name": "row.png", "height": ROW.shape[0], "width": ROW.shape[1]}
    boxes = [[*box[:2], *(box[2:] - box[:2])] for box in CUPS]
    cups = [{"id": n, "image_id": 1, "category_id": 1, "bbox": box} for n, box in enumerate(boxes, 1)]
    coco = {"images": [image], "annotations": cups, "categories": [{"id": 1, "name": "cup"}]}
    asked = {"val": ("the two cups on the left", [1, 2]), "testA": ("right cup", [3]), "testB": ("the blue cup", [-1])}
    refs = [
        {"ann_id": ids, "no_target": ids == [-1], "image_id": 1, "split": split, "sentences": [{"sent": text}]}
        for split, (text, ids) in asked.items()
    ]
    for name, content in {"instances": coco, "grefs(unc)": refs}.items():
        (tmp_path / f"data/grefcoco/{name}.json").write_text(json.dumps(content))
    options = {"load_from": "dq-detr-open", "work_dir": "run", "log_level": "ERROR", "test_dataloader.num_workers": 0}
    scores = RUNNERS.build(
        load_config("benchmarks/grefcoco", options | {"test_evaluator.score_threshold": 0.35})
    ).test()
    assert [scores[f"{split}/Pr@(F1=1)"] for split in asked] == [100, 100, 100]


def test_it_is_fine_tuned_on_a_users_requests(tmp_path):
    """No model could know which cups are the user's. Small images keep this quick."""
    cfg = load_config("dq-detr-open")
    cfg.test_dataloader.dataset.pipeline[1].update(long_side=384, min_short_side=128)
    cfg.dump(str(tmp_path / "small.py"))
    shutil.copy(weights_path("dq-detr-open"), tmp_path / "start.safetensors")
    lines, meant = [], {"every cup for my guests": [0, 2], "the cup that I ordered": [1]}
    for number in range(6):
        Image.fromarray(ROW[: 400 - 9 * number]).save(tmp_path / f"{number}.png")
        for text, rows in meant.items():
            lines.append(
                {"image": f"{number}.png", "text": text, "phrases": [{"text": text, "boxes": CUPS[rows].tolist()}]}
            )
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def short_run(cfg, *_):
        cfg.train_cfg.update(max_epochs=40, val_interval=40)
        cfg.default_hooks.checkpoint.interval = 40
        return 40

    with mock.patch("mmground.toolkit.finetune.training.set_length", side_effect=short_run):
        start = {"model": tmp_path / "small.py", "weights": tmp_path / "start.safetensors"}
        finetune(tmp_path / "data.jsonl", tmp_path / "own", **start)
    tuned = GroundingInferencer(tmp_path / "own", device="cpu")
    assert {text: places(found(tuned, ROW[:400], text, threshold=0.4)) for text in meant} == meant
