"""The objects in a training photograph, with what its labels and a frozen detector say about each."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mmground.formats.records import Record, boxes_by_phrase
from mmground.scoring.boxes import box_iou
from mmground.spans import phrase_text
from training_texts.caption_generation import NOUNS, Photograph, apart, as_sentence, seen_groups
from training_texts.wording import Mention, Sentence, singular

PERSON = "person"
GARMENTS = NOUNS[NOUNS.index("hat") : NOUNS.index("shorts") + 1]
_CROWDS = re.compile(r"\b(people|crowd|group|couple|family|team|band|pair|two|three|four|several|others?|one)\b")
_DETERMINER = re.compile(r"^(an?|the|one|another|his|her|their|its|this|that|some|two|three|four|five|several) ")


@dataclass(eq=False)
class Item:
    """One object. `kind` joins it with its rivals, and `names` are noun phrases for it without an article."""

    box: np.ndarray  # xyxy fractions
    kind: str
    names: list[str]
    is_labelled: bool = True  # or else only the detector saw it
    is_garment: bool = False
    is_scenery: bool = False
    colour: str | None = None  # where that is plain
    possible_colours: set[str] = field(default_factory=set)
    tails: list[Sentence] = field(default_factory=list)  # what captions go on to say about it

    @cached_property
    def area(self) -> float:
        return float((self.box[2:] - self.box[:2]).prod())

    def share_in(self, other: "Item") -> float:
        (left, top, right, bottom), (x1, y1, x2, y2) = self.box.tolist(), other.box.tolist()
        return max(0, min(right, x2) - max(left, x1)) * max(0, min(bottom, y2) - max(top, y1)) / self.area


@dataclass
class Scene:
    """`absent` holds the nouns that the detector sees nowhere, and `is_complete` says that no rival lacks a label."""

    items: list[Item]
    absent: list[str]
    is_complete: bool
    captions: Sequence[Sentence] = ()  # with boxes as fractions

    @cached_property
    def groups(self) -> dict[str, list[Item]]:
        """The objects of each kind, largest first."""
        groups: dict[str, list[Item]] = {}
        for item in sorted(self.items, key=lambda item: -item.area):
            groups.setdefault(item.kind, []).append(item)
        return groups

    def owner(self, thing: Item, rivals: Sequence[Item]) -> Item | None:
        """The only one of the rivals that wears, holds or carries the object."""
        shares = [thing.share_in(each) * (thing.area < 0.9 * each.area) for each in rivals]
        first, second = sorted([*shares, 0], reverse=True)[:2]
        is_plain = first > (0.75 if thing.is_garment else 0.3) and first - second > 0.25
        return rivals[shares.index(first)] if is_plain else None


def has_rivals(items: Sequence[Item]) -> bool:
    kinds = [item.kind for item in items if item.area > 0.01 and not item.is_garment]
    return kinds.count(PERSON) > 1 or len(set(kinds)) < len(kinds) - 1


def bare(phrase: str) -> str:
    return _DETERMINER.sub("", phrase.lower())


def captioned_items(captions: Sequence[Record]) -> list[Item]:
    """The objects of Flickr30k Entities' captions. A box that stands for several objects is left out."""
    items: list[Item] = []
    for record in captions:
        size, sentence = np.array([record["width"], record["height"]] * 2), as_sentence(record)
        places = {part.words: place for place, part in enumerate(sentence) if isinstance(part, Mention)}
        for spans, boxes, types in zip(
            record["tokens_positive"], boxes_by_phrase(record), record["phrase_types"], strict=True
        ):
            words = phrase_text(record["text"], spans)
            name, is_person = bare(words), types == ["people"]
            head = name.split()[-1]
            is_many = singular(head) != head or bool(_CROWDS.search(words.lower()))
            if "bodyparts" in types or (len(boxes) == 1 and is_many and "clothing" not in types):
                continue
            if len(boxes) > 1:
                if not is_many or "clothing" in types or len(apart(np.array(boxes))) < len(boxes):
                    continue
                name = head = singular(head) if singular(head) != head or not is_person else PERSON
            for box in np.reshape(boxes, (-1, 4)) / size:
                is_garment = "clothing" in types and not re.search("bag|pack|purse", head)
                item = _merged(items, Item(box, PERSON if is_person else head, [], is_garment=is_garment))
                item.names.append(name)
                item.is_scenery |= "scene" in types
                if len(boxes) == 1 and (tail := _tail(sentence, places[words])):
                    item.tails.append(tail)
    return [item for item in items if item.area > 2e-4]


def _merged(items: list[Item], new: Item) -> Item:
    for item in items:
        if item.kind == new.kind and box_iou(item.box[None], new.box[None])[0, 0] > 0.6:
            return item
    items.append(new)
    return new


def _tail(sentence: Sentence, place: int) -> Sentence:
    """The rest of a caption, as far as it is about the phrase at `place`."""
    tail = [part.lower() if isinstance(part, str) else Mention(part.words.lower()) for part in sentence[place + 1 :]]
    link = str(tail[0]).split()[:1]
    if not link or link[0] in ("and", ",", ".", "'s", "of"):
        return []
    if place > 1:
        return tail[:2] if link[0] in ("in", "wearing", "with", "holding") and len(tail) > 1 else []
    stops = (n for n, part in enumerate(tail) if isinstance(part, str) and re.search(r"\b(while|as|are)\b", part))
    return tail[: next(stops, len(tail))]


def boxed_items(record: Record) -> list[Item]:
    """The objects of a detection sample."""
    size, items = np.array([record["width"], record["height"]] * 2), []
    for each in record["instances"]:
        name = phrase_text(record["text"], record["tokens_positive"][each["bbox_label"]])
        if not each["ignore_flag"]:
            items.append(Item(np.array(each["bbox"]) / size, name, [name], is_garment=name in GARMENTS))
    return [item for item in items if item.area > 2e-4]


def scene_of(items: list[Item], photograph: Photograph, colours: Mapping[str, np.ndarray]) -> Scene:
    """Add what the detector sees: other objects, who is a man or a girl, and colours, given their logit at each box."""
    size, rows = np.array(photograph.size * 2), {name: row for row, name in enumerate(NOUNS)}
    people, names = ("man", "woman", "boy", "girl"), list(colours)
    known = np.reshape([item.box for item in items], (-1, 4))
    for noun, boxes in seen_groups(photograph, random.Random(0)).items():
        is_new = box_iou(boxes / size, known).max(initial=0) < 0.5 and all(noun != item.kind for item in items)
        if is_new and rows[noun] >= rows["dog"]:
            items = items + [Item(box / size, noun, [noun], False, noun in GARMENTS) for box in boxes]
    for item in items:
        overlaps = box_iou(item.box[None], photograph.boxes / size)[0]
        cell = int((photograph.logits.max(0) + 10 * overlaps.clip(max=0.7)).argmax())
        votes = np.array([logits[cell] for logits in colours.values()])
        order = np.argsort(-votes)
        said = {word for name in item.names for word in name.split() if word in colours}
        item.possible_colours = said | {names[n] for n in order[: 3 if overlaps[cell] > 0.5 else None]}
        if item.kind == PERSON:
            if not photograph.captions and overlaps[cell] > 0.5:
                item.names.append(max(people, key=lambda word: photograph.logits[rows[word], cell]))
        elif said:
            item.colour = said.pop() if len(said) == 1 else None
        elif overlaps[cell] > 0.5 and votes[order[0]] - votes[order[1]] > 0.3:
            item.colour = names[order[0]]
    mentioned = " ".join([*(name for item in items for name in item.names), *(c["text"] for c in photograph.captions)])
    unseen = (noun for noun in NOUNS[rows["dog"] :] if photograph.logits[rows[noun]].max() < -3.6)
    captions: list[Sentence] = [
        [
            part if isinstance(part, str) else Mention(part.words, np.reshape(part.boxes, (-1, 4)) / size)
            for part in each
        ]
        for each in map(as_sentence, photograph.captions)
    ]
    return Scene(items, [noun for noun in unseen if noun not in mentioned], not captions, captions)
