"""The questions of the open models' cards, and their scores."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from make_questions import lines, requests
from scipy.stats import mannwhitneyu
from score_questions import auroc, calibration_error, question_scores, read_answers

from mmground.formats import read_records
from mmground.formats.class_lists import class_caption
from mmground.formats.text_files import write_json_lines
from training_texts.paraphrases import WORDINGS

A, B, C = ([left, 0, left + 20, height] for left, height in ((0, 50), (40, 50), (80, 90)))


def asked(boxes):
    """Every request that a hundred seeds make, with its kind and its boxes from left to right."""
    text, phrases = class_caption(list(boxes))
    instances = [{"bbox": box, "bbox_label": n, "ignore_flag": 0} for n, of in enumerate(boxes.values()) for box in of]
    record = {"text": text, "tokens_positive": phrases, "instances": instances, "width": 100, "height": 100}
    made = (each for seed in range(100) for each in requests(record, random.Random(seed)))
    return {text: (kind, sorted(wanted.tolist())) for kind, text, wanted in made}


def test_a_request_has_the_boxes_that_it_means():
    made = asked({"person": [B, C, A], "tie": [[45, 10, 50, 20]], "kite": []})
    for text, expected in {
        "every single person": ("all", [A, B, C]),
        "those three people": ("all", [A, B, C]),
        "just the two right-hand people": ("some", [B, C]),
        "every person, leaving out the rightmost": ("some", [A, B]),
        "all the people apart from the largest": ("some", [A, B]),
        "the person at each end": ("some", [A, C]),
        "whoever has a tie": ("some", [B]),
        "whoever has no tie": ("some", [A, C]),
        "whoever has a kite": ("none", []),
        "the fifth of the people": ("none", []),
        "every single kite": ("none", []),
    }.items():
        assert made[text] == expected
    assert not [text for text in made if "smallest" in text]  # two are as small


def test_a_request_has_a_held_out_wording():
    assert not any({*wordings.training} & {*wordings.held_out} for wordings in WORDINGS.values())
    made = asked({"cup": [A, B, C], "cow": [A, B], "bowl": [[0, 40, 20, 60]], "pizza": [], "cat": []})
    assert made["all the cups apart from the one closest to the bowl"] == ("some", [B, C])
    assert "every single cup" in made and "every cup" not in made


def test_the_cards_questions_stay_as_many(real_data, tmp_path):
    made = lines(real_data / "everyday/instances_val.json", None, tmp_path / "questions.jsonl")
    counts = Counter(line["id"].partition("_")[0] for line in made)
    expected = {"ordinal": 56, "relation": 91, "size": 159, "with": 32, "without": 24}
    assert {kind: counts[kind] for kind in expected} == expected


def test_a_request_must_get_exactly_its_boxes(tmp_path):
    cases = [  # the id, the true boxes, the predicted ones with their scores, and whether that is exact
        ("all_0", [A, B], [(B, 0.9), (A, 0.6), (C, 0.4)], True),
        ("all_1", [A, B], [(A, 0.9), (A, 0.6)], False),
        ("some_0", [A, B], [(C, 0.8), (A, 0.7), (B, 0.6)], False),
        ("some_1", [A, B], [(A, 0.7), (B, 0.4)], False),
        ("none_0", [], [(A, 0.4)], True),
        ("none_1", [], [], True),
    ]
    questions = [{"id": id_, "text": "x", "phrases": [{"text": "x", "boxes": boxes}]} for id_, boxes, *_ in cases]
    write_json_lines(tmp_path / "q.jsonl", (line | {"image": "a.jpg"} for line in questions))
    found = [{"id": id_, "predictions": [{"box": b, "score": s} for b, s in boxes]} for id_, _, boxes, _ in cases]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, found)))
    answers = read_answers(read_records(tmp_path / "q.jsonl"), tmp_path / "p.jsonl", 0.5)
    assert answers.is_exact.tolist() == [case[-1] for case in cases]
    assert question_scores(answers, 0.5, None) == pytest.approx(
        {
            "all (2): exactly the right boxes": 50,
            "none (2): exactly the right boxes": 100,
            "some (2): exactly the right boxes": 0,
            "with a box (4): a box from 0.5": 100,
            "calibration error": 100 * (0.2 + 0.8 + 0.3) / 4,
            "right against wrong: AUROC": 100 * 2 / 3,
        }
    )
    assert list(question_scores(answers, 0.5, np.array([0, 0, 0, 0, 2, 1]))) == ["none (2): exactly the right boxes"]


@pytest.mark.parametrize("seed", range(5))
def test_a_weight_counts_as_so_many_questions(seed):
    rng = np.random.default_rng(seed)
    scores, hits, weights = rng.random(60).round(1), rng.random(60) < 0.6, rng.integers(0, 3, 60)
    drawn, are_hits = scores.repeat(weights), hits.repeat(weights)
    expected = mannwhitneyu(drawn[are_hits], drawn[~are_hits]).statistic / are_hits.sum() / (~are_hits).sum()
    assert auroc(scores, weights * hits, weights * ~hits) == pytest.approx(expected)
    assert calibration_error(scores, hits, weights) == pytest.approx(
        calibration_error(drawn, are_hits, np.ones(len(drawn)))
    )
