"""The bundled models, and what releases stored, predict as they did then. The `record*.py` files made the records."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from mmground import ExportedInferencer, GroundingInferencer
from mmground.formats import read_records
from mmground.scoring.evaluation import evaluate

HERE = Path(__file__).parent
RELEASE = HERE / "ed21100"
record = SimpleNamespace(**runpy.run_path(str(HERE / "record_folders.py")))
later = SimpleNamespace(**runpy.run_path(str(HERE / "record_d40b246.py")))
QUESTIONS = {"ed21100": record.QUESTIONS, "d40b246": later.QUESTIONS}
ANSWERS = {release: json.loads((HERE / release / "answers.json").read_text()) for release in QUESTIONS}
# The default model's rounds answer requests, and no rule rescores a sentence's "in an orange suit".
CHANGED = {"ed21100": ("a place",), "d40b246": ("a place", *later.WORDING, "sentence", "given phrases")}
TOLERANCE = 1e-4
LEAST_CLASS_SCORE = 1e-3  # under it, the release kept only each class's best box


def assert_same_answer(found, expected, is_class_list, most_lost):
    """Each recorded prediction has a partner, and nothing else ranks among them. Near ties may change places."""
    best = expected["best"]
    lost = expected["count"] - len(found)
    assert lost <= 0 if is_class_list else 0 <= lost <= most_lost
    scores = [numbers[0] for _, numbers in found]
    assert scores == sorted(scores, reverse=True)
    apart = np.array(
        [[np.abs(np.subtract(a, b)).max() if theirs == ours else np.inf for ours, b in found] for theirs, a in best]
    )
    rows, partners = linear_sum_assignment(apart > TOLERANCE)
    assert apart[rows, partners].max() <= TOLERANCE, f"the nearest are {apart.min(1).max():.1e} apart"
    floor = max(best[-1][1][0], LEAST_CLASS_SCORE * is_class_list)
    assert np.delete(scores, partners).max(initial=0) <= floor + TOLERANCE


def assert_same_answers(inferencer, questions, release, name):
    for title, (image, question) in questions.items():
        found = record.answer(inferencer, image, question)
        is_class_list = release == "ed21100" and "texts" not in question
        zeros = 3 * (name == "dq-detr-open" and title == "typed list")  # it leaves out duplicates that score 0
        assert_same_answer(found, ANSWERS[release][name][title], is_class_list, zeros)


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in QUESTIONS for name in QUESTIONS[release]])
def test_a_model_answers_as_it_did(release, name, released_folder):
    questions = QUESTIONS[release][name]
    if name == "dq-detr-open":  # without the colour check, as a folder that was made from that release is
        inferencer = GroundingInferencer(name, device="cpu", cfg_options={"model.colour_table": None})
        questions = {title: each for title, each in questions.items() if title not in CHANGED[release]}
    elif name == "resc-open":  # with the config of that release, as a folder that was made from it has
        inferencer = GroundingInferencer(name, device="cpu", cfg_options={"model.calibration": None})
    else:
        model = released_folder(name, release) if (HERE / release / name).is_dir() else name
        inferencer = (
            ExportedInferencer(model) if name.startswith("export") else GroundingInferencer(model, device="cpu")
        )
    assert_same_answers(inferencer, questions, release, name)


def test_a_run_of_d40b246_resumes_inside_its_epoch_and_ends_as_it_did(tmp_path, monkeypatch):
    from mmdet.registry import RUNNERS
    from mmengine.config import Config

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmengine.runner.runner.collect_env", dict)  # it starts compilers
    monkeypatch.setattr(Config, "pretty_text", "")
    folder = shutil.copytree(HERE / "d40b246/run", tmp_path / "run")
    cfg = Config.fromfile(folder / "config.py")
    cfg.resume = True
    RUNNERS.build(cfg).train()
    assert not (folder / "epoch_1.pth").exists()  # which a run from the start would write
    inferencer = GroundingInferencer(folder / "config.py", folder / "epoch_2.pth", "cpu")
    assert_same_answers(inferencer, record.SCENE, "d40b246", "run")


def test_annotations_and_predictions_score_as_they_did(tmp_path):
    annotations = shutil.copy(RELEASE / "annotations.jsonl", tmp_path)
    scores = evaluate(read_records(annotations), RELEASE / "predictions.jsonl").scores()
    expected = json.loads((RELEASE / "scores.json").read_text())
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=TOLERANCE)
