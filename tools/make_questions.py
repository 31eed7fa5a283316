"""Make referring expressions by rule from a detection file, for tools/score_questions.py.

A photograph gives at most one of each kind. The rules share no code with those that write resc-open's training texts.
"""

import argparse
import random
from collections.abc import Iterator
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

CARRIED = ("tie", "umbrella", "handbag", "backpack", "frisbee", "tennis racket", "baseball bat", "baseball glove")
CARRIED += ("skateboard", "surfboard", "cell phone", "suitcase", "remote", "kite", "wine glass", "teddy bear")
HUES = {"red": (-15, 15), "yellow": (40, 70), "green": (70, 170), "blue": (180, 260), "pink": (290, 350)}

Question = tuple[str, str, np.ndarray]  # its kind, its text and its boxes


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def about_a_group(name: str, boxes: np.ndarray, lone: dict[str, np.ndarray], rng: random.Random) -> Iterator[Question]:
    centres, side = (boxes[:, :2] + boxes[:, 2:]) / 2, rng.choice(("left", "right"))
    order = centres[:, 0].argsort()[:: 1 if side == "left" else -1]
    is_a_row = (np.abs(np.diff(centres[order, 0])) > 0.4 * (boxes[:, 2] - boxes[:, 0]).mean()).all()
    if len(boxes) > 2 and is_a_row and areas(boxes).min() > 0.15 * areas(boxes).max():
        place = rng.randrange(1, min(len(boxes), 4) - (len(boxes) == 3 and rng.random() < 0.5))
        yield "ordinal", f"the {('second', 'third', 'fourth')[place - 1]} {name} from the {side}", boxes[order[[place]]]
    word = rng.choice(("largest", "smallest"))
    first, second = areas(boxes).argsort()[:: -1 if word == "largest" else 1][:2]
    if abs(np.log(areas(boxes)[first] / areas(boxes)[second])) > np.log(1.5):
        yield "size", f"the {word} {name}", boxes[[first]]
    for other, box in lone.items():
        sides = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
        shares = sides.clip(min=0).prod(1) / areas(box[None])
        distances = np.linalg.norm(centres - (box[:2] + box[2:]) / 2, axis=1)
        first, second = distances.argsort()[:2]
        if name == "person" and other in CARRIED:
            if shares.max() > 0.4 and np.sort(shares)[-2] < 0.1:
                article = "an" if other[0] in "aeiou" else "a"
                yield "with", f"the person with the {other}", boxes[[shares.argmax()]]
                if len(boxes) < 4:
                    yield "without", f"the person without {article} {other}", boxes[shares < 0.1]
        elif distances[second] > 1.6 * distances[first] and areas(box[None]) < 4 * areas(boxes).max():
            relation = "next to" if sides[first].min() > -20 else "closest to"
            yield "relation", f"the {name} {relation} the {other}", boxes[[first]]


def questions(record: Record, rng: random.Random) -> Iterator[Question]:
    names = [phrase_text(record["text"], spans) for spans in record["tokens_positive"]]
    every = {name: np.array(boxes) for name, boxes in zip(names, boxes_by_phrase(record), strict=True) if boxes}
    least = 0.003 * record["width"] * record["height"]
    groups = {name: boxes for name, boxes in every.items() if len(boxes) < 6 and areas(boxes).min() > least}
    lone = {name: boxes[0] for name, boxes in groups.items() if len(boxes) == 1}
    for name, boxes in groups.items():
        if len(boxes) > 1:
            yield from about_a_group(name, boxes, lone, rng)
        absent, nothing = rng.choice([other for other in names if other not in every]), boxes[:0]
        is_carried = name == "person" and absent in CARRIED
        yield "no-landmark", f"the {name} {'with' if is_carried else 'next to'} the {absent}", nothing
        if name != "person":
            colour, rgb = rng.choice(list(HUES)), read_rgb(record["img_path"])
            pixels = np.concatenate([rgb[y1:y2, x1:x2].reshape(1, -1, 3) for x1, y1, x2, y2 in boxes.astype(int)], 1)
            hue, saturation, value = np.asarray(Image.fromarray(pixels).convert("HSV"))[0].T / 255
            low, high = HUES[colour]
            if (((360 * hue - low) % 360 < high - low) & (saturation > 0.2) & (value > 0.2)).mean() < 0.02:
                yield "no-colour", f"the {colour} {name}", nothing


def lines(data: Path, images: Path | None, out: Path) -> Iterator[dict]:
    for record in read_records(data, images=images):
        made = list(questions(record, rng := random.Random(record["img_id"])))
        for kind, (text, boxes) in {kind: rest for kind, *rest in rng.sample(made, len(made))}.items():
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
