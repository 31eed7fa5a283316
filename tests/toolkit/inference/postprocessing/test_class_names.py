"""A model's classes are found by their names. Here "RBC" was tuned by the prompt "red", and means nothing itself."""

import json

import numpy as np
import pytest
from PIL import Image

from mmground.datasets import GroundingDataset
from mmground.formats import read_records
from mmground.formats.class_lists import known_prompts, with_known_prompts
from mmground.toolkit.cli import main
from mmground.toolkit.inference.dataset_runs import predict_records
from support.colours import scene

KNOWN = {"RBC": "red cell", "sky_piece": "blue"}
RED_BOX = [10, 10, 40, 40]
PICTURE = scene((90, 60), (RED_BOX, (110, 20, 20)), ((50, 10, 80, 40), (20, 20, 250)))


@pytest.fixture
def tuned(finder):
    finder.classes, finder.class_thresholds = KNOWN, {"RBC": 0.4}  # the red patch scores 0.43, under the usual 0.5
    Image.fromarray(PICTURE).save("a.png")
    return finder


@pytest.mark.parametrize("given", ["RBC", "rbc", "Rbc", "cell=RBC", "cell=Red_Cell", "red cell"])
def test_a_class_is_found_at_its_own_threshold_in_any_spelling(tuned, given, capsys, tmp_path):
    name = given.partition("=")[0]
    assert main(["infer", "a.png", "--classes", given, "--json"]) == 0
    for result in (json.loads(capsys.readouterr().out), tuned(PICTURE, classes=[given])["predictions"][0]):
        assert [(item["label"], item["box"]) for item in result["predictions"]] == [(name, RED_BOX)]
        assert result["class_thresholds"] == {name: 0.4}
    assert main(["label", "a.png", "--classes", given, "--out", "a.json"]) == 0
    assert [item["bbox"] for item in json.loads((tmp_path / "a.json").read_text())["annotations"]] == [[10, 10, 30, 30]]
    assert not tuned(PICTURE, classes=[given], threshold={name.upper(): 0.6})["predictions"][0]["predictions"]


@pytest.mark.parametrize("text", ["RBC", "the rbc", "an RBC on the left"])
def test_a_text_may_name_a_class_and_keeps_its_own_characters(tuned, text):
    (result,) = tuned(PICTURE, text, threshold=0.4)["predictions"]
    assert result["text"] == text
    assert [(item["phrase"], item["spans"], item["box"]) for item in result["predictions"]] == [
        (text, [[0, len(text)]], RED_BOX)
    ]


def test_given_phrases_move_with_a_name_and_have_its_threshold(tuned):
    (result,) = tuned(PICTURE, "the rbc and a sky piece", ["the rbc", "a sky piece"])["predictions"]
    found = [(each["spans"], each["boxes"]) for each in result["phrases"]]
    assert found == [([[0, 7]], [RED_BOX]), ([[12, 23]], [[50, 10, 80, 40]])]
    assert result["class_thresholds"] == {"the rbc": 0.4}


def test_a_name_within_another_phrase_and_a_prompt_of_ones_own_stay(tuned):
    assert not tuned(PICTURE, "the RBC count", threshold=0)["predictions"][0]["predictions"]
    assert tuned(PICTURE, classes=["RBC=blue"])["predictions"][0]["predictions"][0]["box"] == [50, 10, 80, 40]


def test_data_in_another_spelling_is_asked_by_the_tuned_prompts(tuned, tmp_path):
    categories = [{"id": 1, "name": "rbc"}, {"id": 2, "name": "Sky Piece"}, {"id": 3, "name": "green_pea"}]
    boxes = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 10, 30, 30]}]
    data = {"images": [{"id": 1, "file_name": "a.png"}], "categories": categories, "annotations": boxes}
    (tmp_path / "data.json").write_text(json.dumps(data))
    predict_records(tuned, read_records("data.json"), "found.jsonl")
    found = json.loads((tmp_path / "found.jsonl").read_text())["predictions"]
    assert [(item["phrase"], item["box"][0]) for item in found] == [("Sky Piece", 50), ("rbc", 10)]
    dataset = GroundingDataset(ann_file="data.json", class_prompts=KNOWN, test_mode=True)
    assert dataset.get_data_info(0)["class_prompts"] == ["red cell", "blue", "green pea"]


def test_names_that_differ_only_in_case_stay_apart_and_each_of_several_prompts_is_looked_up():
    known = {"A": "capital", "a": "minuscule"}
    assert known_prompts(["a", "A", "letter"], ["a", "A", "A|a|b"], known) == [
        "minuscule",
        "capital",
        "capital|minuscule|b",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_known_classes_keep_their_prompts_even_where_those_are_other_classes_names(seed):
    rng, words = np.random.default_rng(seed), ["cat", "dog", "cup", "hat", "pen"]
    known = dict(zip(rng.permutation(words)[:3].tolist(), rng.permutation(words)[:3].tolist(), strict=True))
    assert with_known_prompts(known, known) == known
    asked = with_known_prompts({word.upper(): word.upper() for word in words}, known)
    assert [asked[name.upper()] for name in known] == list(known.values())
    assert with_known_prompts(asked, known) == asked
