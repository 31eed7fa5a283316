"""`mmground eval` and `check-data` on data that has classes."""

import json
from pathlib import Path

import pytest

from mmground.toolkit.cli import main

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
    for options in (model, ["p.jsonl"]):
        capsys.readouterr()
        assert main(["eval", "truth.json", *options, "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] and results[0]["by_class"]["circle"]["predicted"] > 0
    assert main(["eval", "truth.json", *model]) == 0 and Path("outputs/confusion.png").is_file()
    assert main(["eval", "truth.json"]) == main(["eval", "truth.json", "p.jsonl", *model]) == 2


def scored(capsys, *words, status=0):
    """The JSON and the text of `eval`, or its message."""
    capsys.readouterr()
    assert main(["eval", *words, "--json"]) == status
    printed = capsys.readouterr()
    if status:
        return printed.err
    assert main(["eval", *words]) == 0
    return json.loads(printed.out), capsys.readouterr().out


def predictions(path, *rows, **stated):
    spans = {1: [[0, 6]], 2: [[8, 10]]}
    found = [{"box": [x, y, x + w, y + h], "score": score, "spans": spans[kind]} for kind, (x, y, w, h), score in rows]
    Path(path).write_text(json.dumps({"id": 1, "predictions": found, **stated}))


FOUND = [(1, A, 0.9), (1, B, 0.8), (1, C, 0.5), (2, A, 0.0005)]


def test_precision_is_at_the_models_threshold_and_a_best_one_is_named(capsys):
    predictions("p.jsonl", *FOUND, threshold=0.35, class_thresholds={"no": 0.01})
    result, said = scored(capsys, "truth.json", "p.jsonl")
    assert [(row["threshold"], row["predicted"]) for row in result["by_class"].values()] == [(0.35, 3), (0.01, 0)]
    assert result["by_class"]["circle"]["precision"] == pytest.approx(200 / 3) and result["threshold"] == 0.35
    assert not (result["threshold_is_best_f1"] or result["caveats"] or "best threshold" in said)
    assert "Best F1: 80.00 at threshold 0.8 (precision 100.00, recall 66.67), chosen on the scored data" in said

    predictions("p.jsonl", *FOUND)
    result, said = scored(capsys, "truth.json", "p.jsonl")
    assert (result["threshold"], result["threshold_is_best_f1"]) == (0.8, True) and "best threshold" in said
    assert not scored(capsys, "truth.json", "p.jsonl", "--threshold", "0.6")[0]["threshold_is_best_f1"]


def test_a_thresholded_file_counts_every_box_and_says_so_beside_its_ap(capsys):
    coco("whole.json", *FOUND)
    coco("labels.json", *FOUND[:3])
    predictions("infer.jsonl", *FOUND[:3], threshold=0.35)
    for name in ("labels.json", "infer.jsonl"):
        result, said = scored(capsys, "truth.json", name)
        assert result["by_class"]["circle"]["precision"] == pytest.approx(200 / 3)
        assert said.index("bbox/AP50") < said.index("no box under a score of 0.5") < said.index("precision")
    assert scored(capsys, "truth.json", "whole.json")[0]["caveats"] == []
    (caveat,) = scored(capsys, "truth.json", "whole.json", "--compare", "labels.json", "--resamples", "2")[0]["caveats"]
    assert caveat.startswith("The baseline's predictions have no box under")


def test_skipped_samples_and_a_total_miss_are_named_beside_the_score(capsys):
    predictions("p.jsonl", skipped="a.png: not an image")
    assert "lack 1 sample that had to be skipped" in scored(capsys, "truth.json", "p.jsonl")[1]
    predictions("p.jsonl", (1, [0, 0, 5, 5], 0.9))  # in the pixels of a smaller copy
    assert "Every score is 0" in scored(capsys, "truth.json", "p.jsonl")[1]


@pytest.mark.parametrize(
    ("ids", "given", "message"),
    [
        ((1, 2, 3), (0, 1, 2), "no category 0"),
        ((0, 1, 2), (1, 2, 3), "no category 3"),
        ((1, 5, 9), (1, 2, 3), "no category 2"),
        ((0, 1, 2, 3), (0, 1, 2), "3 of the 3 objects that it finds have the class before their own"),
        ((0, 1, 2), (0, 1, 2), None),
        ((1, 5, 9), (1, 5, 9, 77), None),  # of a model that has more classes than the data
    ],
)
def test_perfect_coco_results_score_100_or_are_refused(capsys, ids, given, message):
    data = json.loads(Path("truth.json").read_text())
    data["categories"] = [{"id": number, "name": f"kind {number}"} for number in ids]
    for annotation, number in zip(data["annotations"], ids[-3:], strict=True):
        annotation["category_id"] = number
    Path("truth.json").write_text(json.dumps(data))
    entries = zip(given, (A, B, C, A), strict=False)
    results = [{"image_id": 1, "category_id": number, "bbox": box, "score": 1} for number, box in entries]
    Path("results.json").write_text(json.dumps(results))
    if message:
        assert message in scored(capsys, "truth.json", "results.json", status=2)
    else:
        assert scored(capsys, "truth.json", "results.json")[0]["bbox/AP"] == 100


def test_coco_results_with_corners_for_boxes_are_refused(capsys):
    rows = ((1, A), (1, B), (2, C))
    results = [{"image_id": 1, "category_id": n, "bbox": [x, y, x + w, y + h], "score": 1} for n, (x, y, w, h) in rows]
    Path("results.json").write_text(json.dumps(results))
    assert "fit the data as [x1, y1, x2, y2]" in scored(capsys, "truth.json", "results.json", status=2)


def test_check_data_counts_by_class(capsys):
    assert main(["check-data", "truth.json", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)["by_class"]
    assert counts == {"circle": {"boxes": 2, "images": 1}, "no": {"boxes": 1, "images": 1}}
