"""Data that would give a wrong result with status 0 gets an error or a listed problem."""

import json
import sys

import pytest
from PIL import Image

from mmground.errors import GroundingError
from mmground.formats import read_records
from mmground.toolkit.cli import main

BOX = [10, 20, 90, 80]
LINE = {"image": "a.jpg", "text": "a dog and a cat"}


@pytest.fixture
def write(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (200, 100)).save(tmp_path / name)

    def save(*lines, name="data.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return str(tmp_path / name)

    return save


@pytest.fixture
def problems(capsys):
    def check(*words):
        status = main(["check-data", *map(str, words), "--strict", "--json"])
        found = json.loads(capsys.readouterr().out)["problems"]
        assert status == bool(found)
        return {problem["kind"]: problem["cause"] for problem in found}

    return check


@pytest.mark.parametrize(
    "extra",
    [
        {"BBox": BOX},
        {"bbox_2d": [BOX]},
        {"coordinates": {"x": 1, "y": 2, "width": 3, "height": 4}},
        {"Rahmen": "10, 20, 90, 80"},
        {"corners": [[10, 20], [90, 80]]},
        {"xmin": 10, "ymin": 20, "xmax": 90, "ymax": 80},
    ],
)
def test_boxes_under_another_key_are_refused_by_that_key(write, extra):
    with pytest.raises(GroundingError, match=f'line 1.*found "{next(iter(extra))}" but no "boxes"'):
        read_records(write({**LINE, "phrases": [{"text": "a dog", **extra}]}))


@pytest.mark.parametrize("key", ["objects", "annotations", "dinge"])
def test_phrases_under_another_key_are_refused_by_that_key(write, key):
    with pytest.raises(GroundingError, match=f'found "{key}" but no "phrases"'):
        read_records(write({**LINE, key: [{"label": "a dog", "bbox": BOX}]}))


def test_other_extra_keys_stay_allowed(write):
    extra = {"camera": {"iso": 100}, "tags": ["pets"], "gps": [48.1, 11.5]}
    boxed = {**LINE, **extra, "crop": BOX, "phrases": [{"text": "a dog", "boxes": [BOX], "rough": BOX}]}
    assert [len(record["instances"]) for record in read_records(write({**LINE, **extra}, boxed))] == [0, 1]


@pytest.mark.parametrize(
    ("stated", "cause"),
    [({"text": "a dog and a cat"}, "the text"), ({"image": "a.jpg"}, "the image"), ({"phrase": "a dog"}, "the phrase")],
)
def test_predictions_for_reordered_lines_are_refused(write, capsys, stated, cause):
    first = {**LINE, "phrases": [{"text": "a dog", "boxes": [BOX]}]}
    second = {"image": "b.jpg", "text": "a cow and a hen", "phrases": [{"text": "a cow", "boxes": [BOX]}]}
    item = {"box": BOX, "score": 1, "spans": [[0, 5]], **({} if "phrase" not in stated else stated)}
    predictions = write({"id": 0, **stated, "predictions": [item]}, {"id": 1, "predictions": []}, name="p.jsonl")
    assert main(["eval", write(first, second), predictions]) == 0
    assert main(["eval", write(second, first), predictions]) == 2
    assert f"p.jsonl, line 1: sample 0: the predictions are for {cause}" in capsys.readouterr().err


def test_fractions_in_place_of_pixels_are_named(write, problems, capsys):
    fractions = [0.05, 0.2, 0.45, 0.8]
    data = write({**LINE, "phrases": [{"text": "a dog", "boxes": [fractions]}]})
    assert "on a scale of 0 to 1" in problems(data)["unit_scale"]
    with pytest.raises(GroundingError, match="on a scale of 0 to 1"):
        read_records(data)
    predictions = write({"id": 0, "predictions": [{"box": fractions, "score": 1, "spans": [[0, 5]]}]}, name="p.jsonl")
    assert main(["eval", write({**LINE, "phrases": [{"text": "a dog", "boxes": [BOX]}]}), predictions]) == 2
    assert "p.jsonl, line 1: the predictions are on a scale of 0 to 1" in capsys.readouterr().err


def test_one_sample_in_fractions_among_good_ones_is_refused(write):
    lines = [{**LINE, "phrases": [{"text": "a dog", "boxes": [box]}]} for box in (BOX, BOX, [0.1, 0.2, 0.4, 0.8])]
    with pytest.raises(GroundingError, match=r"line 3.*on a scale of 0 to 1"):
        read_records(write(*lines))


def test_an_empty_file_of_sentences_is_a_problem(tmp_path, problems):
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
    xml = f"<annotation><size><width>20</width><height>20</height></size><object><name>7</name><bndbox>{corners}</bndbox></object></annotation>"  # noqa: E501
    for folder in ("Sentences", "Annotations"):
        (tmp_path / folder).mkdir()
    for name, text in (("1", "[/EN#7/animals A dog] runs .\n"), ("2", "")):
        (tmp_path / f"Sentences/{name}.txt").write_text(text)
        (tmp_path / f"Annotations/{name}.xml").write_text(xml)
    (tmp_path / "val.txt").write_text("1\n2\n")
    assert len(problems(tmp_path, "--split", "val", "--no-images")) == 1
    assert "2.txt" in read_records(tmp_path, "val").notes[0]


def test_an_odvg_phrase_that_is_not_its_span_is_a_problem(write, problems):
    def data(phrase):
        region = {"bbox": BOX, "phrase": phrase, "tokens_positive": [[0, 5]]}
        return write({"filename": "a.jpg", "grounding": {"caption": LINE["text"], "regions": [region]}})

    assert problems(data("A dog")) == {}
    assert "hold 'a dog', not the phrase 'a cat'" in problems(data("a cat"))["wrong_phrase"]
    with pytest.raises(GroundingError, match="not the phrase"):
        read_records(data("a cat"))


def test_a_box_in_the_unrotated_frame_is_a_problem(write, problems, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "a.jpg", exif=exif)  # shown as 100x200

    def kinds(box, **size):
        return set(problems(write({**LINE, **size, "phrases": [{"text": "a dog", "boxes": [box]}]})))

    assert "turned_image" in kinds(BOX)
    assert "turned_image" in kinds([120, 20, 190, 80])
    assert kinds([10, 120, 90, 180]) == kinds(BOX, width=100, height=200) == set()


@pytest.mark.parametrize(("value", "meant"), [(1, True), ("true", True), ("false", False), ("0", False), (0, False)])
def test_flags_are_read_as_meant(write, value, meant):
    from mmground.formats.predictions import read_predictions

    def coco(crowd):
        annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": BOX, "iscrowd": crowd}
        parts = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "dog"}]}
        return read_records(write({**parts, "annotations": [annotation]}, name="coco.json"))

    ((_, predictions),) = read_predictions(write({"id": 0, "uses_given_phrases": value, "predictions": []}))
    assert predictions.uses_given_phrases is meant
    assert coco(value)[0]["instances"][0]["ignore_flag"] == meant
    with pytest.raises(GroundingError, match="iscrowd"):
        coco("perhaps")


def test_checking_a_sample_is_linear_in_its_phrases(write):
    def calls(count):
        names = [f"thing{number}" for number in range(count)]
        phrases = [{"text": name, "boxes": [BOX]} for name in names]
        data, events = write({**LINE, "text": ". ".join(names), "phrases": phrases}), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read_records(data)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 12 * calls(100)
