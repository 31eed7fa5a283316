import random

import numpy as np
import pytest
import torch
from mmdet.structures.bbox import bbox_overlaps

from mmground.formats.predictions import Predictions
from mmground.toolkit.inference.postprocessing.cross_class_nms import SAME_OBJECT_IOU, with_best_class
from mmground.toolkit.inference.requests import Photo, class_request
from mmground.toolkit.inference.results import Result


def found(label, score, *box):
    return {"label": label, "score": score, "box": list(box)}


def best_of(items):
    """The items that stay, and why each class lost a box."""
    names = sorted({item["label"] for item in items}) or ["cup"]
    request = class_request(Photo("a.jpg"), {name: name for name in names})
    boxes, scores = (np.array([item[key] for item in items], float) for key in ("box", "score"))
    spans = [request.phrases[names.index(item["label"])] for item in items]
    predictions = Predictions(0, boxes.reshape(-1, 4), scores, spans, extras={"items": items})
    result = with_best_class(Result(request, predictions.best_first(), {}))
    return result.predictions.extras["items"], result.left_out


def test_a_cup_has_one_class_and_nested_things_stay():
    mug, cup = found("mug", 0.6, 11, 10, 51, 50), found("cup", 0.7, 10, 10, 50, 50)
    person, tie = found("person", 0.9, 100, 0, 200, 200), found("tie", 0.5, 140, 50, 160, 120)
    horse, twin = found("horse", 0.8, 60, 60, 260, 260), found("person", 0.4, 101, 0, 201, 200)
    kept, left_out = best_of([mug, cup, person, tie, horse, twin])
    assert kept == [person, horse, cup, tie, twin] and left_out == {"mug": '"cup" took that box'}
    assert best_of([]) == ([], {})


@pytest.mark.parametrize("seed", range(5))
def test_a_box_goes_exactly_when_a_better_one_of_another_class_stays_on_it(seed):
    chance = random.Random(seed)
    items = [
        found(chance.choice("abc"), chance.random(), *(side + chance.uniform(0, 9) for side in (0, 0, 30, 30)))
        for _ in range(60)
    ]
    kept, _ = best_of(items)
    overlaps = bbox_overlaps(*(torch.tensor([item["box"] for item in group]) for group in (items, kept)))
    for item, row in zip(items, overlaps >= SAME_OBJECT_IOU, strict=True):
        rivals = [other for other, is_on in zip(kept, row, strict=True) if is_on and other["label"] != item["label"]]
        assert (item not in kept) == any(other["score"] > item["score"] for other in rivals)
    assert 3 < len(kept) < 60
