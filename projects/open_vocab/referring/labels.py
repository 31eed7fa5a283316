"""A training sample's expressions.

Each phrase of a sample is an expression. Generated data also trains the parser: after
an expression of the type "parsed" come its parts, as phrases of the types "subject" and "landmark". A subject's boxes
are the rivals, and "people" marks a person. A part of the type "as NOUN" is shown to the detector as that noun.
An expression of the type "plain" is no request, but a caption, a list or a bare noun.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mmdet.structures import DetDataSample

from mmground.decoding import Prompt
from mmground.spans import Phrase, given_phrases, phrase_text

PARSED, SUBJECT, LANDMARK, PEOPLE, READ_AS = "parsed", "subject", "landmark", "people", "as "
PLAIN = "plain"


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
    is_request: bool = True
    parts: list[Part] | None = None
    rivals_label: int = -1


def is_parsed(sample: DetDataSample) -> bool:
    """Whether the sample is generated data."""
    return any(PARSED in types for types in sample.get("phrase_types") or ())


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
            parts: list[Part] | None = [] if PARSED in types else None
            expressions.append(Expression(phrase, label, PEOPLE in types, PLAIN not in types, parts))
            continue
        start = phrases[last.label][0][0]
        last.parts.append(Part(spans[0][0] - start, spans[0][1] - start, words, SUBJECT in types))
        if SUBJECT in types:
            last.rivals_label, last.is_person = label, PEOPLE in types
    return expressions or [Expression(text.strip(), 0)]


def parsed_prompts(sample: DetDataSample) -> list[Prompt]:
    """A prompt for each expression of generated data, with its parts."""
    phrases, prompts = given_phrases(sample), []
    for each in expressions_of(sample):
        spans = [(0, len(each.text)), *((part.start, part.end) for part in each.parts or ())]
        own: dict[int, Phrase] = {label: [span] for label, span in enumerate(spans, each.label)}
        prompts.append(Prompt(each.text, own, phrases[each.label][0][0]))
    return prompts


def true_boxes(rows: Sequence[tuple[DetDataSample, int]]) -> np.ndarray:
    """(B, N, 4): the xyxy fractions of each sample's boxes with that label. The padding has no area."""
    found = []
    for sample, label in rows:
        boxes, owners = (part.cpu().numpy() for part in (sample.gt_instances.bboxes, sample.gt_instances.labels))
        found.append(boxes[owners == label] / (sample.img_shape[1::-1] * 2))
    padded = np.zeros((len(found), max(1, *map(len, found)), 4), np.float32)
    for row, boxes in zip(padded, found, strict=True):
        row[: len(boxes)] = boxes
    return padded
