"""One photograph's training texts, from its captions if it has any, and from a frozen detector's pseudo-labels."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from mmground.formats.records import Record, boxes_by_phrase
from mmground.scoring.boxes import box_iou
from mmground.spans import phrase_text
from open_vocab.head import INCOMPLETE
from training_texts.wording import Mention, Sentence, listed, named, placed, related, singular

NOUNS = [name for line in Path(__file__).with_name("nouns.txt").read_text().splitlines() for name in line.split(", ")]
_SURE, _POSSIBLE = -2.0, -3.4  # OWL-ViT's logits of an object that is there, and of a second one that may be


@dataclass
class Photograph:
    """A photograph's size, its captions, and the detector's logit for each of `NOUNS` at each box."""

    size: tuple[int, int]
    captions: Sequence[Record]
    logits: np.ndarray  # (nouns, S)
    boxes: np.ndarray  # (S, 4) xyxy in pixels


def apart(boxes: np.ndarray) -> list[int]:
    """The boxes, in order, of which none lies mostly within an earlier one or holds one."""
    iou, areas, kept = box_iou(boxes, boxes), (boxes[:, 2:] - boxes[:, :2]).prod(1), []  # type: ignore[var-annotated]
    shared = iou * (areas[:, None] + areas) / (1 + iou) / np.minimum(areas[:, None], areas).clip(min=1e-6)
    for row in np.flatnonzero(areas > 1).tolist():
        if (shared[row, kept] < 0.7).all():
            kept.append(row)
    return kept


def seen_groups(photograph: Photograph, rng: random.Random) -> dict[str, np.ndarray]:
    """Model-labelled boxes of the objects that the detector sees. A doubtful box counts as often as it is likely."""
    logits, groups = photograph.logits, {}
    is_named = (logits > _SURE) & (logits > logits.max(0) - 0.7)
    for row in np.flatnonzero(is_named.any(1)):
        cells = np.argsort(-logits[row])[:24]
        cells = cells[logits[row, cells] > _POSSIBLE]
        cells = cells[apart(photograph.boxes[cells])]
        if len(cells):
            chances = expit(2 * (logits[row, cells] - logits[row, cells[:2]].mean()) + 0.5)
            groups[NOUNS[row]] = photograph.boxes[cells[[n < 2 or rng.random() < p for n, p in enumerate(chances)]]]
    return groups


def captioned_groups(captions: Sequence[Record]) -> dict[str, np.ndarray]:
    """The labelled boxes of each plural that has a few, by its singular, and of all the people."""
    groups, people = {}, []
    for record in captions:
        for spans, boxes, types in zip(
            record["tokens_positive"], boxes_by_phrase(record), record["phrase_types"], strict=True
        ):
            last = phrase_text(record["text"], spans).lower().split()[-1]
            if len(boxes) > 1 and singular(last) != last and len(apart(np.array(boxes))) == len(boxes):
                groups[singular(last)] = np.array(boxes)
            if types == ["people"] and (len(boxes) > 1 or last in ("man", "woman", "boy", "girl", "child", "person")):
                people += boxes
    if people:
        groups["person"] = np.array(people)[apart(np.array(people))]
    return {noun: boxes for noun, boxes in groups.items() if 1 < len(boxes) < 7}


def as_sentence(record: Record) -> Sentence:
    """A caption whose phrases, also those without a box, stand in it as `Mention`s."""
    phrases = [*zip(record["tokens_positive"], boxes_by_phrase(record), strict=True)]
    phrases += [(spans, []) for spans in record.get("unboxed_phrases", ())]
    sentence: Sentence = []
    position = 0
    for ((start, end),), boxes in sorted(phrases, key=lambda phrase: phrase[0]):
        if start < end:
            sentence += [record["text"][position:start], Mention(record["text"][start:end], boxes)]
            position = end
    return [*sentence, record["text"][position:]]


def training_texts(
    photograph: Photograph, phrases: Sequence[str], count: int, rng: random.Random
) -> Iterator[Sentence]:
    """The captions, then `count` other texts. `phrases` are those of other photographs' captions."""
    captions = [as_sentence(record) for record in photograph.captions]
    yield from captions
    seen, labelled = seen_groups(photograph, rng), captioned_groups(photograph.captions)
    several = [noun for noun, boxes in seen.items() if len(boxes) > 1]
    lone = [noun for noun in seen if noun not in several]

    def anything(present: float) -> Mention:
        """A phrase without boxes, for which the detector's scores are the targets."""
        if rng.random() < 0.2:
            return Mention(rng.choice(phrases), types=[INCOMPLETE])
        noun = rng.choice(list(seen) if seen and rng.random() < present else NOUNS)
        return Mention(named(noun, rng), types=[INCOMPLETE])

    def unknown() -> Sentence:
        return listed([anything(0.5) for _ in range(rng.choice((1, 1, 1, 1, 2, 2, 3, 5)))], rng)

    def alone() -> Sentence:
        thing = rng.choice(
            [part for caption in captions for part in caption if isinstance(part, Mention) and part.boxes]
        )
        return listed([Mention(thing.words, thing.boxes, [INCOMPLETE])], rng)

    def falsified() -> Sentence:
        caption = rng.choice(captions)
        wrong = rng.choice([part for part in caption if isinstance(part, Mention)])
        return [anything(0.15) if part is wrong else part for part in caption]

    def by_place() -> Sentence:
        if labelled and rng.random() < 0.7:
            return placed(*rng.choice(list(labelled.items())), photograph.size, rng)
        if several and lone and rng.random() < 0.15:
            noun, landmark = rng.choice(several), rng.choice(lone)
            return related(noun, seen[noun], landmark, seen[landmark][0], rng)
        nouns = lone if lone and rng.random() < 0.1 else several
        return placed(noun := rng.choice(nouns), seen[noun], photograph.size, rng) if nouns else []

    kinds = {by_place: 4, unknown: 2, alone: 2, falsified: 1.5} if captions else {by_place: 1, unknown: 1}
    for _ in range(count):
        yield rng.choices(list(kinds), list(kinds.values()))[0]() or unknown()
