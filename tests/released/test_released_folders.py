"""The bundled models, and what ed21100 stored, answer as they did then. `record_folders.py` made the records."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from mmground.formats import read_records
from mmground.scoring.evaluation import evaluate

HERE = Path(__file__).parent
RELEASE = HERE / "ed21100"
record = SimpleNamespace(**runpy.run_path(str(HERE / "record_folders.py")))
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
TOLERANCE = 1e-4
LEAST_CLASS_SCORE = 1e-3  # under it, the release kept only each class's best box


def assert_same_answer(found, expected, is_class_list):
    """Each recorded prediction has a partner, and nothing else ranks among them. Near ties may change places."""
    best = expected["best"]
    assert len(found) >= expected["count"] if is_class_list else len(found) == expected["count"]
    scores = [numbers[0] for _, numbers in found]
    assert scores == sorted(scores, reverse=True)
    apart = np.array(
        [[np.abs(np.subtract(a, b)).max() if theirs == ours else np.inf for ours, b in found] for theirs, a in best]
    )
    rows, partners = linear_sum_assignment(apart > TOLERANCE)
    assert apart[rows, partners].max() <= TOLERANCE, f"the nearest are {apart.min(1).max():.1e} apart"
    floor = max(best[-1][1][0], LEAST_CLASS_SCORE * is_class_list)
    assert np.delete(scores, partners).max(initial=0) <= floor + TOLERANCE


@pytest.mark.parametrize("name", record.QUESTIONS)
def test_a_model_answers_as_it_did(name, released_folder, request, monkeypatch):
    if name == "dq-detr-open":
        inferencer = request.getfixturevalue("open_model")
        monkeypatch.setitem(inferencer.model.test_cfg, "follow_wording", False)  # the release had no such rules
    else:
        inferencer = record.open_model(released_folder(name) if (RELEASE / name).is_dir() else name)
    for title, (image, question) in record.QUESTIONS[name].items():
        found = record.answer(inferencer, image, question)
        assert_same_answer(found, ANSWERS[name][title], "texts" not in question)


def test_annotations_and_predictions_score_as_they_did(tmp_path):
    annotations = shutil.copy(RELEASE / "annotations.jsonl", tmp_path)
    scores = evaluate(read_records(annotations), RELEASE / "predictions.jsonl").scores()
    expected = json.loads((RELEASE / "scores.json").read_text())
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
