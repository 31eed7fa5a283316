"""The texts that dq-detr-open trains on, for a photograph whose objects are known."""

import json
import random

import numpy as np
import pytest

from mmground.formats import read_records
from training_texts.caption_generation import NOUNS, Photograph, apart, training_texts
from training_texts.wording import Mention, as_line, placed, places, plural, related, singular

CUPS = np.array([[10.0, 40, 30, 60], [50, 40, 70, 60], [85, 30, 125, 70]])
BENCH = np.array([32.0, 40, 48, 60])


@pytest.mark.parametrize(
    ("one", "many"), [("cup", "cups"), ("bus", "buses"), ("lady", "ladies"), ("boy", "boys"), ("woman", "women")]
)
def test_plurals(one, many):
    assert (plural(one), singular(many)) == (many, one)


def test_only_plain_places_are_named():
    assert places(CUPS, (130, 100)) == {"left": 0, "middle": 1, "right": 2, "large": 2}
    assert places(CUPS[:1], (130, 100)) == {"left": 0}


def test_a_box_within_another_is_no_second_thing():
    assert apart(np.array([[0, 0, 50, 50], [5, 5, 30, 30], [60, 0, 90, 50.0]])) == [0, 2]


@pytest.mark.parametrize("seed", range(30))
def test_a_text_about_a_side_has_the_box_on_that_side(seed):
    line = as_line(placed("cup", CUPS[:2], (130, 100), random.Random(seed)))
    if len(line["phrases"]) == 1:
        assert line["phrases"][0]["boxes"] == [CUPS[int("right" in line["text"])].tolist()]
    assert all("cup" in line["text"][a:b] for phrase in line["phrases"] for a, b in phrase["spans"])


def test_a_relation_names_the_only_thing_on_that_side():
    target, words, landmark = related("cup", CUPS, "bench", BENCH, random.Random(0))
    assert (target, landmark.boxes) == (Mention("the cup", [CUPS[0].tolist()]), [BENCH.tolist()]) and "left of" in words


def test_the_texts_of_a_photograph_are_valid_data_about_its_own_boxes(tmp_path):
    logits = np.full((len(NOUNS), 4), -9.0)
    logits[NOUNS.index("cup"), :3], logits[NOUNS.index("bench"), 3] = (1, 0.9, 0.8), 1
    boxes = np.vstack([CUPS, BENCH])
    texts = training_texts(Photograph((130, 100), [], logits, boxes), ["a red hat"], 200, random.Random(0))
    lines = [{"image": "a.jpg", "width": 130, "height": 100, **as_line(text)} for text in texts]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert len(read_records(tmp_path / "texts.jsonl")) == 200
    phrases = [phrase for line in lines for phrase in line["phrases"]]
    named = {tuple(box) for phrase in phrases for box in phrase["boxes"]}
    assert named | {tuple(CUPS[2])} == set(map(tuple, boxes))  # the third cup is doubtful, and counts by chance
    assert all(phrase["boxes"] or phrase["types"] == ["incomplete"] for phrase in phrases)
