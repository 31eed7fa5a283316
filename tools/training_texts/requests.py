"""Texts for a model that takes any text: requests for several objects, and the plain texts that are no requests."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mmground.scoring.boxes import box_iou
from open_vocab.referring.labels import LANDMARK, PEOPLE, READ_AS, SUBJECT
from training_texts import geometry, phrasebook
from training_texts.expressions import Draft, Writer, Written, are_people, boxes_of
from training_texts.geometry import LEVELS, SIDES
from training_texts.paraphrases import COUNTS, HELD_OUT_CLASSES, ORDINALS, WORDINGS
from training_texts.scenes import PERSON, Item, bare
from training_texts.wording import Mention, Sentence, plural, with_article

_SETS = {"every": 12, "counted": 8, "at a side": 7, "but a side": 6, "but a size": 3, "at the ends": 3}
_SETS |= {"but the nearest": 2, "having": 5, "lacking": 5, "nth": 6, "beside": 5}
_SLOT = re.compile(r"(\{(?:one|many|thing|a_thing)\})")

Meant = tuple[list[Item], dict[str, str]]  # the objects that a wording means, and the fields that it needs


class RequestWriter(Writer):
    """A text means all objects that fit it. No request for a set names one of `HELD_OUT_CLASSES`."""

    def kinds(self) -> dict[Callable[[], Draft | Written | None], float]:
        sets = {self.by_set: 45 if self.scene.is_complete else 8, self.by_exception: 8, self.by_owners: 12}
        sets |= {self.by_colour: 8, self.by_near_colour: 4}
        plain = {self.as_list: 4, self.as_noun: 5, self.as_caption: 0 if self.scene.is_complete else 12}
        return {**super().kinds(), **sets, **plain, self.by_other_sex: 1}

    def finish(self, draft: Draft) -> Written:
        is_bare = not (draft.before or draft.after or self.words.colour_set & set(str(draft.subject).split()))
        if draft.subject is None and not draft.after and len(draft.before) == 1:
            said = draft.before[0]
            if isinstance(said, Mention) and not self.words.colour_set & set(said.words.split()):
                draft = replace(draft, before=[], after=["with", said], subject=PERSON)  # "hat" alone is a hat
        return replace(super().finish(draft), is_plain=is_bare)

    def group(self, kind: str | None = None, least: int = 2, may_crowd: bool = False) -> list[Item]:
        """All objects of one kind, if they are few and none may be overlooked, or if they `may_crowd`."""
        weights = {
            name: min(len(group), 4) ** 2 * (1 if group[0].is_labelled else 0.1)
            for name, group in self.scene.groups.items()
            if kind in (None, name)
            and name not in HELD_OUT_CLASSES
            and not (group[0].is_garment or group[0].is_scenery)
            if len(group) >= least and (may_crowd or (len(group) <= 10 and group[-1].area > 0.0015))
        }
        return self.scene.groups[self.pick(weights)] if weights else []

    def noun(self, rivals: Sequence[Item], absent: str | None, is_plural: bool) -> Mention:
        """Now and then another noun, for the parser's sake. The detector still reads the true one."""
        true = said = absent or rivals[0].kind
        is_person = not absent and are_people(rivals)
        if self.chance(0.4):
            is_person &= self.chance(0.7)
            said = self.pick(phrasebook.ANYBODY if is_person else self.words.things)
        true, said = (plural(true), plural(said)) if is_plural else (true, said)
        types = [SUBJECT, *[PEOPLE] * is_person, *[READ_AS + true] * (said != true)]
        return Mention(said, boxes_of([] if absent else rivals).tolist(), types)

    def absent(self) -> str | None:
        nouns = [noun for noun in self.scene.absent if noun not in HELD_OUT_CLASSES]
        usual = [noun for noun in self.rng.choices(self.words.landmarks, k=8) if noun in nouns]
        return self.pick(usual or nouns) if nouns else None

    def by_side(self, key: str, rivals: list[Item]) -> Meant | None:
        side, boxes = self.pick((*SIDES * 5, *LEVELS[:2]) if key != "at the ends" else SIDES), boxes_of(rivals)
        values, margin = geometry.measure(boxes, side)
        row, gaps = [rivals[n] for n in np.argsort(-values)], np.diff(np.sort(-values)) > margin
        number = self.rng.randrange(2, max(3, min(len(row), 6)))
        if key == "nth":
            is_absent = self.scene.is_complete and len(row) < 7 and self.chance(0.5)
            number = self.rng.randrange(len(row) + 1, 8) if is_absent else number
            fields = {"side": side, "nth": ORDINALS[number]}
            return ([], fields) if is_absent else (row[number - 1 : number], fields) if gaps[:number].all() else None
        meant, edges = {"at a side": (row[:number], [number - 1]), "but a side": (row[1:], [0])}.get(
            key, ([row[0], row[-1]], [0, -1])
        )
        is_plain = len(meant) < len(row) and gaps[edges].all()
        return (meant, {"side": side, "count": COUNTS[number]}) if is_plain else None

    def by_other(self, key: str, rivals: list[Item]) -> Meant | None:
        """The rivals that own another kind of object or not, lie beside it, or are not the nearest to it."""
        if key in ("having", "beside") and self.chance(0.35):
            return ([], {"thing": absent}) if (absent := self.absent()) else None
        if key in ("having", "lacking"):
            owners = self.belongings(rivals)
            if not (kinds := sorted({thing.kind for thing in owners} - {*HELD_OUT_CLASSES})):
                return None
            kind = self.pick(kinds)
            having = {owners.get(thing) for thing in self.scene.groups[kind]}
            return [item for item in rivals if (item in having) == (key == "having")], {"thing": kind}
        lone = [
            group[0] for kind, group in self.scene.groups.items() if len(group) == 1 and kind not in HELD_OUT_CLASSES
        ]
        if not lone:
            return None
        mark = self.pick(lone)
        if key == "beside":
            near = [item for item in rivals if geometry.related(item.box[None], mark.box, "near") is not None]
            return (near, {"thing": mark.kind}) if near else None
        row = geometry.related(boxes_of(rivals), mark.box, "nearest")
        return None if row is None else (rivals[:row] + rivals[row + 1 :], {"thing": mark.kind})

    def meant(self, key: str, rivals: list[Item]) -> Meant | None:
        if key == "every":
            return rivals, {}
        if key == "counted":
            return rivals, {"count": self.pick((COUNTS[len(rivals)],) * 9 + (str(len(rivals)),))}
        if key == "but a size":
            row = geometry.placed(boxes_of(rivals), [size := self.pick(("large", "small"))])
            word = self.pick(("largest", "biggest") if size == "large" else ("smallest",))
            return None if row is None else (rivals[:row] + rivals[row + 1 :], {"size": word})
        return (self.by_side if key in ("at a side", "but a side", "at the ends", "nth") else self.by_other)(
            key, rivals
        )

    def by_set(self) -> Written | None:
        """One of the `WORDINGS`. Where it has no noun, as in "everyone with a tie", it implies people."""
        key = self.pick(_SETS)
        wording = self.pick(WORDINGS[key].training)
        is_implied = "{one}" not in wording and "{many}" not in wording
        rivals = self.group(
            PERSON if is_implied else None,
            1 if key == "every" and self.chance(0.2) else 2,
            key == "every" and self.scene.is_complete,
        )
        if not rivals or not (meant := self.meant(key, rivals)):
            return None
        absent = self.absent() if not is_implied and self.chance(0.25 if key == "every" else 0.04) else None
        (targets, fields), sentence, has_subject = meant, list[str | Mention](), False
        if key == "beside" and not re.search("next|near|beside|by|close", wording) and targets:
            return None  # another relation, which is known to be false only of an absent object
        if key == "nth" and "{side}" not in wording and fields["side"] != "left":
            return None
        for part in _SLOT.split(wording):
            if part in ("{one}", "{many}"):
                noun = self.noun(rivals, absent, part == "{many}")
                sentence.append(noun.words if has_subject else noun)
                has_subject = True
            elif part in ("{thing}", "{a_thing}"):
                sentence.append(
                    Mention(with_article(fields["thing"]) if "a_" in part else fields["thing"], [], [LANDMARK])
                )
            else:
                sentence.append(part.format_map(fields))
        opening = self.pick(phrasebook.OPENINGS) + " " if wording.startswith(("all", "the", "e")) else ""
        ending = self.pick(phrasebook.ENDINGS + phrasebook.TAILS)
        sentence = [opening * self.chance(0.25), *sentence, ending * self.chance(0.25)]
        is_bare = wording in ("{many}", "the {many}", "show me the {many}", "where are the {many}?")
        return Written(sentence, boxes_of([] if absent else targets), not absent and are_people(rivals), is_bare)

    def quantified(self, targets: list[Item], rivals: list[Item], rest: Sentence) -> Written:
        quantifier, is_plural = self.pick(phrasebook.QUANTIFIERS)
        opening = self.pick(phrasebook.OPENINGS) if self.chance(0.2) else ""
        parts = [opening, quantifier, self.noun(rivals, None, is_plural), *rest]
        return Written(
            [each for part in parts if part for each in (" ", part)][1:], boxes_of(targets), are_people(rivals)
        )

    def by_exception(self) -> Written | None:
        """All objects of a kind but the one that another expression means."""
        kind = self.pick((self.by_place, self.by_place, self.by_belonging, self.by_belonging, self.by_relation))
        self.is_terse = False
        if not (draft := kind()) or len(draft.targets) != 1 or draft.subject is None:
            return None
        if draft.rivals != self.group(draft.rivals[0].kind):
            return None
        rest = [self.pick(phrasebook.EXCEPT), "the", *draft.before, "one", *draft.after]
        return self.quantified([item for item in draft.rivals if item not in draft.targets], draft.rivals, rest)

    def by_owners(self) -> Draft | Written | None:
        """All who have or lack a kind of object, also in the singular: "person without a helmet"."""
        rivals = self.group(PERSON, 1 + self.chance(0.75))
        if not (owners := self.belongings(rivals) if rivals else {}):
            return None
        thing, lacks = self.pick({each: len(self.scene.groups[each.kind]) ** 2 for each in owners}), self.chance(0.35)
        name, alike = thing.kind, self.scene.groups[thing.kind]
        if thing.colour and all(each.colour for each in alike) and self.chance(0.6):
            name, alike = f"{thing.colour} {name}", [each for each in alike if each.colour == thing.colour]
        if thing.kind in HELD_OUT_CLASSES or (
            lacks and re.search("shirt|top|pants|jeans|shorts|shoes|clothes", thing.kind)
        ):
            return None  # few of these have labels
        targets = [item for item in rivals if any(owners.get(each) is item for each in alike) != lacks]
        self.is_terse &= self.chance(0.5)
        draft = Draft(targets, rivals, self.pick(phrasebook.ANYBODY))
        if lacks:
            link = self.pick(phrasebook.WITHOUT)
            draft.after = [link, self.landmark(name, ("",) if link.endswith("no") else ("a",))]
        else:
            self.say_owned(draft, thing, name)
        return self.quantified(targets, rivals, draft.after) if draft.after and self.chance(0.5) else draft

    def by_colour(self) -> Written | None:
        """All objects of a kind that have one colour, which may be none. Every other rival must plainly lack it."""
        if not (rivals := self.group()) or are_people(rivals):
            return None
        colour = self.wrong_colour(rivals) if self.chance(0.04) else self.pick(rivals).colour
        targets = [item for item in rivals if item.colour == colour]
        if not colour or any(colour in item.possible_colours for item in rivals if item not in targets):
            return None
        quantifier, is_plural = self.pick(phrasebook.QUANTIFIERS)
        if len(targets) > 1 and len(targets) in COUNTS and self.chance(0.2):
            quantifier, is_plural = self.pick(("", "the ")) + COUNTS[len(targets)], True
        name = f"{colour} {plural(rivals[0].kind) if is_plural else rivals[0].kind}"
        noun = Mention(name, boxes_of(rivals).tolist(), [SUBJECT])
        return Written([f"{quantifier} ".lstrip(), noun], boxes_of(targets), False)

    def by_near_colour(self) -> Draft | None:
        """A lone object with any of its likeliest colours. One person's red is another's brown."""
        rivals = self.group(least=1)
        if len(rivals) != 1 or are_people(rivals) or rivals[0].possible_colours >= self.words.colour_set:
            return None
        return Draft(rivals, rivals, f"{self.pick(sorted(rivals[0].possible_colours))} {rivals[0].kind}")

    def by_other_sex(self) -> Draft | None:
        """A woman where the captions name only men, or the reverse."""
        rivals = self.scene.groups.get(PERSON, [])
        heads = {name.split()[-1] for item in rivals for name in item.names}
        if self.scene.is_complete or not rivals or not (heads <= {"man", "guy"} or heads <= {"woman", "lady"}):
            return None
        draft = Draft([], rivals, self.pick(("woman", "lady") if heads & {"man", "guy"} else ("man",)))
        return self.say_place(draft, [self.pick((*SIDES, "middle", "front"))])

    def as_noun(self) -> Written | None:
        """A name by itself, or in a few words that select nothing."""
        if not (rivals := self.group(least=1)):
            return None
        noun = self.noun(rivals, absent := self.absent() if self.chance(0.3) else None, is_plural := self.chance(0.25))
        article = self.pick(
            ("", "the ") if is_plural else ("", "the ", *[with_article(noun.words).split()[0] + " "] * 2)
        )
        if self.chance(0.2):
            article = f"{self.pick(('the ', 'a ', ''))}{self.pick(self.words.people)}'s "
        opening = self.pick([*phrasebook.OPENINGS, "a photo of", "detect", "is there"]) + " "
        sentence = [opening * self.chance(0.2), article, noun, self.pick(phrasebook.ENDINGS) * self.chance(0.15)]
        return Written(sentence, boxes_of([] if absent else rivals), not absent and are_people(rivals), True)

    def as_list(self) -> Written | None:
        """Several things side by side, of which none describes another."""
        if not (rivals := self.group(least=1)):
            return None
        first, quality = (
            self.noun(rivals, None, len(rivals) > 1),
            self.pick(("", "", rivals[0].colour, self.qualities()[1])),
        )
        sentence: Sentence = [self.pick(("", "the ", f"{COUNTS[len(rivals)]} " if rivals[1:] else "a ")), first]
        if quality and len(rivals) == 1:
            sentence[0] = f"{self.pick(('the ', 'a ', ''))}{quality} "
        for _ in range(self.pick((1, 1, 1, 2, 3))):
            name = self.pick(self.words.people if self.chance(0.2) else self.words.things)
            forms = (
                name,
                with_article(name),
                f"the {name}",
                f"two {plural(name)}",
                f"the {self.pick(self.qualities())} {name}",
            )
            sentence += [
                self.pick((" and ", " and ", " and ", ", ", " or ")),
                Mention(self.pick(forms), [], [LANDMARK]),
            ]
            if self.chance(0.08):
                sentence.append(f" on the {self.pick(SIDES)}")
        return Written(sentence, boxes_of(rivals), are_people(rivals), True)

    def qualities(self) -> tuple[str, str]:
        return self.pick(self.words.colours), self.pick(phrasebook.BEFORE[self.pick(SIDES)])

    def as_caption(self) -> Written | None:
        """One of the photograph's captions. Its first phrase is its subject."""
        opening, first, *rest = (*self.pick(self.scene.captions), "", "")
        if not isinstance(first, Mention) or not len(first.boxes):
            return None
        words, people = bare(first.words), boxes_of(self.scene.groups.get(PERSON, []))
        is_person = bool(box_iou(np.array(first.boxes), people).max(initial=0) > 0.6) or words.endswith("people")
        rest = [part if isinstance(part, str) else Mention(part.words, [], [LANDMARK]) for part in rest if part]
        if rest and isinstance(rest[-1], str) and self.chance(0.3):
            rest[-1] = rest[-1].rstrip(" .")
        subject = Mention(first.words[-len(words) :], [], [SUBJECT, *[PEOPLE] * is_person])
        return Written([opening, first.words[: -len(words)], subject, *rest], first.boxes, is_person, True)
