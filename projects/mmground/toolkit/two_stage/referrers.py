"""The second stage: one box for each extracted phrase."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from mmground.formats import Record
from mmground.formats.predictions import Predictions
from mmground.scoring.samples import Truth
from mmground.scoring.word_sets import word_iou
from mmground.spans import Phrase, phrase_text

if TYPE_CHECKING:
    from mmground.toolkit.inference.inferencer import GroundingInferencer

Extracted = tuple[Record, list[Phrase]]
_SAMPLES_AT_ONCE = 64


def gold_rec(record: Record, phrases: list[Phrase]) -> Predictions:
    """GoldREC: the first box of the true phrase with the highest phrase IoU, the earliest on a tie.

    It has no confidence, so every score is 1.
    """
    truth = Truth.from_record(record)
    if not len(truth.boxes):
        return Predictions(truth.id, np.zeros((0, 4)), np.zeros(0), [])
    by_phrase = np.argsort(truth.labels, kind="stable")
    overlap = word_iou(truth.caption.word_sets(phrases), truth.phrase_words)[:, truth.labels[by_phrase]]
    return Predictions(truth.id, truth.boxes[by_phrase[overlap.argmax(1)]], np.ones(len(phrases)), phrases)


def referred(inferencer: "GroundingInferencer", samples: Iterable[Extracted], batch_size: int) -> Iterator[Predictions]:
    """A model's best box and its score for each phrase, which it reads alone, without the caption."""
    from mmground.toolkit.inference.requests import Photo, Request  # imports torch, which GoldREC does without

    remaining = iter(samples)
    while chunk := list(islice(remaining, _SAMPLES_AT_ONCE)):
        places = [(record["img_path"], (record["width"], record["height"])) for record, _ in chunk]
        photos = {place: Photo(place[0], size=place[1]) for place in set(places)}
        requests = (
            Request(photos[place], phrase_text(record["text"], phrase), [], {"img_id": record["img_id"]})
            for place, (record, phrases) in zip(places, chunk, strict=True)
            for phrase in phrases
        )
        results = inferencer.stream(requests, batch_size)
        for record, phrases in chunk:
            found = [result.predictions for result in islice(results, len(phrases))]
            boxes = np.array([item.boxes[0] for item in found]).reshape(-1, 4)
            yield Predictions(record["img_id"], boxes, np.array([item.scores[0] for item in found]), phrases)
