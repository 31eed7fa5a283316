"""Places, ordinals, sizes and counts mean the whole image, also with tiles."""

import numpy as np
import pytest
from PIL import Image

from mmground.errors import GroundingWarning
from mmground.toolkit.inference.postprocessing.tiled_inference import needs_whole_image, stated_count
from support.colours import scene

RED, BLUE = (250, 20, 20), (20, 20, 250)
LEFT, TINY = [20, 100, 60, 140], [500, 20, 508, 28]
PICTURE = scene((600, 200), (LEFT, (200, 20, 20)), ((280, 100, 320, 140), RED), (TINY, BLUE))


def boxes(results):
    return [item["box"] for item in results["predictions"][0]["predictions"]]


@pytest.mark.parametrize(
    "text",
    ["red on the left", "Left red", "the left\u2011most red", "2nd red from right", "the biggest red", "the small red"],
)
def test_a_model_that_chooses_one_chooses_in_the_whole_image(finder, text):
    finder.chooses_one = True
    with pytest.warns(GroundingWarning, match="without tiles"):
        assert boxes(finder(PICTURE, text, tile=100)) == [LEFT]
    assert finder.asked == [(200, 600)]


def test_other_classes_and_tuned_ones_keep_their_tiles(finder):
    classes = ["blue on the left", "small blue", "front blue"]
    with pytest.warns(GroundingWarning, match="'blue on the left' is about"):
        (result,) = finder(PICTURE, classes=classes, tile=100)["predictions"]
    assert {item["label"]: item["box"] for item in result["predictions"]} == dict.fromkeys(classes[1:], TINY)
    finder.class_thresholds = {classes[0]: 0.5}
    assert boxes(finder(PICTURE, classes=classes[:1], tile=100)) == [TINY]


@pytest.mark.parametrize("text", ["small boats", "a man in a vest", "the nest in the forest", "leftovers", "a laptop"])
def test_words_that_place_nothing_take_tiles(text):
    assert not needs_whole_image(text)


def test_a_count_is_of_the_whole_image(finder):
    patches = [((x, 20, x + 8, 28), (250 - x // 10, 20, 20)) for x in (20, 220, 420)]
    assert boxes(finder(scene((600, 200), *patches), "two red dots", tile=100)) == [
        [20, 20, 28, 28],
        [220, 20, 228, 28],
    ]


def test_the_default_model_finds_the_leftmost_of_three(open_model):
    from skimage.data import astronaut

    row = Image.fromarray(np.tile(astronaut()[::2, ::2], (1, 3, 1)))
    with pytest.warns(GroundingWarning):
        found = boxes(open_model(row, "the woman on the left", tile=256))
    assert found == boxes(open_model(row, "the woman on the left")) and found[0][2] < 270


@pytest.mark.parametrize(
    ("phrase", "count"),
    [
        *[("One cat", 1), ("two cats", 2), ("the three young children", 3), ("4 men", 4), ("both glasses", 2)],
        *[("one wine glass", 1), ("one bus", 1), ("two pairs of shoes", None), ("two storey house", None)],
        *[("one way signs", None), ("5 year olds", None), ("two or three dogs", None), ("cats", None), ("one", None)],
    ],
)
def test_the_count_of_a_phrase(phrase, count):
    assert stated_count(phrase) == count
