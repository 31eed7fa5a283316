"""A training sample's expressions.

Each phrase of a sample is an expression, and any of its boxes is right. Generated data also trains the parser: after
an expression of the type "parsed" come its parts, as phrases of the types "subject" and "landmark". A subject's boxes
are the rivals, and "people" marks a person. A part of the type "as NOUN" is shown to the detector as that noun.
"""

from dataclasses import dataclass

import numpy as np
from mmdet.structures import DetDataSample

from mmground.spans import given_phrases, phrase_text

PARSED, SUBJECT, LANDMARK, PEOPLE, READ_AS = "parsed", "subject", "landmark", "people", "as "


@dataclass
class Part:
    """A subject or a landmark."""

    start: int  # in its expression
    end: int
    words: str  # for the detector
    is_subject: bool


@dataclass
class Expression:
    """`parts` is None where the data does not give them. The labels select its boxes and those of its rivals."""

    text: str
    label: int
    is_person: bool = False
    parts: list[Part] | None = None
    rivals_label: int = -1


def part_words(text: str, types: list[str]) -> str | None:
    """What the detector reads for a phrase; None for an expression."""
    if SUBJECT not in types and LANDMARK not in types:
        return None
    return next((kind.removeprefix(READ_AS) for kind in types if kind.startswith(READ_AS)), text.lower())


def expressions_of(sample: DetDataSample) -> list[Expression]:
    phrases, text = given_phrases(sample), sample.text
    expressions: list[Expression] = []
    phrase_types = sample.get("phrase_types") or [[]] * len(phrases)
    for label, (spans, types) in enumerate(zip(phrases, phrase_types, strict=True)):
        phrase, last = phrase_text(text, spans), expressions[-1] if expressions else None
        if (words := part_words(phrase, types)) is None or last is None or last.parts is None:
            expressions.append(Expression(phrase, label, PEOPLE in types, [] if PARSED in types else None))
            continue
        start = phrases[last.label][0][0]
        last.parts.append(Part(spans[0][0] - start, spans[0][1] - start, words, SUBJECT in types))
        if SUBJECT in types:
            last.rivals_label, last.is_person = label, PEOPLE in types
    return expressions or [Expression(text.strip(), 0)]


def true_boxes(samples: list[DetDataSample], labels: list[list[int]]) -> np.ndarray:
    """(B, N, 4): the xyxy fractions of each sample's given labels, one after another. The padding has no area."""
    rows = []
    for sample, wanted in zip(samples, labels, strict=True):
        height, width = sample.img_shape[:2]
        boxes, owners = (part.cpu().numpy() for part in (sample.gt_instances.bboxes, sample.gt_instances.labels))
        rows += [boxes[owners == label] / [width, height, width, height] for label in wanted]
    padded = np.zeros((len(rows), max(1, *map(len, rows)), 4), np.float32)
    for row, boxes in zip(padded, rows, strict=True):
        row[: len(boxes)] = boxes
    return padded
