"""Rows and answers, on outputs written by hand. A token here is a word or a full stop."""

import random
import re

import numpy as np
import pytest

from mmground import GroundingError
from mmground.decoding import Reading, decode, split_prompts
from mmground.formats.class_lists import class_caption


def tokens(text):
    return [(0, 0), *(match.span() for match in re.finditer(r"\w+|\.", text)), (0, 0)]


def count(text):
    return len(tokens(text))


def classes(*names, prompts=None):
    text, phrases = class_caption(names)
    return dict(text=text, tokens_positive=phrases, class_prompts=prompts or list(names))


def answer(sample, reading, scores, probabilities=None, limit=99, is_subject=None):
    """Query q of row r has the box [r / 1024, q / 1024, 1, 1]."""
    rows = split_prompts(sample, reading, count, limit)
    longest = max(count(row.text) for row in rows)
    offsets = np.array([tokens(row.text) + [(0, 0)] * (longest - count(row.text)) for row in rows])
    scores = np.array(scores, np.float32)
    corners = np.moveaxis(np.indices(scores.shape), 0, -1) / 1024
    outputs = {"scores": scores, "boxes": np.pad(corners, [(0, 0), (0, 0), (0, 2)], constant_values=1)}
    if probabilities is not None:
        outputs |= {"token_probabilities": np.array(probabilities), "in_phrase": np.array(probabilities) > 0.2}
    if is_subject is not None:
        outputs["is_subject"] = np.array(is_subject, bool)
    return decode(outputs, offsets, rows, sample, reading)


def test_a_list_is_asked_item_by_item_and_its_spans_lie_in_the_whole_text():
    sample = dict(text="cat . red cup", tokens_positive=[[(10, 13)], [(0, 3)]])
    found = answer(sample, Reading(splits_lists=True), [[0.5], [0.9]], [[[0, 0.5, 0, 0]], [[0, 0.3, 0.6, 0]]])
    assert found.spans == [[[6, 13]], [[0, 3]]] and (1024 * found.boxes[:, 0]).tolist() == [1, 0]
    np.testing.assert_allclose(found.phrase_scores, [[0.6, 0], [0, 0.5]])
    assert found.labels.tolist() == [0, 1] and not found.uses_given_phrases


def test_a_model_that_finds_no_phrases_is_asked_each_given_one():
    sample = dict(text="a cat on a mat", tokens_positive=[[(0, 5)], [(9, 14)]])
    assert [row.text for row in split_prompts(sample, Reading(finds_phrases=False), count, 99)] == ["a cat", "a mat"]
    found = answer(sample, Reading(finds_phrases=False, max_boxes=1), [[0.1, 0.4], [0.7, 0.2]])
    assert (1024 * found.boxes[:, :2]).tolist() == [[1, 0], [0, 1]] and found.spans == [[[9, 14]], [[0, 5]]]
    assert found.labels.tolist() == [1, 0] and found.uses_given_phrases


@pytest.mark.parametrize(("pool", "scores"), [("sum", [0.7, 0.2]), ("max", [0.4, 0.2])])
def test_classes_that_share_a_caption_are_scored_by_their_tokens(pool, scores):
    found = answer(classes("cat", "hot dog"), Reading(class_score=pool), [[1]], [[[0, 0.2, 0.1, 0.3, 0.4, 0]]])
    np.testing.assert_allclose(found.scores, scores)
    assert found.labels.tolist() == [1, 0] and found.spans == [[[5, 12]], [[0, 3]]]


@pytest.mark.parametrize("seed", range(20))
def test_shared_captions_hold_every_class_once_and_are_as_full_as_the_limit_allows(seed):
    rng = random.Random(seed)
    names = [" ".join([f"c{number}"] * rng.randint(1, 4)) for number in range(rng.randint(1, 60))]
    limit, ending = rng.randint(7, 40), rng.choice(["", "."])
    rows = split_prompts(classes(*names), Reading(class_score="sum", ending=ending), count, limit)
    assert [(n, row.text[a:b]) for row in rows for n, ((a, b),) in row.phrases.items()] == list(enumerate(names))
    assert all(count(row.text) <= limit for row in rows)
    assert all(count(row.text) + 1 + len(names[max(row.phrases) + 1].split()) > limit for row in rows[:-1])


def test_a_class_keeps_its_best_box_and_every_likely_one():
    scores = np.zeros((3, 300))
    scores[0, :250], scores[1, 7] = 0.01, 1e-6
    found = answer(classes("coin", "cat", "dog"), Reading(), scores)
    assert np.bincount(found.labels).tolist() == [250, 1, 1] and (1024 * found.boxes[250, :2]).tolist() == [1, 7]


def test_a_class_past_the_models_limit_is_refused():
    with pytest.raises(GroundingError, match="'a b c' has 3 tokens, past the limit of 2"):
        split_prompts(classes("x", prompts=["a b c"]), Reading(max_class_tokens=2), count, 99)


@pytest.mark.parametrize(
    ("phrases", "expected"),
    [
        ([], [(0.8, "mat", False), (0.6, "cat", True)]),
        ([[(0, 10)]], [(0.6, "cat on mat", True), (0.5, "cat on mat", True)]),
        ([[(0, 3)]], [(0.8, "mat", False), (0.6, "cat", True)]),
    ],
    ids=["no phrase", "the whole text", "a part"],
)
def test_the_whole_text_gets_the_subjects_boxes_even_one_without_words(phrases, expected):
    shares, sample = np.zeros((1, 4, 6)), dict(text="cat on mat.", tokens_positive=phrases)
    shares[0, [0, 1, 2], [1, 3, 0]] = 0.6, 0.8, 0.5  # on "cat", on "mat" and on the start token; the fourth is padding
    found = answer(sample, Reading(), shares.sum(2), shares, is_subject=[[1, 0, 1, 1]])
    scores = found.scores.astype(float).round(3)
    assert list(zip(scores, found.phrases(sample["text"]), found.is_subject, strict=True)) == expected
