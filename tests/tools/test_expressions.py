"""The generated expressions, on a scene whose answers are known."""

import random

import numpy as np
import pytest
from mmdet.structures import DetDataSample

from open_vocab.referring.labels import expressions_of
from training_texts import geometry
from training_texts.expressions import Words, expressions_line
from training_texts.paraphrases import WORDINGS
from training_texts.requests import RequestWriter
from training_texts.scenes import Item, Scene, captioned_items

# Three cups in a row, of which the middle one is largest and nearest; a spoon touches the right one.
CUPS = np.array([[0.05, 0.3, 0.2, 0.5], [0.35, 0.3, 0.65, 0.9], [0.75, 0.3, 0.85, 0.4]])
SPOON = np.array([0.86, 0.3, 0.95, 0.42])


@pytest.mark.parametrize(
    ("places", "row"),
    [
        ("left", 0),
        ("right", 2),
        ("middle", 1),
        ("front", 1),
        ("large", 1),
        ("small", 2),
        ("cut", None),
        ("back right", 2),
    ],
)
def test_the_thing_at_a_place(places, row):
    assert geometry.placed(CUPS, places.split()) == row


def test_ordinals_and_relations():
    assert [geometry.nth(CUPS, "right", number) for number in range(4)] == [2, 1, 0, None]
    assert [geometry.related(CUPS, SPOON, name) for name in ("near", "far", "left", "right")] == [2, 0, 2, None]


def test_a_captions_things_are_single_and_keep_what_is_said_of_them():
    text = "A tall man in a red hat watches two dogs and a crowd ."
    spans = [
        [[text.index(words), text.index(words) + len(words)]]
        for words in ("A tall man", "a red hat", "two dogs", "a crowd")
    ]
    boxes = [
        (0, [10, 10, 40, 90]),
        (1, [15, 10, 35, 20]),
        (2, [50, 60, 60, 80]),
        (2, [70, 60, 90, 80]),
        (3, [0, 0, 99, 30]),
    ]
    record = {"text": text, "tokens_positive": spans, "width": 100, "height": 100}
    record["phrase_types"] = [["people"], ["clothing"], ["animals"], ["people"]]
    man, hat, *dogs = captioned_items(
        [record | {"instances": [{"bbox": box, "bbox_label": n, "ignore_flag": 0} for n, box in boxes]}]
    )
    assert (man.kind, man.names, man.tails[0][0], man.tails[0][1].words) == (
        "person",
        ["tall man"],
        " in ",
        "a red hat",
    )
    assert hat.is_garment and [dog.names for dog in dogs] == [["dog"], ["dog"]]


def test_generated_expressions_are_true_and_their_parts_are_read_back():
    cups = [Item(box, "cup", ["cup"], colour="red", possible_colours={"red"}) for box in CUPS]
    scene = Scene([*cups, Item(SPOON, "spoon", ["spoon"])], ["zebra"], True)
    words, checked = Words(["lamp"], ["pilot"], ["hat"], ["spoon"], ["red", "blue"]), 0
    line = expressions_line(scene, words, (100, 100), [str(seed) for seed in range(400)])
    fields = {
        key: [phrase[name] for phrase in line["phrases"]]
        for key, name in (("tokens_positive", "spans"), ("phrase_types", "types"))
    }
    for each in expressions_of(DetDataSample(metainfo={"text": line["text"], **fields})):
        boxes, said = line["phrases"][each.label]["boxes"], set(each.text.replace(",", " ").split())
        assert all(
            each.text[part.start : part.end] == each.text[part.start : part.end].strip() != "" for part in each.parts
        )
        assert sum(part.is_subject for part in each.parts) <= 1
        if said & {"zebra", "blue"}:
            assert boxes == [], each.text
        elif len(said) == 2 and "cup" in said and (sides := said & {"left", "right", "leftmost", "rightmost"}):
            assert boxes[0][0] in ((5, 35) if "left" in sides.pop() else (35, 75)), (
                each.text
            )  # it may overlook small cups
            checked += 1
    assert checked >= 2


def written(kind, count):
    """The text, the left edges of the boxes, and whether it is plain, of texts about three cups."""
    scene = Scene([Item(box, kind, [kind]) for box in CUPS], ["zebra"], True)
    words = Words([kind], ["pilot"], ["hat"], ["spoon"], ["red"])
    for each in filter(None, (RequestWriter(scene, words, random.Random(seed)).write() for seed in range(count))):
        text = "".join(part if isinstance(part, str) else part.words for part in each.sentence)
        yield text, sorted(round(100 * box[0]) for box in each.boxes), each.is_plain


def test_generated_requests_mean_all_some_or_none():
    expected = {
        "every cup": ([5, 35, 75], False),
        "the three cups": ([5, 35, 75], False),
        "the two cups on the left": ([5, 35], False),
        "all but the rightmost cup": ([5, 35], False),
        "all cups except the smallest": ([5, 35], False),
        "the cups at both ends": ([5, 75], False),
        "the fifth cup": ([], False),
        "every zebra": ([], False),
        "a cup": ([5, 35, 75], True),
    }
    found = list(written("cup", 10_000))
    assert [text for text, meant in expected.items() if (text, *meant) not in found] == []
    fields = dict(one="cup", many="cups", count="three", side="left", size="largest", nth="fifth")
    held_out = {
        each.format(**fields, thing="zebra", a_thing="a zebra") for key in WORDINGS for each in WORDINGS[key][1]
    }
    assert not held_out & {text for text, *_ in found}


def test_no_request_for_a_set_names_a_held_out_class():
    assert not [text for text, *_ in written("bowl", 1000) if "bowls" in text.split() and "two bowls" not in text]
