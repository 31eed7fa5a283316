"""Make questions by rule from a detection file, for tools/score_questions.py.

They are referring expressions, and requests for "all", "some" or "none" of the objects of a kind. A photograph gives
at most one of each kind. The rules are not those that write the training texts, and the
requests have held-out wordings.
"""

import argparse
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from mmground.errors import report_errors_briefly
from mmground.formats import read_records
from mmground.formats.jsonl import relative_image
from mmground.formats.records import Record, boxes_by_phrase
from mmground.formats.text_files import write_json_lines
from mmground.spans import phrase_text
from mmground.utils.images import read_rgb
from training_texts.paraphrases import COUNTS, ORDINALS, WORDINGS
from training_texts.wording import plural, with_article

CARRIED = ("tie", "umbrella", "handbag", "backpack", "frisbee", "tennis racket", "baseball bat", "baseball glove")
CARRIED += ("skateboard", "surfboard", "cell phone", "suitcase", "remote", "kite", "wine glass", "teddy bear")
HUES = {"red": (-15, 15), "yellow": (40, 70), "green": (70, 170), "blue": (180, 260), "pink": (290, 350)}

Question = tuple[str, str, np.ndarray]  # its kind, its text and its boxes
Request = tuple[str, str, dict[str, str], np.ndarray]  # its kind, its key in `WORDINGS`, their fields, and its boxes


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def shared_sides(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The width and height that each of the boxes shares with another; negative for a gap."""
    return np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])


def shares_of(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """How much of a box lies in each of the others."""
    return shared_sides(boxes, box).clip(min=0).prod(1) / areas(box[None])


def as_a_row(boxes: np.ndarray, side: str) -> np.ndarray | None:
    """The boxes from that side on, if they are three or more, stand apart and are of like sizes."""
    row = boxes[centres(boxes)[:, 0].argsort()[:: 1 if side == "left" else -1]]
    stand_apart = (np.abs(np.diff(centres(row)[:, 0])) > 0.4 * (boxes[:, 2] - boxes[:, 0]).mean()).all()
    return row if len(row) > 2 and stand_apart and areas(row).min() > 0.15 * areas(row).max() else None


def by_size(boxes: np.ndarray, word: str) -> int | None:
    """The row of the box that is plainly the "largest" or "smallest"."""
    first, second = areas(boxes).argsort()[:: -1 if word == "largest" else 1][:2]
    return first if abs(np.log(areas(boxes)[first] / areas(boxes)[second])) > np.log(1.5) else None


def nearest(boxes: np.ndarray, box: np.ndarray) -> int | None:
    """The row of the box that is plainly the nearest to another, which is not much larger."""
    distances = np.linalg.norm(centres(boxes) - centres(box), axis=1)
    first, second = distances.argsort()[:2]
    return first if distances[second] > 1.6 * distances[first] and areas(box[None]) < 4 * areas(boxes).max() else None


def about_a_group(name: str, boxes: np.ndarray, lone: dict[str, np.ndarray], rng: random.Random) -> Iterator[Question]:
    if (row := as_a_row(boxes, side := rng.choice(("left", "right")))) is not None:
        place = rng.randrange(1, min(len(boxes), 4) - (len(boxes) == 3 and rng.random() < 0.5))
        yield "ordinal", f"the {ORDINALS[place + 1]} {name} from the {side}", row[[place]]
    if (first := by_size(boxes, word := rng.choice(("largest", "smallest")))) is not None:
        yield "size", f"the {word} {name}", boxes[[first]]
    for other, box in lone.items():
        if name == "person" and other in CARRIED:
            if (shares := shares_of(box, boxes)).max() > 0.4 and np.sort(shares)[-2] < 0.1:
                yield "with", f"the person with the {other}", boxes[[shares.argmax()]]
                if len(boxes) < 4:
                    yield "without", f"the person without {with_article(other)}", boxes[shares < 0.1]
        elif (first := nearest(boxes, box)) is not None:
            relation = "next to" if shared_sides(boxes, box)[first].min() > -20 else "closest to"
            yield "relation", f"the {name} {relation} the {other}", boxes[[first]]


def objects(record: Record) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], list[str]]:
    """The boxes of each class that is there; of those with at most five, none of them tiny; and the absent classes."""
    names = [phrase_text(record["text"], spans) for spans in record["tokens_positive"]]
    every = {name: np.array(boxes) for name, boxes in zip(names, boxes_by_phrase(record), strict=True) if boxes}
    least = 0.003 * record["width"] * record["height"]
    groups = {name: boxes for name, boxes in every.items() if len(boxes) < 6 and areas(boxes).min() > least}
    return every, groups, [name for name in names if name not in every]


def expressions(record: Record, rng: random.Random) -> Iterator[Question]:
    _, groups, missing = objects(record)
    lone = {name: boxes[0] for name, boxes in groups.items() if len(boxes) == 1}
    for name, boxes in groups.items():
        if len(boxes) > 1:
            yield from about_a_group(name, boxes, lone, rng)
        absent, nothing = rng.choice(missing), boxes[:0]
        is_carried = name == "person" and absent in CARRIED
        yield "no-landmark", f"the {name} {'with' if is_carried else 'next to'} the {absent}", nothing
        if name != "person":
            colour, rgb = rng.choice(list(HUES)), read_rgb(record["img_path"])
            pixels = np.concatenate([rgb[y1:y2, x1:x2].reshape(1, -1, 3) for x1, y1, x2, y2 in boxes.astype(int)], 1)
            hue, saturation, value = np.asarray(Image.fromarray(pixels).convert("HSV"))[0].T / 255
            low, high = HUES[colour]
            if (((360 * hue - low) % 360 < high - low) & (saturation > 0.2) & (value > 0.2)).mean() < 0.02:
                yield "no-colour", f"the {colour} {name}", nothing


def noun(name: str) -> dict[str, str]:
    return {"one": name, "many": "mice" if name == "mouse" else plural(name)}


def thing(name: str) -> dict[str, str]:
    return {"thing": name, "a_thing": with_article(name)}


def subsets(name: str, boxes: np.ndarray, every: dict[str, np.ndarray], rng: random.Random) -> Iterator[Request]:
    """Requests for some of two or more objects of a kind, and those for people that their belongings rule out."""
    if (row := as_a_row(boxes, side := rng.choice(("left", "right")))) is not None:
        count = rng.randrange(2, len(row))
        yield "some", "at a side", {"count": COUNTS[count], "side": side}, row[:count]
        yield "some", "but a side", {"side": side}, row[1:]
        yield "some", "at the ends", {}, row[[0, -1]]
    if len(boxes) > 2 and (first := by_size(boxes, size := rng.choice(("largest", "smallest")))) is not None:
        yield "some", "but a size", {"size": size}, np.delete(boxes, first, 0)
    for other, things in every.items():
        if name == "person" and other in CARRIED:
            shares = np.sort(table := np.array([shares_of(box, boxes) for box in things]))
            if (shares[:, -1] > 0.4).all() and (shares[:, -2] < 0.1).all():  # each has one owner
                has_one = (table > 0.4).any(0)
                yield "all" if has_one.all() else "some", "having", thing(other), boxes[has_one]
                yield "none" if has_one.all() else "some", "lacking", thing(other), boxes[~has_one]
        elif len(boxes) > 2 and len(things) == 1 and (first := nearest(boxes, things[0])) is not None:
            yield "some", "but the nearest", thing(other), np.delete(boxes, first, 0)


def requests(record: Record, rng: random.Random) -> Iterator[Question]:
    """For all, some or none of each kind of which there are several. "None" comes in the wordings of the others."""
    every, groups, missing = objects(record)
    for name, boxes in groups.items():
        if len(boxes) < 2:
            continue
        place = {"nth": ORDINALS[len(boxes) + 2], "side": rng.choice(("left", "right"))}  # one may lack a label
        made: list[Request] = [
            ("all", "every", {}, boxes),
            ("all", "counted", {"count": COUNTS[len(boxes)]}, boxes),
            *subsets(name, boxes, every, rng),
            ("none", "every", noun(rng.choice(missing)), boxes[:0]),
            ("none", "nth", place, boxes[:0]),
            ("none", "beside", thing(rng.choice(missing)), boxes[:0]),
        ]
        if name == "person" and (unseen := [other for other in CARRIED if other in missing]):
            made.append(("none", "having", thing(rng.choice(unseen)), boxes[:0]))
        for kind, key, fields, wanted in made:
            wording = rng.choice(WORDINGS[key].held_out)
            yield kind, wording.format_map(noun(name) | fields), wanted


def one_of_each(questions: Iterable[Question], rng: random.Random) -> Iterable[Question]:
    made = list(questions)
    return {question[0]: question for question in rng.sample(made, len(made))}.values()


def lines(data: Path, images: Path | None, out: Path) -> Iterator[dict]:
    for record in read_records(data, images=images):
        rng = random.Random(record["img_id"])
        made = one_of_each(expressions(record, rng), rng)
        for kind, text, boxes in (*made, *one_of_each(requests(record, rng), rng)):
            phrase = {"spans": [[0, len(text)]], "boxes": boxes.tolist()}
            image = relative_image(record, out.parent)
            yield {"id": f"{kind}_{record['img_id']}", "image": image, "text": text, "phrases": [phrase]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="boxes with COCO's class names")
    parser.add_argument("--images", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    report_errors_briefly()
    write_json_lines(args.out, lines(args.data, args.images, args.out))


if __name__ == "__main__":
    main()
