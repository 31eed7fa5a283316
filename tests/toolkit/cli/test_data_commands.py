"""eval, check-data, split and baseline, as a user calls them."""

import csv
import json
import random
from pathlib import Path

import pytest
from PIL import Image

from mmground.formats import read_records
from mmground.toolkit.cli import main

TEXT = "two pandas lie on a climber"
P, Q = [[0, 10]], [[18, 27]]
A, B, D = [0, 0, 20, 20], [40, 0, 60, 20], [0, 40, 60, 60]
PHRASES = [{"text": "two pandas", "boxes": [A, B]}, {"text": "a climber", "boxes": [D]}]


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        assert main(list(map(str, words))) == status
        printed = capsys.readouterr()
        if status == 2:
            assert printed.err.count("\n") == 1 and not printed.out
            return printed.err
        return json.loads(printed.out) if "--json" in words else printed.out

    return call


def write(name, *lines):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def caption(sample_id, image="a.jpg", **more):
    return {"id": sample_id, "image": image, "text": TEXT, "phrases": PHRASES, **more}


def answer(sample_id, *items, **more):
    return {"id": sample_id, "predictions": [{"box": b, "spans": p, "score": s} for b, p, s in items], **more}


def test_eval_gives_the_worked_example_and_a_plot(command):
    data = write("d.jsonl", caption("a"))
    predicted = write("$p$.jsonl", answer("a", (D, Q, 0.5), (A, P, 0.9), (A, P, 0.8), (D, P, 0.7), (B, P, 0.6)))
    scores = command("eval", data, predicted, "--json", "--plot", "out/pr.png")
    assert scores["CMAP50"] == pytest.approx(100 * 371 / 505)
    assert (scores["any_box/R@1"], scores["merged_box/R@1"], scores["partial"]) == (100, 50, False)
    assert scores["errors"]["duplicate"]["count"] == scores["errors"]["wrong_phrase"]["count"] == 1
    assert Image.open("out/pr.png").size == (900, 750)
    assert "73.47" in command("eval", data, predicted)
    as_text = json.dumps(json.loads(Path(predicted).read_text(), parse_int=str, parse_float=str))
    Path("saved.jsonl").write_text(f"\r\n{as_text}", "utf-8-sig")
    assert command("eval", data, "saved.jsonl", "--json") == scores


def test_no_spans_give_no_cmap_and_given_phrases_are_labelled(command):
    data = write("d.jsonl", caption("a"))
    items = [{"box": A, "score": 0.1, "phrase_scores": [0.9, 0.8]}, {"box": D, "score": 0.9, "phrase_scores": [0, 0.1]}]
    scores = command("eval", data, write("p.jsonl", {"id": "a", "predictions": items}), "--json")
    assert (scores["any_box/R@1"], scores["any_box/R@5"]) == (50, 100)
    assert not [name for name in scores if "CMAP" in name]
    scores = command("eval", data, write("p.jsonl", answer("a", (A, P, 1), uses_given_phrases=True)), "--json")
    assert "given_phrases/CMAP50" in scores and "CMAP50" not in scores


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([answer("a")], "missing for 1 of 2 samples: 'b'; use --partial"),
        ([], "no predictions"),
        ([[answer("a"), answer("b")]], "one object a line"),
        ([answer("a"), answer("c")], "line 2: unknown id 'c'"),
        ([answer("a"), answer("b"), answer("a")], "line 3: the id of sample 'a' is repeated"),
        ([answer("b", (A, P, float("nan")))], "line 1: sample 'b': the score of prediction 0 is NaN"),
        ([answer("b", ([0, 0, None, 1], P, 1))], "sample 'b': the box of prediction 0 is NaN"),
        ([answer("b", ([40, 0, 20, 20], P, 1))], "inverted"),
        ([answer("b", ([0, 0, 1], P, 1))], "four numbers"),
        ([answer("b", (A, [[0, 28]], 1))], "sample 'b': the span [0, 28]"),
        ([answer("b", (A, [0, 10], 1))], "pairs"),
        ([answer("b", (A, None, 1))], "pairs"),
        ([{"id": "b", "predictions": [{"box": A, "score": 1}]}], "no `spans`"),
        ([{"id": "b", "predictions": [{"box": A, "score": 1, "phrase_scores": [1]}]}], "1 number for 2 phrases"),
        ([{"id": "b", "predictions": [{"bbox": A, "score": 1}]}], 'no "box"'),
        ([{"id": "b"}], '"predictions" is missing'),
    ],
)
def test_bad_predictions_are_named(command, lines, message):
    error = command("eval", write("d.jsonl", caption("a"), caption("b")), write("p.jsonl", *lines), status=2)
    assert "p.jsonl" in error and message in error


def test_a_partial_score_says_so_and_an_empty_list_is_a_miss(command):
    data, good = write("d.jsonl", caption("a"), caption("b")), answer("a", (A, P, 1), (D, Q, 1))
    assert "only 1 of 2 samples" in command("eval", data, write("p.jsonl", good), "--partial")
    scores = command("eval", data, "p.jsonl", "--partial", "--json")
    assert (scores["partial"], scores["any_box/R@1"]) == (True, 100)
    assert command("eval", data, write("p.jsonl", good, answer("b")), "--json")["any_box/R@1"] == 50


def test_line_order_changes_nothing_and_files_compare_in_pairs(command):
    rng = random.Random(0)
    captions = [caption(n, f"{n // 2}.jpg") for n in range(40)]
    ours = [answer(n, (A, P, rng.randrange(3)), (D if n % 8 else A, Q, 1)) for n in range(40)]
    write("base.jsonl", *(answer(n, (A, P, 1)) for n in range(40)))
    options = ("--intervals", "--compare", "base.jsonl", "--resamples", 50)
    scores = command("eval", write("d.jsonl", *captions), write("p.jsonl", *ours), *options, "--json")
    write("d.jsonl", *rng.sample(captions, 40))
    assert command("eval", "d.jsonl", write("p.jsonl", *rng.sample(ours, 40)), *options, "--json") == scores
    paired, (low, high) = scores["comparison"]["any_box/R@1"], scores["intervals"]["any_box/R@1"]
    assert (paired["score"], paired["baseline"], paired["relative_gain"]) == (93.75, 50, 87.5)
    assert low < 93.75 < high and paired["interval"] == pytest.approx([low - 50, high - 50])
    assert "+87.5%" in command("eval", "d.jsonl", "p.jsonl", *options)
    write("base.jsonl", answer(0))
    assert "cannot be paired" in command("eval", "d.jsonl", "p.jsonl", *options, "--partial", status=2)


def test_glip_scores_as_in_its_own_evaluator(command, real_data):
    arguments = ("eval", real_data / "flickr_val", real_data / "glip_predictions/val_predictions.json")
    assert "--partial" in command(*arguments, status=2)
    scores = command(*arguments, "--partial", "--json")
    assert [scores["counts"][f"any_box/R@{k}"] for k in (1, 5, 10)] == [[145, 172], [164, 172], [167, 172]]
    assert not [name for name in scores if "CMAP" in name]
    for name, value in list(csv.reader((real_data / "glip_predictions/val_scores.csv").read_text().splitlines()))[1:]:
        rank, kind = name.replace("Recall", "R").replace("Upper_bound", "R@all").split("_")
        assert scores[f"any_box/{rank}/{kind}".removesuffix("/all")] == pytest.approx(100 * float(value))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sentence_id": 9}, "unknown id"), ({"boxes": [[A]]}, "1 list of boxes for 2"), ({}, "repeated")],
)
def test_bad_result_files_are_named(command, change, message):
    data = write("d.jsonl", caption("a", source_image_id=7, sentence_id=0))
    entry = {"image_id": "7", "sentence_id": 0, "boxes": [[D, A], []]}
    assert command("eval", data, write("r.json", [entry]), "--json")["any_box/R@5"] == 50
    error = command("eval", data, write("r.json", [entry, {**entry, **change}]), status=2)
    assert "r.json, entry 1" in error and message in error


def test_check_data_lists_every_problem_in_one_pass(command):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (70, 80)).save("a.jpg", exif=exif)
    Image.new("RGB", (70, 80)).save("shared.jpg")
    Path("broken.jpg").write_text("not an image")
    boxes = [[5, 5, 5, 9], [9, 9, 1, 20], [0, 0, 10, 79], [0, 0, 79, 10]]
    write(
        "train.jsonl",
        caption("good", width=80, height=70),
        caption("good"),
        caption("spans", phrases=[{"spans": [[0, 99]]}, {"text": "cat"}]),
        caption("boxes", phrases=[{"text": "pandas", "boxes": boxes}]),
        caption("size", width=70, height=80),
        *(caption(name, f"{name}.jpg") for name in ("gone", "broken", "shared")),
    )
    write("val.jsonl", caption("v", "./shared.jpg"))
    report = command("check-data", "train.jsonl", "--json")
    assert [(problem["sample"], problem["kind"]) for problem in report["problems"]] == [
        ("good", "repeated_id"),
        ("good", "turned_image"),
        *[("spans", "bad_span")] * 2,
        *[("boxes", f"{kind}_box") for kind in ("empty", "inverted", "outside")],
        ("size", "wrong_size"),
        ("gone", "missing_image"),
        ("broken", "unreadable_image"),
        ("shared", "shared_image"),
    ]
    assert (report["samples"], report["phrases"], report["boxes"]) == (8, 13, 22)
    assert "EXIF" in command("check-data", "train.jsonl", "--strict", status=1)
    clean = write("clean.jsonl", caption("a", width=80, height=70))
    assert "No problems" in command("check-data", clean, "--strict")
    assert "shared_image" in command("check-data", clean, "--against", "train.jsonl")


def test_known_counts(command, real_data):
    report = command("check-data", real_data / "flickr_val", "--json")
    names = ("images", "samples", "phrases", "phrases_with_several_boxes", "boxes")
    assert [report[name] for name in names] == [1000, 4986, 14433, 3177, 22061]
    assert list(report["phrase_types"].items()) == [
        *[("people", 5813), ("other", 3284), ("clothing", 2335), ("scene", 1533)],
        *[("bodyparts", 541), ("animals", 523), ("vehicles", 338), ("instruments", 155)],
    ]
    assert [problem["kind"] for problem in report["problems"]] == ["missing_image"] * 969
    report = command("check-data", real_data / "formats/coco", "--json", "--strict")
    assert [report[name] for name in ("samples", "boxes", "ignored_boxes", "samples_without_a_box")] == [50, 382, 5, 2]


def test_split_keeps_each_image_together_and_loses_nothing(command):
    data = write("d.jsonl", *(caption(n, f"{n % 10}.jpg", note=n) for n in range(30)))
    command("split", data, "--out-dir", "out", "--test", 0.1)
    parts = [read_records("out", name) for name in ("train", "val", "test")]
    assert [(len(part), len(set(part.image_numbers))) for part in parts] == [(21, 7), (6, 2), (3, 1)]
    assert sorted((r for part in parts for r in part), key=lambda r: r["img_id"]) == list(read_records(data))
    assert "note" in json.loads(Path("out/val.jsonl").read_text().splitlines()[0])
    assert "an input" in command("split", "out/train.jsonl", "--out-dir", "out", status=2)
    assert "fractions" in command("split", data, "--out-dir", "out", "--val", 20, status=2)


def test_split_converts_other_formats(command, real_data):
    command("split", real_data / "formats/coco", "--out-dir", ".")
    reports = [command("check-data", name, "--json", "--strict") for name in ("train.jsonl", "val.jsonl")]
    assert [sum(report[name] for report in reports) for name in ("boxes", "ignored_boxes")] == [382, 5]


def test_a_failed_write_leaves_every_old_file(command, monkeypatch):
    data = write("d.jsonl", *(caption(n, f"{n}.jpg") for n in range(10)))
    command("split", data, "--out-dir", "out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    written, dumps = [], json.dumps

    def fill_the_disk(value, **options):
        written.append(value)
        if len(written) == 10:
            raise OSError("No space left on device")
        return dumps(value, **options)

    monkeypatch.setattr(json, "dumps", fill_the_disk)
    assert "No space" in command("split", data, "--out-dir", "out", "--seed", 1, status=2)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_goldrec_answers_with_the_most_similar_true_phrase(command):
    data = write("d.jsonl", caption("a"), caption("b", phrases=[]))
    found = write("f.jsonl", {"id": "a", "phrases": ["climber", {"spans": [[4, 19]]}]}, {"id": "b", "phrases": ["lie"]})
    command("baseline", data, "--referrer", "gold", "--phrases", found, "--out", "p.jsonl")
    first, second = map(json.loads, Path("p.jsonl").read_text().splitlines())
    assert [(item["phrase"], item["box"]) for item in first["predictions"]] == [("climber", D), ("pandas lie on a", A)]
    assert second["predictions"] == []
    command("baseline", data, "--referrer", "gold", "--extractor", "given", "--out", "p.jsonl")
    scores = command("eval", data, "p.jsonl", "--json")
    assert (scores["any_box/R@1"], scores["given_phrases/CMAP50"]) == pytest.approx((100, 6700 / 101))
    assert "an input" in command("baseline", data, "--referrer", "gold", "--out", data, status=2)


def test_spacy_extracts_noun_chunks(command):
    pytest.importorskip("en_core_web_sm")
    data = write("d.jsonl", caption("a", text="A man holds a red flag .", phrases=[{"text": "man", "boxes": [A]}]))
    command("baseline", data, "--referrer", "gold", "--out", "p.jsonl")
    assert [item["phrase"] for item in json.loads(Path("p.jsonl").read_text())["predictions"]] == [
        "A man",
        "a red flag",
    ]


def test_a_referring_model_reads_each_phrase_alone(command, repo):
    import torch
    from mmdet.registry import MODELS
    from mmengine.config import Config
    from mmengine.registry import init_default_scope

    from mmground import GroundingInferencer

    config = repo / "configs/demo/resc_shapes.py"
    settings = Config.fromfile(config)
    init_default_scope("mmdet")
    torch.manual_seed(0)
    torch.save({"state_dict": MODELS.build(settings.model).state_dict()}, "w.pth")
    Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3)).save("a.jpg")
    data = write("d.jsonl", caption("a"), caption("b"), caption("c"))
    phrases = {"a": ["two pandas", "climber"], "b": [], "c": ["lie"]}
    found = write("f.jsonl", *({"id": key, "phrases": value} for key, value in phrases.items()))
    command("baseline", data, "--referrer", config, "--weights", "w.pth", "--phrases", found, "--out", "p.jsonl")
    inferencer = GroundingInferencer(config, "w.pth")
    for line in map(json.loads, Path("p.jsonl").read_text().splitlines()):
        assert sorted(item["phrase"] for item in line["predictions"]) == sorted(phrases[line["id"]])
        for item in line["predictions"]:
            alone = inferencer("a.jpg", item["phrase"])["predictions"][0]["predictions"][0]
            assert [*item["box"], item["score"]] == pytest.approx([*alone["box"], alone["score"]], rel=1e-4)
    assert "CMAP50" in command("eval", data, "p.jsonl", "--json")
