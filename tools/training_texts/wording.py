"""Templates that name objects, and their positions among objects of the same kind."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Mention:
    """The words of a phrase, its xyxy boxes, and its types in the JSONL format."""

    words: str
    boxes: Sequence[Sequence[float]] = field(default_factory=list)
    types: Sequence[str] = ()


Sentence = list[str | Mention]

# "{}" is the noun, and the brackets hold the phrase.
_ACROSS = (
    *("[the {}] on the #", "[the {}] on the #", "[# {}]", "[the # {}]", "[the #most {}]", "[#most {}]", "[{}] on #"),
    *("[the {}] to the #", "[the {}] on the # side", "[the {}] at the #", "[the {}] on the far #", "[{}] on the #"),
    *("[the {}] furthest to the #", "[the {}] farthest #", "[the #-most {}]", "[the #-hand {}]", "[far # {}]"),
    *("[the {}] that is on the #", "[the {}] on the #-hand side", "[the {}] on the # side of the image", "[{}] #"),
    *("[a {}] on the #", "on the #, [a {}]", "[the {}] in the # of the picture", "[the first {}] from the #"),
    *("[the {}] on the # of the photo", "[the # side {}]", "[the {}] over on the #", "[the {}] nearest the # edge"),
)
_UPRIGHT = (
    *("[the {}] at the #", "[the {}] on the #", "[the # {}]", "[# {}]", "[the #most {}]", "[{}] at #", "[{}] on #"),
    *("[the {}] at the # of the image", "[the {}] near the #", "[a {}] at the #", "[the {}] in the # of the picture"),
)
_WORDINGS = {
    **{side: [form.replace("#", side) for form in _ACROSS] for side in ("left", "right")},
    "top": [
        *(form.replace("#", "top") for form in _UPRIGHT),
        "[the upper {}]",
        "[the highest {}]",
        "[the {}] above",
        "[the uppermost {}]",
        "[upper {}]",
    ],
    "bottom": [
        *(form.replace("#", "bottom") for form in _UPRIGHT),
        "[the lower {}]",
        "[the lowest {}]",
        "[the {}] below",
        "[lower {}]",
    ],
    "middle": [
        *(
            form.replace("#", word)
            for word in ("middle", "middle", "center", "centre")
            for form in ("[the {}] in the #", "[the # {}]", "[# {}]", "[{}] in #")
        ),
        *("[the central {}]", "[the {}] in the middle of the image", "[the {}] in between", "[the {}] at the center"),
    ],
    "large": ["[the largest {}]", "[the biggest {}]", "[the bigger {}]", "[the larger {}]", "[biggest {}]"],
    "small": ["[the smallest {}]", "[the smaller {}]", "[smallest {}]"],
}
_RELATIONS = {
    **{
        side: [f" {form} {side} of " for form in ("to the", "on the", "just")] + [f" {side} of "]
        for side in ("left", "right")
    },
    "top": [" above ", " over "],
    "bottom": [" below ", " under ", " beneath "],
}
_AXES = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}
_LIKELIHOOD = {"left": 6, "right": 6, "top": 2, "bottom": 2, "middle": 8, "large": 0.6, "small": 0.4}
_OPENINGS = (*[""] * 14, "find ", "where is ", "show me ", "there is ", "detect ", "a photo of ", "locate ", "i see ")
_JOINTS = (
    " and ",
    " and ",
    ", ",
    " . ",
    ". ",
    " with ",
    " next to ",
    " near ",
    " on ",
    " in front of ",
    " beside ",
    "; ",
)
_IRREGULAR = {
    "man": "men",
    "woman": "women",
    "child": "children",
    "person": "people",
    "foot": "feet",
    "knife": "knives",
}


def plural(noun: str) -> str:
    if noun in _IRREGULAR or noun.endswith(("s", "sheep", "fish", "deer")):
        return _IRREGULAR.get(noun, f"{noun}es" if noun.endswith(("ss", "bus")) else noun)
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun) + ("es" if noun.endswith(("x", "ch", "sh", "to")) else "s")


def singular(noun: str) -> str:
    """Of a regular plural, or one of the commonest others."""
    guesses = (*_IRREGULAR, noun[:-3] + "y", noun[:-2], noun[:-1])
    return next((guess for guess in guesses if plural(guess) == noun != guess), noun)


def with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


def named(noun: str, rng: random.Random) -> str:
    """One of the ways to ask for all objects of a kind."""
    return rng.choices(
        [with_article(noun), noun, f"the {noun}", plural(noun), f"the {plural(noun)}"], [5, 3, 1, 2, 0.4]
    )[0]


def listed(things: Sequence[Mention], rng: random.Random) -> Sentence:
    """A request for one object, or for several in a row."""
    joint, sentence = rng.choice(_JOINTS), [rng.choice(_OPENINGS), things[0]]
    for thing in things[1:]:
        sentence += [joint if joint[-2] in ".,;" else rng.choice(_JOINTS), thing]
    return [*sentence, rng.choice(("", "", "", ".", " ."))]  # type: ignore[list-item]


def places(boxes: np.ndarray, size: Sequence[int]) -> dict[str, int]:
    """Which of some like objects plainly has each place. A lone one has its place in the picture."""
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    if len(boxes) == 1:
        found = {name: 0 for name, (axis, sign) in _AXES.items() if sign * (centres[0, axis] / size[axis] - 0.5) > 0.15}
        return found or {"middle": 0}
    found = {}
    for name, (axis, sign) in _AXES.items():
        first, second = np.argsort(-sign * centres[:, axis])[:2]
        gaps = np.abs(centres[first] - centres[second])
        if gaps[axis] > 0.3 * sides[[first, second], axis].mean() and gaps[axis] > 0.35 * gaps[1 - axis]:
            found[name] = int(first)
    if len(boxes) in (3, 5) and (axis := int(np.ptp(centres, axis=0).argmax())) is not None:
        found["middle"] = int(np.argsort(centres[:, axis])[len(boxes) // 2])
    areas = sides.prod(1)
    for name, (first, second) in {"large": np.argsort(-areas)[:2], "small": np.argsort(areas)[:2]}.items():
        if abs(np.log(areas[first] / areas[second])) > 0.5:
            found[name] = int(first)
    return found


def placed(noun: str, boxes: np.ndarray, size: Sequence[int], rng: random.Random) -> Sentence:
    """An expression for one of the objects by its place, or now and then for two. Empty where no place is plain."""
    found, sentence = places(boxes, size), [rng.choice(_OPENINGS[:17])]
    for _ in range(min(len(found), 1 + (len(boxes) > 1 and rng.random() < 0.15))):
        place = rng.choices(list(found), [_LIKELIHOOD[name] for name in found])[0]
        wording = rng.choice(_WORDINGS[place]).replace("a {}", with_article(noun)).format(noun)
        before, words, after = re.split(r"[\[\]]", wording)
        before = f" and {before}" if len(sentence) > 1 else before
        sentence += [before, Mention(words, [boxes[found.pop(place)].tolist()]), after]  # type: ignore[list-item]
    return sentence if len(sentence) > 1 else []  # type: ignore[return-value]


def related(noun: str, boxes: np.ndarray, landmark: str, box: np.ndarray, rng: random.Random) -> Sentence:
    """An expression for the only one of the objects that is on some side of a landmark; empty where none is."""
    offsets = (boxes[:, :2] + boxes[:, 2:] - box[:2] - box[2:]) / (boxes[:, 2:] - boxes[:, :2] + box[2:] - box[:2])
    for name in rng.sample(list(_AXES), 4):
        axis, sign = _AXES[name]
        beyond = sign * offsets[:, axis]
        if beyond.max() > 0.5 and (beyond > 0).sum() == 1:
            target = Mention(f"the {noun}", [boxes[beyond.argmax()].tolist()])
            return [target, rng.choice(_RELATIONS[name]), Mention(f"the {landmark}", [box.tolist()])]
    return []


def as_line(sentence: Sentence) -> dict[str, Any]:
    """The `text` and `phrases` of the JSONL format."""
    text, phrases = "", []
    for part in sentence:
        if isinstance(part, Mention):
            boxes = [[round(value, 1) for value in box] for box in part.boxes]
            spans = [[len(text), len(text) + len(part.words)]]
            phrases.append({"spans": spans, "boxes": boxes, "types": list(part.types)})
        text += part.words if isinstance(part, Mention) else part
    return {"text": text, "phrases": phrases}
