"""Scoring files: several sets, labels as predictions, and samples at the limits."""

import json
import random
import tracemalloc

import pytest

from mmground.formats import read_records
from mmground.formats.class_lists import class_caption
from mmground.scoring import samples
from mmground.scoring.evaluation import evaluate
from mmground.scoring.word_sets import Caption, word_iou
from mmground.spans import phrase_iou
from mmground.toolkit.cli import main

A, B = [0, 0, 20, 20], [40, 0, 60, 20]


@pytest.fixture
def write(tmp_path):
    def save(name, *lines):
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
        return tmp_path / name

    return save


@pytest.fixture
def scores(capsys):
    def run(*words, status=0):
        assert main(["eval", *map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


@pytest.mark.parametrize("key", ["dataset_name", "split", "id"])
def test_each_set_has_its_own_scores(write, scores, key):
    answers = {"val": [A, A], "testA": [A, B], "testB": [B]}
    truth, found = [], []
    for name, box in ((name, box) for name, boxes in answers.items() for box in boxes):
        own = {"id": f"{name}_{len(truth)}"} if key == "id" else {"id": len(truth), key: name}
        truth.append(
            {**own, "image": f"{len(truth)}.jpg", "text": "a cat", "phrases": [{"text": "a cat", "boxes": [A]}]}
        )
        found.append({"id": own["id"], "predictions": [{"box": box, "score": 1, "spans": [[0, 5]]}]})
    result = scores(write("d.jsonl", *truth), write("p.jsonl", *found), "--intervals", "--resamples", 20)
    assert [result[f"{name}Acc@0.5"] for name in ("val/", "testA/", "testB/", "")] == [100, 50, 0, 60]
    assert (result["val/CMAP50"], result["testA/CMAP50"]) == pytest.approx((100, 5100 / 101))
    assert result["sets"] == {"val": 2, "testA": 2, "testB": 1} and result["counts"]["testA/Acc@0.5"] == [1, 2]
    assert result["intervals"]["val/Acc@0.5"] == [100, 100]


def test_the_three_referring_sets_are_scored_apart(write, scores, real_data):
    lines = ({"id": record["img_id"], "predictions": []} for record in read_records(real_data / "referring"))
    result = scores(real_data / "referring", write("p.jsonl", *lines))
    assert result["sets"] == {"refcoco": 608, "refcoco+": 603, "refcocog": 155}


def coco(images, names, boxes):
    return {
        "images": [{"id": number, "file_name": name, "width": 90, "height": 60} for number, name in enumerate(images)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"image_id": images.index(image), "category_id": names.index(name), "bbox": [x, 0, 20, 20], "score": score}
            for image, name, x, score in boxes
        ],
    }


def test_labels_are_predictions_by_the_names_of_their_images_and_classes(write, scores):
    truth = write(
        "t.json", coco(["a.jpg", "b.jpg"], ["cat", "dog"], [("a.jpg", "cat", 0, None), ("b.jpg", "dog", 0, None)])
    )
    boxes = [
        ("x/a.jpg", "cat", 0, 0.5),
        ("x/b.jpg", "dog", 40, 0.9),
        ("x/b.jpg", "dog", 0, 0.8),
        ("x/a.jpg", "cow", 0, 1),
    ]
    result = scores(truth, write("l.json", coco(["x/c.jpg", "x/b.jpg", "x/a.jpg"], ["cow", "dog", "cat"], boxes)))
    assert (result["bbox/AP50/cat"], result["bbox/AP50/dog"], result["uses_given_phrases"]) == (100, 50, True)

    phrases = [{"text": "dog", "boxes": [B, A], "scores": [0.9, 0.8]}]
    line = {"image": "b.jpg", "text": "dog", "class_list": True, "phrases": phrases}
    assert scores(truth, write("l.jsonl", line), "--partial")["bbox/AP50"] == 50
    assert 'needs a "score"' in scores(truth, truth, status=2)
    assert "cannot tell" in scores(truth, write("l.json", coco(["x/a.jpg", "y/a.jpg"], ["cat"], [])), status=2)


def test_a_plot_replaces_only_an_earlier_plot(write, scores, tmp_path):
    truth = write("d.jsonl", {"image": "a.jpg", "text": "cat", "phrases": [{"text": "cat", "boxes": [A]}]})
    found = write("p.jsonl", {"id": 0, "predictions": [{"box": A, "score": 1, "spans": [[0, 3]]}]})
    words = (truth, found, "--plot", plot := tmp_path / "pr.png")
    assert scores(*words) == scores(*words)
    plot.write_text("a photograph")
    assert "--overwrite" in scores(*words, status=2) and plot.read_text() == "a photograph"


def test_a_phrase_in_a_script_without_spaces_is_not_the_whole_caption(write, scores):
    truth = write("d.jsonl", {"image": "a.jpg", "text": "两只狗追球", "phrases": [{"text": "两只狗", "boxes": [A]}]})
    for spans, wanted in (([[0, 3]], 100), ([[4, 5]], 0)):
        found = write("p.jsonl", {"id": 0, "predictions": [{"box": A, "score": 1, "spans": spans}]})
        assert scores(truth, found)["CMAP50"] == wanted


def crowded(write, phrases, predictions, seed=None):
    """Each phrase has a box. Without a seed, its best prediction misses and its second hits."""
    text, spans = class_caption([f"{number % 100}" for number in range(phrases)])
    boxes = [[30 * number, 0, 30 * number + 20, 20] for number in range(phrases)]
    rng, items = random.Random(seed), []
    for row in range(predictions):
        label, box = row % phrases, (row + (row < phrases)) % phrases
        if seed is not None:
            label, box = rng.randrange(phrases), rng.randrange(phrases)
        items.append({"box": boxes[box], "score": -row if seed is None else rng.randrange(9), "spans": spans[label]})
    given = [{"spans": own, "boxes": [box]} for own, box in zip(spans, boxes, strict=True)]
    truth = write("d.jsonl", {"id": 0, "image": "a.jpg", "text": text, "phrases": given})
    return read_records(truth), write("p.jsonl", {"id": 0, "predictions": items})


def test_a_large_sample_needs_no_table_of_every_overlap(write):
    records, path = crowded(write, 1500, 3000)
    tracemalloc.start()
    try:
        result = evaluate(records, path).scores()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result["any_box/R@1"], result["merged_box/R@5"], result["Acc@0.5/top5"]) == (0, 100, 100)
    assert peak < 2 * 8 * 1500 * 3000


@pytest.mark.parametrize("seed", range(3))
def test_the_size_of_a_block_changes_no_score(write, monkeypatch, seed):
    records, path = crowded(write, 7, 150, seed)
    whole = evaluate(records, path).scores()
    monkeypatch.setattr(samples, "_BLOCK", 100)
    assert evaluate(records, path).scores() == whole


@pytest.mark.parametrize("seed", range(3))
def test_the_table_of_phrase_overlaps_equals_the_definition(seed):
    rng, text = random.Random(seed), "two  pandas, one of them young, lie on a red climber"
    phrases = [[sorted(rng.choices(range(len(text) + 1), k=2)) for _ in range(rng.randrange(4))] for _ in range(30)]
    word_sets = Caption(text).word_sets(phrases)
    assert word_iou(word_sets, word_sets[:9]).tolist() == [
        [phrase_iou(text, a, b) for b in phrases[:9]] for a in phrases
    ]


@pytest.mark.parametrize("form", ["coco", "jsonl"])
def test_what_label_writes_scores_100_against_itself(model_folder, blocks, tmp_path, scores, capsys, form):
    (photos := tmp_path / "photos").mkdir()
    for seed in range(2):
        blocks(seed).save(photos / f"{seed}.jpg")
    for name, own in (("truth.json", "coco"), ("labels.out", form)):
        words = ["label", photos, "--model", model_folder, "--format", own, "--out", tmp_path / name]
        assert main(list(map(str, words))) == 0
    capsys.readouterr()
    assert scores(tmp_path / "truth.json", tmp_path / "labels.out")["bbox/AP"] == 100
