import random
import unicodedata

import pytest

from mmground import GroundingError, spans
from mmground.scoring.word_sets import Caption, word_iou


def pieces(text):
    return [text[start:end] for start, end in spans.words(text)]


def test_words_are_runs_of_letters_and_single_marks():
    assert pieces("a man's t-shirt_2, (3d)") == ["a", "man", "'", "s", "t", "-", "shirt", "_", "2", ",", "(", "3d", ")"]
    assert pieces("cafe\u0301 👩‍👩‍👧🇫🇷 कुत्ता\u00a0собака!") == ["cafe\u0301", "👩‍👩‍👧", "🇫🇷", "कुत्ता", "собака", "!"]


def test_ascii_and_other_text_split_alike():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("ab1 _-.'\t\n", k=20))
        assert spans.words(text) == spans.words(text + " é")[:-1]


def test_snapping_and_phrase_text():
    text = "two pandas lie on a climber"
    assert spans.snap_to_words(text, [(21, 23), (1, 2), (5, 7), (10, 11)]) == [(0, 10), (20, 27)]
    assert spans.phrase_text(text, [(20, 27), (0, 3)]) == "two climber"
    assert spans.phrase_iou(text, [(0, 10)], [(4, 10)]) == 0.5
    assert spans.phrase_iou(text, [(0, 10)], [(0, 7)]) == 1
    assert spans.phrase_iou(text, [], []) == 0


def test_the_scorer_agrees_with_the_plain_phrase_iou():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("abé  ,", k=30))
        phrases = [[sorted(rng.choices(range(31), k=2)) for _ in range(rng.randrange(3))] for _ in range(4)]
        sets = Caption(text).word_sets(phrases)
        assert word_iou(sets, sets).tolist() == [[spans.phrase_iou(text, a, b) for b in phrases] for a in phrases]


@pytest.mark.parametrize(
    ("text", "words", "occurrence", "expected"),
    [
        ("a woman and a man", "man", None, (14, 17)),
        ("A dog and a  dog", "a dog", 2, (10, 16)),
        (unicodedata.normalize("NFD", "un café noir"), "Café", None, (3, 8)),
        ("the dog’s ball", "dog's ball", None, (4, 14)),
        ("两只狗追球", "两只狗", None, (0, 3)),
        ("İİ dog", "dog", None, (3, 6)),
    ],
)
def test_phrases_are_found_as_whole_words(text, words, occurrence, expected):
    assert spans.find_phrase(text, words, occurrence) == expected


@pytest.mark.parametrize(
    ("words", "occurrence", "cause"),
    [("dog", None, "ambiguous"), ("do", None, "not in"), ("dog", 3, "no occurrence 3"), ("dog", 0, "no occurrence 0")],
)
def test_an_ambiguous_or_absent_phrase_shows_the_caption(words, occurrence, cause):
    with pytest.raises(GroundingError, match=cause) as error:
        spans.find_phrase("a dog and a dog", words, occurrence)
    assert "a dog and a dog" in str(error.value)


@pytest.mark.parametrize("phrase", [[], [(2, 2)], [(3, 1)], [(-1, 2)], [(0, 6)], [(1, 2)], [(0.5, 2)], [(0, 1, 2)]])
def test_bad_spans_are_refused(phrase):
    with pytest.raises(GroundingError, match="sample 7"):
        spans.check_spans("a dog", phrase, "sample 7")


def test_spans_move_with_an_edit():
    phrases = [[(0, 12)], [(4, 8)], [(16, 21)], [(9, 12)]]
    text, moved = spans.replace_text("the left dog is right", phrases, [(4, 8, "right"), (16, 21, "left")])
    assert [spans.phrase_text(text, phrase) for phrase in moved] == ["the right dog", "right", "left", "dog"]
    assert spans.shift_spans([(0, 3)], 2) == [(2, 5)]
