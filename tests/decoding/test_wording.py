import numpy as np
import pytest

from mmground.english import score_factors, stated_count

LEFT, RIGHT, BAG = [0.1, 0.1, 0.4, 0.9], [0.6, 0.1, 0.9, 0.9], [0.62, 0.5, 0.72, 0.7]


def rescored(text, found):
    """`found` holds a phrase, a box and a score for each query. Each word is a token."""
    starts = np.cumsum([0, *(len(word) + 1 for word in text.split())])
    offsets = np.stack([starts[:-1], starts[1:] - 1], 1)
    phrases, boxes, scores = zip(*found, strict=True)
    masks = [(offsets[:, 0] >= text.index(each)) & (offsets[:, 1] <= text.index(each) + len(each)) for each in phrases]
    return scores * score_factors(np.array(boxes), np.array(scores), np.array(masks), offsets, text)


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


@pytest.mark.parametrize(("text", "count"), [("one cat", 1), ("two cats", 2), ("three cats", 3), ("four cats", 3)])
def test_a_count_gives_that_many_boxes_but_invents_none(text, count):
    scores = rescored(text, [(text, LEFT, score) for score in (0.9, 0.8, 0.2, 0.001)])
    assert (scores >= 0.35).tolist() == [True] * count + [False] * (4 - count) and scores[0] == pytest.approx(0.9)


@pytest.mark.parametrize(("link", "winner"), [("with", 1), ("who is holding", 1), ("without", 0), ("next to", 0)])
def test_the_woman_with_the_bag_is_the_one_who_has_it(link, winner):
    scores = rescored(
        f"a woman {link} the bag", [("a woman", LEFT, 0.8), ("a woman", RIGHT, 0.7), ("the bag", BAG, 0.9)]
    )
    assert scores[:2].argmax() == winner and scores[winner] == pytest.approx(0.8) and scores[2] == pytest.approx(0.9)
    assert (scores[1 - winner] < 0.35) == (link != "next to")


@pytest.mark.parametrize("thing", [("a boat", [0, 0, 1, 1], 0.9), ("a boat", BAG, 0.05)], ids=["larger", "unseen"])
def test_a_thing_that_nobody_holds_changes_nothing(thing):
    scores = rescored("men in a boat", [("men", LEFT, 0.8), ("men", RIGHT, 0.7), thing])
    assert scores == pytest.approx([0.8, 0.7, thing[2]])


def test_scores_stay_probabilities():
    rng = np.random.default_rng(0)
    for _ in range(100):
        corners = np.sort(rng.random((8, 2, 2)), 1).reshape(8, 4)
        text = f"two men {rng.choice(['with', 'without'])} one hat"
        found = [("two men" if n < 4 else "one hat", box, rng.random() ** 3) for n, box in enumerate(corners)]
        scores = rescored(text, found)
        assert ((scores >= 0) & (scores <= 1)).all()
