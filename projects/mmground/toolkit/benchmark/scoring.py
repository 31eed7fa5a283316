"""CMAP beside pycocotools' box AP, on the same boxes."""

import contextlib
import io
import time
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmground.formats.predictions import Predictions
from mmground.scoring.cmap import CMAPTable, cmap_result
from mmground.scoring.samples import Sample, Truth

PREDICTIONS = 100
_TEXT = "two dogs chase a red ball across the wet grass of a park"
_PHRASES = [[(0, 8)], [(15, 25)], [(33, 46)], [(50, 56)]]


class ScoringCase:
    """Samples of four true boxes and a hundred predictions near them, each with the right phrase.

    Both sides start from boxes in memory and match at ten thresholds. pycocotools gets one class, one range of areas
    and one limit, which is the least work that it can do.
    """

    def __init__(self, samples: int) -> None:
        generator = np.random.default_rng(0)
        self.labels = np.arange(PREDICTIONS) % len(_PHRASES)
        self.truths = generator.uniform(20, 300, (samples, len(_PHRASES), 4))  # xywh
        self.boxes = self.truths[:, self.labels] * generator.uniform(0.6, 1.4, (samples, PREDICTIONS, 4))
        self.scores = generator.random((samples, PREDICTIONS))

    def cmap(self) -> dict[str, float]:
        truths, boxes = (np.concatenate([b[..., :2], b[..., :2] + b[..., 2:]], -1) for b in (self.truths, self.boxes))
        spans = [_PHRASES[label] for label in self.labels]
        start = time.perf_counter()
        results = []
        for number, scores in enumerate(self.scores):
            truth = Truth(number, _TEXT, _PHRASES, truths[number], np.arange(len(_PHRASES)))
            results.append(cmap_result(Sample(truth, Predictions(number, boxes[number], scores, spans))))
        CMAPTable(results).scores()
        return {"time": time.perf_counter() - start}

    def pycocotools(self) -> dict[str, float]:
        truth, found = _coco(self.truths, np.ones(self.truths.shape[:2])), _coco(self.boxes, self.scores)
        with contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            truth.createIndex()
            found.createIndex()
            evaluation = COCOeval(truth, found, "bbox")
            evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [PREDICTIONS]
            evaluation.evaluate()
            evaluation.accumulate()
            return {"time": time.perf_counter() - start}


def _coco(boxes: np.ndarray, scores: np.ndarray) -> Any:
    annotations = [
        {"image_id": image, "category_id": 1, "bbox": box, "area": box[2] * box[3], "score": score, "iscrowd": 0}
        for image, rows in enumerate(zip(boxes.tolist(), scores.tolist(), strict=True))
        for box, score in zip(*rows, strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(boxes))],
        "categories": [{"id": 1}],
        "annotations": [{**annotation, "id": number} for number, annotation in enumerate(annotations, 1)],
    }
    return coco
