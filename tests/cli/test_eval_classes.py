"""`mmground eval` and `check-data` on data that has classes."""

import json
from pathlib import Path

import pytest

from mmground.cli import main

A, B, C = [0, 0, 20, 20], [30, 0, 20, 20], [60, 0, 20, 20]


def coco(path, *rows):
    images = [{"id": 1, "file_name": "a.png", "width": 90, "height": 60}]
    annotations = [
        {"id": n, "image_id": 1, "category_id": kind, "bbox": box, "score": score}
        for n, (kind, box, score) in enumerate(rows)
    ]
    categories = [{"id": 1, "name": "circle"}, {"id": 2, "name": "no"}]
    Path(path).write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch, blocks):
    monkeypatch.chdir(tmp_path)
    blocks(0).save("a.png")
    coco("truth.json", (1, A, 1), (1, B, 1), (2, C, 1))


def test_precision_recall_and_confusion_at_each_classes_threshold(capsys):
    coco("found.json", (1, A, 0.9), (1, A, 0.8), (2, B, 0.7), (2, C, 0.4))
    command = ["eval", "truth.json", "--threshold", "0.5", "found.json"]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["confusion"] == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert main([*command, "--threshold", "no=0.3", "--confusion", "c.png"]) == 0
    said = capsys.readouterr().out
    rows = [line.split() for line in said.splitlines()]
    assert ["circle", "2", "50.5", "50.5", "0.5", "50.0", "50.0"] in rows and "R@1" not in said
    assert ["no", "1", "50.0", "50.0", "0.3", "50.0", "100.0"] in rows and Path("c.png").stat().st_size > 5000


def test_a_model_scores_as_its_predictions_do(model_folder, capsys):
    model = ["--model", str(model_folder)]
    assert main(["predict", "truth.json", *model, "--out", "p.jsonl"]) == 0
    results = []
    for options in (model, ["p.jsonl", "--threshold", "0"]):
        capsys.readouterr()
        assert main(["eval", "truth.json", *options, "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] and results[0]["by_class"]["circle"]["predicted"] > 0
    assert main(["eval", "truth.json", *model]) == 0 and Path("outputs/confusion.png").is_file()
    assert main(["eval", "truth.json"]) == main(["eval", "truth.json", "p.jsonl", *model]) == 2


def test_check_data_counts_by_class(capsys):
    assert main(["check-data", "truth.json", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)["by_class"]
    assert counts == {"circle": {"boxes": 2, "images": 1}, "no": {"boxes": 1, "images": 1}}
