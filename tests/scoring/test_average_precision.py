"""The scoring functions against pycocotools, exact values and repetition."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmground.formats.predictions import Predictions
from mmground.scoring import cmap, diagnosis, intervals, recall
from mmground.scoring.average_precision import greedy_match
from mmground.scoring.boxes import box_giou, box_iou
from mmground.scoring.samples import Sample, Truth

TEXT = "two pandas lie on a climber"
P, Q = [[0, 10]], [[18, 27]]
A, B, D = [0, 0, 20, 20], [40, 0, 60, 20], [0, 40, 60, 60]


def make(truth, labels, boxes, spans, scores, phrases=(P, Q)):
    truth, boxes = (np.array(values, float).reshape(-1, 4) for values in (truth, boxes))
    predictions = Predictions(0, boxes, np.array(scores, float), spans)
    return Sample(Truth(0, TEXT, phrases, truth, np.array(labels, int)), predictions)


def random_samples(seed, digits=2):
    rng = np.random.default_rng(seed)
    samples = []
    for _ in range(20):
        corners = rng.uniform(0, 60, (rng.integers(6), 2))
        truth = np.hstack([corners, corners + rng.uniform(20, 50, corners.shape)])
        near = np.vstack([truth, [[0, 0, 30, 30]]])[rng.integers(len(truth) + 1, size=rng.choice([0, 5, 30, 130]))]
        boxes = near + rng.uniform(-9, 9, near.shape) * rng.random((len(near), 1))
        samples.append(make(truth, [0] * len(truth), boxes, [P] * len(boxes), rng.random(len(boxes)).round(digits)))
    return samples


def as_coco(boxes_of_images, scores_of_images):
    annotations = [
        {"image_id": image, "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
        for image, (boxes, scores) in enumerate(zip(boxes_of_images, scores_of_images, strict=True))
        for box, score in zip(boxes, scores, strict=False)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(boxes_of_images))],
        "categories": [{"id": 1}],
        "annotations": [
            {**a, "id": n, "category_id": 1, "iscrowd": 0, "area": 1} for n, a in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(8))
def test_ap_agrees_with_pycocotools(seed):
    samples = random_samples(seed)
    truth = as_coco([s.truth.boxes for s in samples], [range(9)] * len(samples))
    peer = COCOeval(truth, as_coco(*zip(*((s.predictions.boxes, s.predictions.scores) for s in samples), strict=True)))
    peer.params.iouType, peer.params.iouThrs = "bbox", np.array(cmap.THRESHOLDS) ** 2
    peer.params.areaRng, peer.params.areaRngLbl, peer.params.maxDets = [[0, 1e9]], ["all"], [100]
    peer.evaluate()
    peer.accumulate()
    expected = 100 * peer.eval["precision"][:, :, 0, 0, 0].mean(1)
    scores = cmap.CMAPTable([cmap.cmap_result(sample) for sample in samples]).scores()
    ours = [scores["CMAP50"], scores["CMAP75"], scores["CMAP"]]
    assert ours == pytest.approx([expected[0], expected[5], expected.mean()], abs=1e-9, rel=0)
    assert 0 < scores["CMAP"] < scores["CMAP50"] < 100


def test_dual_iou_and_giou_values():
    sample = make([A], [0], [[0, 0, 20, 5], A, [0, 0, 20, 16], A], [P, [[4, 10]], [[4, 10]], [[0, 7]]], [1] * 4)
    assert np.sqrt(sample.squared_dual_iou[:, 0]) == pytest.approx([0.5, 0.5, 0.447214, 1], abs=1e-6)
    boxes, target = np.array([[4, 3, 24, 23], [0, 0, 20, 10]], float), np.array([A], float)
    assert box_iou(boxes, target)[:, 0].tolist() == [17 / 33, 0.5]
    assert box_giou(boxes, target)[:, 0] == pytest.approx([0.471673, 0.5], abs=1e-6)


def test_a_prediction_takes_the_best_free_instance_and_the_lowest_on_a_tie():
    quality = np.array([[0.6, 0.9, 0.9], [0.6, 0.9, 0.4], [0.9, 0.9, 0.4]])
    assert greedy_match(quality, [0.5, 0.8]).tolist() == [[1, 0, -1], [1, -1, 0]]


def test_phrase_extraction_ignores_boxes_and_counts_a_phrase_once():
    sample = make([A, D], [0, 1], [B] * 4, [P, [[0, 7]], [[11, 14]], Q], [0.9, 0.8, 0.7, 0.6])
    scores = cmap.CMAPTable([cmap.cmap_result(sample)]).scores()
    assert (scores["CMAP50"], scores["phrase_AP50"]) == pytest.approx((0, 100 * (51 + 50 * 2 / 3) / 101))


def test_weights_equal_repeated_samples():
    samples = random_samples(0, digits=15)  # without ties, the copies of a prediction are neighbours in the ranking
    weights = np.random.default_rng(1).integers(3, size=len(samples))
    repeated = [sample for sample, count in zip(samples, weights, strict=True) for _ in range(count)]
    for reduce, table in ((cmap.cmap_result, cmap.CMAPTable), (recall.recall_result, recall.recall_table)):
        expected = table(list(map(reduce, repeated))).scores()
        assert table(list(map(reduce, samples))).scores(weights) == pytest.approx(expected)


def test_intervals_resample_images_and_not_captions():
    hits = np.repeat(np.arange(400) % 2, 5)

    def scorer(weights):
        return {"share": 100 * np.average(hits, weights=weights)}

    low, high = intervals.confidence_intervals(scorer, np.repeat(np.arange(400), 5))["share"]
    half_width = 1.96 * 50 / 400**0.5
    assert (low, high) == pytest.approx((50 - half_width, 50 + half_width), abs=0.5)


def test_pairing_cancels_the_noise_that_both_share():
    values = np.tile([20.0, 60.0], 25)
    ours, theirs = ((lambda w, gap=gap: {"x": np.average(values + gap, weights=w)}) for gap in (2, 0))
    paired = intervals.paired_comparison(ours, theirs, np.arange(50), 100)["x"]
    assert (paired.difference, *paired.interval, paired.relative_gain) == pytest.approx((2, 2, 2, 5))


def test_each_kind_of_error_the_best_f1_and_false_alarms():
    lie, far = [[11, 14]], [80, 80, 90, 90]
    boxes = [A, A, D, [40, 0, 44, 20], D, far, far]
    spans = [P, P, P, P, Q, lie, [[15, 17]]]
    sample = make([A, B, D], [0, 0, 1], boxes, spans, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3], [P, Q, lie, [[15, 17]]])
    result = cmap.cmap_result(sample)
    pool, found = cmap.CMAPTable([result]).pairs, [diagnosis.diagnose(sample, result.pairs)]
    report = diagnosis.error_report(pool, found)
    counts = {name: (error["count"], error["at_threshold"]) for name, error in report["errors"].items()}
    assert counts == {
        "duplicate": (1, 0),
        "wrong_phrase": (1, 0),
        "poor_box": (1, 0),
        "background": (2, 0),
        "missed": (1, 2),
    }
    assert report["best_f1"] == pytest.approx({"threshold": 0.9, "f1": 50, "precision": 100, "recall": 100 / 3})
    assert report["errors"]["duplicate"]["gain"] == pytest.approx(100 * 33 * (2 / 4 - 2 / 5) / 101)
    assert report["errors"]["background"]["gain"] == 0
    assert report["errors"]["missed"]["gain"] == pytest.approx(100 * (51 + 50 * 0.4 - 34 - 33 * 0.4) / 101)
    alarms = diagnosis.error_report(pool, found, 0.4)["false_alarms"]
    assert alarms == {"phrases_without_a_box": 2, "count": 1, "rate": 50}
