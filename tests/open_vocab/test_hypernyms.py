"""General words find their kinds, and every other word keeps the frozen detector's answer."""

import numpy as np
import pytest
from skimage import data

from mmground import GroundingInferencer
from mmground.engine.conv_bn_fusion import shallow_copy
from mmground.scoring.boxes import box_iou


def best(inferencer, image, names):
    found = inferencer(image, classes=names, threshold=0)["predictions"][0]["predictions"]
    return {name: max(item["score"] for item in found if item["label"] == name) for name in names}


def test_a_general_word_scores_as_its_kind_and_no_other_word_changes(open_model):
    model = shallow_copy(open_model.model)
    model.general_words = None
    plain, cat = GroundingInferencer.from_model(model, open_model.cfg), data.chelsea()
    new, old = (best(each, cat, ["cat", "Animals", "vehicle", "person", "animal toy"]) for each in (open_model, plain))
    assert new["cat"] > new["Animals"] > max(old["Animals"], 0.6 * new["cat"])
    assert max(new["vehicle"], new["person"]) < open_model.score_threshold
    assert (new["cat"], new["animal toy"]) == pytest.approx((old["cat"], old["animal toy"]), abs=1e-5)


@pytest.mark.parametrize("question", [{"classes": ["person"]}, {"texts": "a person"}, {"texts": "people"}])
def test_person_finds_a_portrait(open_model, question):
    found = open_model(data.astronaut(), **question)["predictions"][0]["predictions"]
    assert box_iou(np.array([found[0]["box"]]), np.array([[20, 15, 365, 512]])) > 0.8


def test_person_finds_the_people_of_a_street(open_model, real_data):
    truth = np.loadtxt(real_data / "TUD-Stadtmitte/gt/gt.txt", delimiter=",")
    for frame in (70, 110):
        found = open_model(real_data / f"TUD-Stadtmitte/img1/{frame:06}.jpg", classes=["person"])["predictions"][0]
        wanted = truth[truth[:, 0] == frame, 2:6]
        overlaps = box_iou(
            np.array([item["box"] for item in found["predictions"]]), wanted + np.c_[0 * wanted[:, :2], wanted[:, :2]]
        )
        assert (overlaps.max(0) > 0.5).mean() > 0.6 and (overlaps.max(1) > 0.5).mean() > 0.7
