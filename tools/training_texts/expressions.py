"""Referring expressions for the objects of a scene, with the subject and the landmarks of each marked."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from open_vocab.referring.labels import LANDMARK, PARSED, PEOPLE, PLAIN, READ_AS, SUBJECT
from training_texts import geometry, phrasebook
from training_texts.caption_generation import NOUNS
from training_texts.geometry import LEVELS, SIDES
from training_texts.scenes import GARMENTS, PERSON, Item, Scene, bare
from training_texts.wording import Mention, Sentence, as_line, with_article

_PLACES = {"left": 12, "right": 12, "middle": 9, "front": 9, "back": 6, "top": 5, "bottom": 5, "large": 2, "small": 2}
_PLACES |= {"tall": 1, "short": 1, "main": 1, "cut": 2, "whole": 1}
_RELATIONS = {"near": 6, "nearest": 2, "far": 1, "left": 2, "right": 2, "above": 2, "below": 2, "behind": 4}
_RELATIONS |= {"before": 2, "on": 4}


@dataclass
class Words:
    """Phrases of other photographs, to stand in for this one's."""

    things: Sequence[str]  # with no colour
    people: Sequence[str]
    garments: Sequence[str]
    landmarks: Sequence[str]  # each as often as it is present, so that no noun gives away that it is absent
    colours: Sequence[str]  # each as often as captions name it

    @cached_property
    def colour_set(self) -> set[str]:
        return set(self.colours)

    @classmethod
    def of(cls, items: Sequence[Item], colours: Sequence[str]) -> "Words":
        """Each phrase for an object or a person counts once, so that the rare ones are learned too."""
        named = [(item, name) for item in items for name in item.names]
        plain = [(item, name) for item, name in named if not set(name.split()) & {*colours, *phrasebook.PLACE_WORDS}]
        things = {name for item, name in plain if item.kind != PERSON and not item.is_garment}
        return cls(
            things=sorted(things) + [noun for noun in NOUNS[NOUNS.index("dog") :] if noun not in GARMENTS] * 12,
            people=sorted({name for item, name in plain if item.kind == PERSON}),
            garments=[item.kind for item in items if item.is_garment],
            landmarks=[item.kind for item in items if item.kind != PERSON and not item.is_garment],
            colours=[word for _, name in named for word in name.split() if word in colours],
        )


@dataclass
class Draft:
    """An unfinished expression. Without `subject`, the words only imply one. Without `targets`, nothing fits."""

    targets: list[Item]
    rivals: list[Item]
    subject: str | None
    before: Sentence = field(default_factory=list)
    after: Sentence = field(default_factory=list)


@dataclass
class Written:
    """A finished expression, with the xyxy fractions of what it means. A plain one is no request."""

    sentence: Sentence
    boxes: Any
    is_person: bool
    is_plain: bool = False


def are_people(items: Sequence[Item]) -> bool:
    return bool(items) and items[0].kind == PERSON


def boxes_of(items: Sequence[Item]) -> np.ndarray:
    return np.reshape([item.box for item in items], (-1, 4))


class Writer:
    """Writes one expression. Each of its `kinds` gives a draft, or None where the scene has none."""

    def __init__(self, scene: Scene, words: Words, rng: random.Random) -> None:
        self.scene, self.words, self.rng = scene, words, rng
        self.is_terse = self.chance(0.6)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, choices: Any) -> Any:
        """From a sequence, or from a mapping of choices to their weights."""
        is_weighted = isinstance(choices, dict)
        return self.rng.choices(list(choices), list(choices.values()))[0] if is_weighted else self.rng.choice(choices)

    def rivals(self, least: int = 1, kind: str | None = None) -> list[Item]:
        """Objects of one kind, without those that are so much smaller than the rest that people overlook them."""
        weights = {
            name: group[0].area ** 0.4 * min(len(group), 3) ** 2 * (1 if group[0].is_labelled else 0.15)
            for name, group in self.scene.groups.items()
            if kind in (None, name) and len(group) >= least and not (group[0].is_garment or group[0].is_scenery)
        }
        group = self.scene.groups[self.pick(weights)] if weights else []
        share = 0.04 * 8 ** self.rng.random()
        group = [item for item in group[:8] if item.area > share * group[0].area]
        return group if len(group) >= least else []

    def salient(self, items: Sequence[Item]) -> Item:
        return self.pick({item: item.area**0.7 for item in items})

    def name(self, item: Item, is_plain: bool = False) -> str:
        """A plain name has no adjective, so that it fits the rivals too."""
        name = self.pick(item.names[-1:] * 3 + item.names)
        head = name.split()[-1]
        if item.kind == PERSON and head in phrasebook.PEOPLE and (is_plain or self.chance(0.6)):
            return self.pick(phrasebook.PEOPLE[head])
        return (PERSON if item.kind == PERSON else item.kind) if is_plain else name

    def coloured(self, item: Item) -> str:
        name = self.name(item)
        return f"{item.colour} {item.kind}" if item.colour and item.colour not in name and self.chance(0.6) else name

    def landmark(self, name: str, articles: Sequence[str] = ("the",)) -> Mention:
        article = "" if self.is_terse and self.chance(0.85) else self.pick(articles)
        is_plural = name.endswith("s") and not name.endswith("ss")
        words = name if article == "" or (article == "a" and is_plural) else f"the {name}"
        return Mention(with_article(name) if words != name and article == "a" else words, types=[LANDMARK])

    def among(self, rivals: list[Item], choose: Any) -> Draft | None:
        """A draft for the rival that `choose` takes from their boxes. "The man" may pass over the women."""
        if rivals and rivals[0].kind == PERSON and self.chance(0.5):
            head = self.pick(rivals).names[-1].split()[-1]
            alike = [item for item in rivals if item.names[-1].split()[-1] == head]
            if head in ("man", "woman") and len(alike) > 1 and (row := choose(boxes_of(alike))) is not None:
                return Draft([alike[row]], rivals, self.name(alike[row], True))
        if not rivals or (row := choose(boxes_of(rivals))) is None:
            return None
        is_general = rivals[0].kind == PERSON and self.chance(0.25)
        return Draft([rivals[row]], rivals, PERSON if is_general else self.name(rivals[row], self.chance(0.85)))

    def say_place(self, draft: Draft, places: Sequence[str]) -> Draft:
        if len(places) == 2 and self.chance(0.65):
            words = " ".join(self.pick(phrasebook.CORNER[place]) for place in places[:: -1 if self.chance(0.2) else 1])
            forms = [(words, self.pick(phrasebook.AT_CORNER).format(words))]
        else:
            forms = [(self.pick(phrasebook.BEFORE[place]), self.pick(phrasebook.AFTER[place])) for place in places]
        for place, (before, after) in zip(places, forms, strict=False):
            if self.chance(0.45 if place in SIDES + LEVELS + ("middle", "cut") else 0.9):
                draft.before.insert(0, after if self.is_terse and self.chance(0.08) else before)
            else:
                draft.after.insert(0 if self.chance(0.4) else len(draft.after), after)
        return draft

    def with_loose_place(self, draft: Draft, probability: float) -> Draft:
        places = geometry.loose_places(draft.targets[0].box, boxes_of(draft.rivals))
        if places and self.chance(probability):
            self.say_place(draft, [self.pick({place: _PLACES[place] for place in places})])
        return draft

    def by_place(self) -> Draft | None:
        places = (
            [self.pick(LEVELS), self.pick((*SIDES, *SIDES, "middle"))] if self.chance(0.25) else [self.pick(_PLACES)]
        )
        if places == ["small"]:
            return self.by_size()
        rivals = self.rivals(1 if self.chance(0.05) else 2)
        if len(rivals) == 2 and places[0] in ("left", "right", "front", "large") and self.chance(0.06):
            draft = self.among(rivals, lambda boxes: {0: 1, 1: 0, None: None}[geometry.placed(boxes, places[:1])])
            return draft and replace(
                draft, after=[self.pick(("not", "that is not")), self.pick(phrasebook.AFTER[places[0]])]
            )
        if not (draft := self.among(rivals, lambda boxes: geometry.placed(boxes, places))):
            return None
        if rivals[0].kind == self.salient(self.scene.items).kind and rivals[0].area > 0.05 and self.chance(0.12):
            draft.subject, draft.after = None, ["one"] if self.chance(0.3) else []
            if draft.after:
                return replace(draft, before=[self.pick(phrasebook.BEFORE[place]) for place in places])
        return self.say_place(draft, places)

    def by_size(self) -> Draft | None:
        """The smallest or largest object of a kind. Even tiny ones count as rivals."""
        place, rivals = self.pick({"small": 3, "large": 1}), self.rivals(2)
        rivals = self.scene.groups[rivals[0].kind] if rivals else []
        if not rivals or len(rivals) > 7 or not (self.scene.is_complete or rivals[0].kind != PERSON):
            return None
        draft = self.among(rivals, lambda boxes: geometry.placed(boxes, [place]))
        return draft and self.say_place(draft, [place])

    def by_count(self) -> Draft | None:
        place = self.pick((*SIDES, *SIDES, *SIDES, *SIDES, *LEVELS))
        number, rivals = self.pick({0: 0.5, 1: 8, 2: 8, 3: 6, 4: 4}), self.rivals(3 if self.chance(0.95) else 2)
        spare = self.chance(0.8)  # or "second from the left" would mostly be the rightmost
        draft = self.among(
            rivals, lambda boxes: geometry.nth(boxes, place, number) if number + spare < len(boxes) else None
        )
        if rivals and self.scene.is_complete and number > len(self.scene.groups[rivals[0].kind]) and self.chance(0.05):
            draft = Draft([], rivals, self.name(rivals[0], True))
        if draft is None:
            return None
        ordinal, side = self.pick(phrasebook.ORDINALS[number]), self.pick(phrasebook.FROM).format(place)
        forms: list[Any] = [([ordinal], [side])] * 4 + [([], [ordinal, side]), ([ordinal, side], [])] * 2
        if place == "left":
            forms.append(([ordinal], []))
        forms += [([ordinal, place], []), ([side, ordinal], [])]
        draft.before, draft.after = map(list, self.pick(forms))
        if rivals[0].kind == PERSON and not (draft.before and draft.after) and self.chance(0.15):
            draft.subject = None
        return draft

    def belongings(self, rivals: list[Item]) -> dict[Item, Item]:
        """The owner of each object that has one among the rivals."""
        things = (
            item for item in self.scene.items if item.kind not in (PERSON, rivals[0].kind) and not item.is_scenery
        )
        return {thing: owner for thing in things if (owner := self.scene.owner(thing, rivals))}

    def say_owned(self, draft: Draft, thing: Item, name: str) -> Draft:
        is_person = draft.rivals[0].kind == PERSON
        links = phrasebook.WEARING if thing.is_garment else phrasebook.HOLDING if is_person else phrasebook.CONTAINING
        colour = next((word for word in name.split() if word in self.words.colour_set), None)
        if is_person and thing.is_garment and colour and self.chance(0.25):  # "the man in red"
            draft.after += [self.pick(("in", "in", "in", "wearing", "")), Mention(colour, types=[LANDMARK])]
        elif is_person and self.is_terse and not draft.after and self.chance(0.5 if thing.is_garment else 0):
            draft.before.append(Mention(name, types=[LANDMARK]))  # "blue shirt", or "blue shirt guy"
            draft.subject = draft.subject if self.chance(0.25) else None
        else:
            draft.after += [self.pick(links), self.landmark(name, ("a", "a", "the"))]
        return draft

    def by_belonging(self) -> Draft | None:
        rivals = self.rivals(1 + self.chance(0.85), PERSON if self.chance(0.85) else None)
        if not (owners := self.belongings(rivals) if rivals else {}):
            return None
        thing = self.pick({each: (0.2 + each.is_labelled) * owner.area**0.5 for each, owner in owners.items()})
        name, owner = self.coloured(thing), owners[thing]
        others = [each for each in self.scene.groups[thing.kind] if owners.get(each) is not owner]
        if any(name == thing.kind or each.colour == thing.colour for each in others):
            return None
        draft = self.say_owned(Draft([owner], rivals, self.name(owner)), thing, name)
        more = [each for each in owners if owners[each] is owner and each.is_garment and each.share_in(thing) < 0.5]
        if more and self.chance(0.3):
            draft.after += [
                self.pick(("and", "and", "with", "")),
                self.landmark(self.coloured(self.pick(more)), ("a",)),
            ]
        return self.with_loose_place(draft, 0.25)

    def by_lack(self) -> Draft | None:
        rivals = self.rivals(2, PERSON if self.chance(0.9) else None)
        if not (owners := self.belongings(rivals) if rivals else {}):
            return None
        thing = self.pick({each: 0.2 + each.is_labelled for each in owners})
        alike = self.scene.groups[thing.kind]
        lacking = [each for each in rivals if all(other.share_in(each) < 0.2 for other in alike)]
        if not 0 < len(lacking) < 3:
            return None
        name, link = self.coloured(thing) if thing.is_garment else thing.kind, self.pick(phrasebook.WITHOUT)
        after: Sentence = [link, self.landmark(name, ("",) if link.endswith("no") else ("a",))]
        return Draft(lacking, rivals, self.name(lacking[0], True) if len(lacking) == 1 else rivals[0].kind, after=after)

    def say_related(self, draft: Draft, relation: str, name: str) -> Draft:
        clause = self.pick(phrasebook.CLAUSES)
        if not self.is_terse and self.chance(0.35):
            draft.after.append(clause)
        said = self.pick(self.words.things) if " " not in name and self.chance(0.3) else name
        types = [LANDMARK] if said == name else [LANDMARK, READ_AS + name]
        mark = replace(self.landmark(said, ("the", "the", "a")), types=types)
        draft.after += [self.pick(phrasebook.RELATIONS[relation]), mark]
        return draft

    def by_relation(self) -> Draft | None:
        rivals, relation = self.rivals(1 + self.chance(0.85)), self.pick(_RELATIONS)
        lone = [group[0] for group in self.scene.groups.values() if len(group) == 1 and not group[0].is_garment]
        if not rivals or not (lone := [item for item in lone if item not in rivals]):
            return None
        mark = self.pick({item: 0.4 + item.is_labelled for item in lone})
        if not (draft := self.among(rivals, lambda boxes: geometry.related(boxes, mark.box, relation))):
            return None
        for other in self.rng.sample(lone, 1) if self.chance(0.3) else ():  # a detail that may tell nothing
            if other is not mark and geometry.related(boxes_of(draft.targets), other.box, "on") is not None:
                self.say_related(draft, "on", self.name(other))
        return self.with_loose_place(self.say_related(draft, relation, self.coloured(mark)), 0.1)

    def by_caption(self) -> Draft | None:
        rivals = self.rivals()
        if not (told := [item for item in rivals if item.tails]):
            return None
        target = self.pick(told)
        tail = self.pick(target.tails)[: self.pick((1, 2, 2, 2, 4, 4, 6, 9))]
        after: Sentence = [
            self.landmark(bare(part.words), ("a", "the") if bare(part.words) != part.words else ("",))
            if isinstance(part, Mention)
            else re.sub(r"^ (is )|\.", " ", part).strip()
            for part in tail
        ]
        if len(after) == 1:  # "the man sitting"
            if not (verb := re.match(r"\w+ing\b", str(after[0]))) or verb[0] in ("wearing", "holding"):
                return None
            after = [verb[0]]
        is_implied = self.is_terse and target.kind == PERSON and "ing" in str(after[0]) and self.chance(0.2)
        return self.with_loose_place(Draft([target], rivals, None if is_implied else self.name(target), [], after), 0.2)

    def by_name(self) -> Draft | None:
        """Its colour or its name, and every rival that this fits."""
        rivals = self.rivals() if self.chance(0.7) else self.scene.groups[self.pick(self.scene.items).kind]
        if not rivals:
            return None
        target = self.salient(rivals)
        name = self.coloured(target)
        if name.split()[0] == target.colour and not self.chance(0.5 * (len(rivals) > 1)):
            fitting = [item for item in rivals if item is target or item.colour == target.colour]
        else:
            fitting = [item for item in rivals if item is target or (name == item.kind and item.area > target.area / 3)]
        self.is_terse &= not target.is_garment  # without an article, a garment stands for its wearer
        return self.with_loose_place(Draft(fitting, rivals, name), 0.25 * (len(fitting) == 1))

    def wrong_colour(self, things: Sequence[Item]) -> str | None:
        colour = self.pick(self.words.colours)
        return None if any(colour in item.possible_colours for item in things) else colour

    def by_nothing(self) -> Draft | None:
        """An expression whose subject, colour, belonging or landmark the photograph lacks."""
        rivals, kind = self.rivals(), self.pick({"subject": 3, "colour": 6, "garment": 3, "held": 3, "landmark": 4})
        if not rivals or not self.scene.absent:
            return None
        draft, usual = Draft([], rivals, self.name(self.salient(rivals))), self.rng.choices(self.words.landmarks, k=8)
        absent = next((noun for noun in usual if noun in self.scene.absent), self.pick(self.scene.absent))
        if kind == "subject":
            coloured = f"{self.pick(self.words.colours)} {absent}"
            draft = Draft([], [], coloured if self.chance(0.2) else absent)
            return self.say_place(draft, [self.pick(_PLACES)]) if self.chance(0.5) else draft
        if kind == "landmark":
            return self.say_related(draft, self.pick([name for name in _RELATIONS if name != "far"]), absent)
        if rivals[0].kind != PERSON:
            colour, self.is_terse = self.wrong_colour(self.scene.groups[rivals[0].kind]), self.chance(0.3)
            self.is_terse &= not rivals[0].is_garment
            return replace(draft, subject=f"{colour} {rivals[0].kind}") if kind == "colour" and colour else None
        if kind == "held":
            return self.say_owned(draft, Item(rivals[0].box, absent, []), absent)
        garments = [item for item in self.scene.items if item.is_garment or item.kind == PERSON]
        if kind == "garment" and (colour := self.wrong_colour(garments)):
            name = f"{colour} {self.pick(self.words.garments)}"
            return self.say_owned(draft, Item(rivals[0].box, name, [], is_garment=True), name)
        return None

    def subject(self, draft: Draft) -> Mention:
        """Now and then with another photograph's noun, for the parser's sake. The detector still reads the true one."""
        assert draft.subject is not None
        words, is_person = draft.subject, are_people(draft.rivals)
        is_plain = " " not in words and not any(isinstance(part, Mention) for part in draft.before + draft.after)
        true = words
        if is_plain and draft.targets and len(draft.rivals) > 1 and self.chance(0.4):
            true = PERSON if is_person and words not in phrasebook.PEOPLE else words
            is_person &= self.chance(0.2)
            words = self.pick(self.words.people if is_person else self.words.things)
            words = self.pick(phrasebook.PORTIONS).format(words) if not is_person and self.chance(0.08) else words
        words = self.mistyped(words)
        types = [SUBJECT, PEOPLE] if is_person else [SUBJECT]
        if words != true:
            types.append(READ_AS + true)
        return Mention(words, boxes_of(draft.rivals).tolist(), types)

    def mistyped(self, words: str) -> str:
        if len(words) < 4 or not self.chance(0.02):
            return words
        place = self.rng.randrange(1, len(words) - 1)
        return words[:place] + self.pick((words[place] * 2, "", words[place + 1] + words[place])) + words[place + 1 :]

    def sentence(self, draft: Draft) -> Sentence:
        before, after = (
            [self.mistyped(part) if isinstance(part, str) else part for part in parts]
            for parts in (draft.before, draft.after)
        )
        parts = [*before, *([self.subject(draft)] if draft.subject else []), *after]
        if self.chance(0.08):
            parts.insert(self.pick((0, len(parts), len(parts))), self.pick(phrasebook.ASIDES))
        if not self.is_terse and (draft.subject or before):
            first = parts[0].words if isinstance(parts[0], Mention) else parts[0]
            parts.insert(0, with_article(first).split()[0] if self.chance(0.3) else "the")
            if self.chance(0.25):
                parts.insert(0, self.pick(phrasebook.OPENINGS))
        spaced = [each for part in parts if part != "" for each in (" ", part)][1:]
        return [*spaced, self.pick(phrasebook.ENDINGS) if not self.is_terse and self.chance(0.2) else ""]

    def kinds(self) -> dict[Callable[[], Draft | Written | None], float]:
        """The ways to write an expression, with their weights."""
        first = {self.by_place: 23, self.by_count: 14, self.by_belonging: 16, self.by_lack: 4, self.by_relation: 12}
        return {**first, self.by_caption: 11, self.by_size: 5, self.by_name: 9, self.by_nothing: 14}

    def finish(self, draft: Draft) -> Written:
        return Written(self.sentence(draft), boxes_of(draft.targets), are_people(draft.rivals))

    def write(self) -> Written | None:
        kind = self.pick(self.kinds())
        draft = next(filter(None, (kind() for _ in range(8 + 8 * (kind == self.by_count)))), None)
        return self.finish(draft) if isinstance(draft, Draft) else draft


def expressions_line(
    scene: Scene, words: Words, size: Sequence[int], seeds: Sequence[str], kind: type[Writer] = Writer
) -> dict[str, Any]:
    """The `text` and `phrases` of one training sample, with an expression for each seed that gives one."""
    line: dict[str, Any] = {"text": "", "phrases": []}
    for seed in seeds:
        if (expression := kind(scene, words, random.Random(seed)).write()) is None:
            continue
        sentence = [
            replace(part, boxes=np.reshape(part.boxes, (-1, 4)) * [*size, *size]) if isinstance(part, Mention) else part
            for part in expression.sentence
        ]
        earlier = f"{line['text']}; " if line["text"] else ""
        parsed = as_line([earlier, *sentence])
        boxes = (np.reshape(expression.boxes, (-1, 4)) * [*size, *size]).round(1).tolist()
        types = [PARSED, *[PEOPLE] * expression.is_person, *[PLAIN] * expression.is_plain]
        whole = {"spans": [[len(earlier), len(parsed["text"])]], "boxes": boxes, "types": types}
        line = {"text": parsed["text"], "phrases": [*line["phrases"], whole, *parsed["phrases"]]}
    return line
